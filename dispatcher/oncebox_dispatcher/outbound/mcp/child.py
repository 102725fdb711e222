"""A server that runs as a child process, and speaks on its standard input and output.

The SDK's own transport would pass on variables that the catalog does not give, read a line of any
length, and leave the child running if this process were killed.
"""

import asyncio
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from oncebox_dispatcher.outbound.mcp.addresses import Program
from oncebox_dispatcher.outbound.mcp.messages import Gatherer, is_chatter, stand_in
from oncebox_dispatcher.outcomes import Hold

_CHUNK = 64 * 1024
_GRACE_SECONDS = 1
# After anything but an answer, reading pauses this long, so that a flood cannot take the event loop.
_BREATH_SECONDS = 0.002
# Its input ends when this process does, however that dies. It then ends the child's whole group.
_GUARD = 'read _; sleep 1; kill -s TERM -- "-$1"; sleep 1; kill -s KILL -- "-$1"'


class Child:
    def __init__(self, program: Program, limit: int) -> None:
        self._program = program
        self._limit = limit
        self._process: Process | None = None
        self._guard: Process | None = None
        self._complaints = b""
        self._listening: asyncio.Task[None] | None = None
        self.has_hung_up = asyncio.Event()
        self.questions = 0  # This counts the server's own requests.

    def last_words(self) -> str:
        """The end of what it wrote to standard error. Scrub this before it is shown."""
        lines = self._complaints.decode(errors="replace").strip().splitlines()
        # The first line of a full buffer is cut, and may hold the end of a secret.
        lines = lines[len(self._complaints) >= _CHUNK :]
        return " ".join(map(str.strip, lines[-3:]))

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        process = await self._start()
        incoming, for_the_sdk = anyio.create_memory_object_stream[SessionMessage]()
        from_the_sdk, outgoing = anyio.create_memory_object_stream[SessionMessage]()
        pumps = [
            asyncio.create_task(self._read(process, incoming)),
            asyncio.create_task(self._write(process, outgoing)),
        ]
        try:
            with incoming, for_the_sdk, from_the_sdk, outgoing:
                yield for_the_sdk, from_the_sdk
        finally:
            for pump in pumps:
                pump.cancel()

    async def _start(self) -> Process:
        program = self._program
        try:
            self._process = await asyncio.create_subprocess_exec(
                program.executable(),
                *program.command[1:],
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env=dict(program.env),
                cwd=program.cwd,
                start_new_session=True,
            )
        except OSError as error:
            raise Hold(
                f"{program.command[0]} cannot be started: {error.strerror}. Check its command and cwd."
            ) from None
        self._listening = asyncio.create_task(self._keep_complaints(self._process))
        self._guard = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _GUARD, "oncebox-guard", str(self._process.pid)),
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        return self._process

    async def _read(
        self, process: Process, incoming: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        assert process.stdout
        gatherer = Gatherer(self._limit)
        with incoming, suppress(OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
            while chunk := await process.stdout.read(_CHUNK):
                lines = gatherer.lines(chunk)
                wanted = [x for x in lines if x.lstrip().startswith(b"{") and not is_chatter(x)]
                for message in map(_parsed, wanted):
                    self.questions += isinstance(message, types.JSONRPCRequest)
                    if message:
                        await incoming.send(SessionMessage(message))
                    if not isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
                        await asyncio.sleep(_BREATH_SECONDS)
                await asyncio.sleep(_BREATH_SECONDS if len(wanted) < len(lines) else 0)
        self.has_hung_up.set()

    async def _write(
        self, process: Process, outgoing: MemoryObjectReceiveStream[SessionMessage]
    ) -> None:
        assert process.stdin
        with suppress(OSError, RuntimeError, anyio.ClosedResourceError):
            async for each in outgoing:
                text = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                process.stdin.write(f"{text}\n".encode())
        self.has_hung_up.set()

    async def _keep_complaints(self, process: Process) -> None:
        assert process.stderr
        while chunk := await process.stderr.read(_CHUNK):
            self._complaints = (self._complaints + chunk)[-_CHUNK:]
            await asyncio.sleep(_BREATH_SECONDS)

    async def end(self) -> None:
        """As the protocol has it: close its input, then terminate it, then kill it and its own children."""
        if (process := self._process) is None:
            return
        assert process.stdin and process.stdout and self._listening
        process.stdin.close()
        draining = asyncio.create_task(_discard(process.stdout))
        for number in (signal.SIGTERM, signal.SIGKILL):
            await _exit_of(process)
            _signal_group(process, number)
        await _exit_of(process)
        if self._guard:
            _signal_group(self._guard, signal.SIGKILL)
            await _exit_of(self._guard)
        await asyncio.wait([draining, self._listening], timeout=_GRACE_SECONDS)
        draining.cancel()
        self._listening.cancel()


def _parsed(line: bytes) -> types.JSONRPCMessage | None:
    """An answer that cannot be read still ends its call, which would otherwise wait for its timeout."""
    for text in (line, None):
        with suppress(ValueError):
            said = "The server's answer was not valid JSON-RPC."
            text = text or stand_in(line, line, said, has_failed=True)
            return types.jsonrpc_message_adapter.validate_json(text, by_name=False)
    return None


async def _discard(output: asyncio.StreamReader) -> None:
    while await output.read(_CHUNK):
        await asyncio.sleep(0)


def _signal_group(leader: Process, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, number)


async def _exit_of(process: Process) -> None:
    """`wait` would also wait for its pipes, which a child of its own may keep open."""
    for _ in range(100):
        if process.returncode is None:
            await asyncio.sleep(_GRACE_SECONDS / 100)
