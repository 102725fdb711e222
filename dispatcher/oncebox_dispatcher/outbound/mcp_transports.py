"""Reach an MCP server as a child process or over HTTP, and tell whether a failed call had left."""

import asyncio
import os
import re
import signal
import ssl
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

import anyio
import httpx2
import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import MCPError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.message import SessionMessage

from oncebox.shared.jsontext import encode, loads
from oncebox.shared.outcomes import Hold, NotSent, Refused, Unknown
from oncebox_dispatcher.outbound.http import asked_wait, network_cause
from oncebox_dispatcher.outbound.mcp_calls import REFUSALS, UNREAD, Program, Site, tool_reply
from oncebox_dispatcher.outbound.oauth import AccessToken

# A server that runs as a child process, and speaks on its standard input and output. The SDK's own transport
# would pass on variables that the catalog does not give, read a line of any length, and leave the child
# running if this process were killed.
_CHUNK = 64 * 1024
_GRACE_SECONDS = 1
# After anything but an answer, reading pauses this long, so that a flood cannot take the event loop.
_YIELD_SECONDS = 0.002
# Its input ends when this process does, however that dies. It then ends the child's whole group.
_GUARD = 'read _; sleep 1; kill -s TERM -- "-$1"; sleep 1; kill -s KILL -- "-$1"'


class Child:
    def __init__(self, program: Program, limit: int) -> None:
        self._program = program
        self._limit = limit
        self._process: Process | None = None
        self._guard: Process | None = None
        self._stderr = b""
        self._listening: asyncio.Task[None] | None = None
        self.has_hung_up = asyncio.Event()
        self.questions = 0  # This counts the server's own requests.

    def stderr_tail(self) -> str:
        """The end of what it wrote to standard error. Scrub this before it is shown."""
        lines = self._stderr.decode(errors="replace").strip().splitlines()
        # The first line of a full buffer is cut, and may hold the end of a secret.
        lines = lines[len(self._stderr) >= _CHUNK :]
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
        self._listening = asyncio.create_task(self._read_stderr(self._process))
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
        buffer = MessageBuffer(self._limit)
        with incoming, suppress(OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
            while chunk := await process.stdout.read(_CHUNK):
                lines = buffer.lines(chunk)
                wanted = [x for x in lines if x.lstrip().startswith(b"{") and not is_ignorable(x)]
                for message in map(_parsed, wanted):
                    self.questions += isinstance(message, types.JSONRPCRequest)
                    if message:
                        await incoming.send(SessionMessage(message))
                    if not isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
                        await asyncio.sleep(_YIELD_SECONDS)
                await asyncio.sleep(_YIELD_SECONDS if len(wanted) < len(lines) else 0)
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

    async def _read_stderr(self, process: Process) -> None:
        assert process.stderr
        while chunk := await process.stderr.read(_CHUNK):
            self._stderr = (self._stderr + chunk)[-_CHUNK:]
            await asyncio.sleep(_YIELD_SECONDS)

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


# A server that is reached by Streamable HTTP. The SDK reports a lost session, a redirect and an unreadable
# answer with the same error codes by which a server refuses a call. So this transport notes what really
# crossed the wire.
# Transports give these when they turn a request away, before any handler has seen it.
_TRANSPORTS_CODES = (-32700, -32600, -32000, -32001, types.UNSUPPORTED_PROTOCOL_VERSION)


@dataclass(slots=True)
class Wire:
    """What is known of one call's own request. `code` is that of an error which the server itself sent.

    With `was_handled`, the answer is one that only the call's handler gives, whatever its status.
    """

    seconds: float
    is_write: bool = False
    has_begun: bool = False
    failure: str | None = None
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    had_session: bool = False
    code: int | None = None
    was_handled: bool = False
    names_the_call: bool = False


# The SDK makes each request in the context of the call that asked for it.
current_wire: ContextVar[Wire] = ContextVar("oncebox_wire")


class _Error(msgspec.Struct):
    code: int


class _Message(msgspec.Struct):
    id: Any = None
    method: str | None = None
    error: _Error | None = None
    result: msgspec.Raw = msgspec.Raw()


def _read(message: bytes) -> _Message:
    with suppress(ValueError, msgspec.MsgspecError, RecursionError):
        return msgspec.json.decode(message.removeprefix(b"data:"), type=_Message)
    return _Message()


def _is_question(message: _Message) -> bool:
    return message.method is not None and message.id is not None


class Web(httpx2.AsyncBaseTransport):
    """`tokens` gets each access token that is used, so that it can be scrubbed.

    `questions` counts the server's own requests.
    """

    def __init__(
        self,
        site: Site,
        tls: ssl.SSLContext,
        token: AccessToken | None,
        tokens: deque[str],
        limit: int,
    ) -> None:
        self.questions = 0
        self._site, self._tls, self._limit = site, tls, limit
        self._token, self._tokens = token, tokens
        proxy = None
        if url := site.route.proxy:
            proxy = httpx2.Proxy(url, ssl_context=tls if url.startswith("https:") else None)
        kept = httpx2.Limits(max_connections=None, keepalive_expiry=4)
        self._pooled = httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy, limits=kept)
        # On a reused connection, a reset would not tell an idle close from a lost reply.
        never = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._fresh = httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy, limits=never)

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        headers = [(name.encode(), value.encode()) for name, value in self._site.headers]
        async with (
            httpx2.AsyncClient(transport=self, headers=headers, trust_env=False) as client,
            streamable_http_client(
                self._site.url,
                http_client=client,
                max_sse_event_size=2 * self._limit,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    async def aclose(self) -> None:
        await self._pooled.aclose()
        await self._fresh.aclose()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        wire = current_wire.get()
        if request.method != "POST" or not _is_question(_read(request.content)):
            # A stream of notifications, or our reply to the server's ping, says nothing about a call.
            wire = Wire(wire.seconds)
        token = await self._authorize(request, wire)
        # Connecting must time out first, or the call's own deadline would hide that proof.
        request.extensions["timeout"] = {"connect": wire.seconds * 0.8}
        had_begun, wire.has_begun = wire.has_begun, True
        try:
            way = self._fresh if wire.is_write else self._pooled
            response = await way.handle_async_request(request)
        except httpx2.TransportError as error:
            wire.failure = network_cause(error)
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
                wire.has_begun = had_begun
            raise
        wire.status, wire.headers = response.status_code, dict(response.headers)
        wire.had_session = "mcp-session-id" in request.headers
        if wire.status == 401 and self._token:
            self._token.discard(token)
        framing = ("content-length", "content-encoding")
        headers = [each for each in response.headers.multi_items() if each[0] not in framing]
        body = _Body(response, partial(self._noted, wire), self._limit)
        response = httpx2.Response(wire.status, headers=headers, stream=body)
        if response.is_client_error:  # The SDK leaves some of these unread.
            await response.aread()
        return response

    def _noted(self, wire: Wire, line: bytes) -> bytes:
        message = _read(line)
        self.questions += _is_question(message)
        if message.error:
            wire.code, wire.names_the_call = message.error.code, isinstance(message.id, int)
        is_handlers_error = message.error and message.error.code not in _TRANSPORTS_CODES
        wire.was_handled |= message.id is not None and bool(message.result or is_handlers_error)
        return line

    async def _authorize(self, request: httpx2.Request, wire: Wire) -> str:
        if self._token is None:
            return ""
        token = await self._token.get(wire.seconds * 0.8, self._tls, self._site.route.proxy)
        if isinstance(token, NotSent):
            wire.failure = token.reason.rstrip(".")
            raise httpx2.ConnectError(token.reason)
        if token not in self._tokens:
            self._tokens.append(token)
        request.headers["Authorization"] = f"Bearer {token}"
        return token


class _Body(httpx2.AsyncByteStream):
    def __init__(
        self, response: httpx2.Response, noted: Callable[[bytes], bytes], limit: int
    ) -> None:
        self._response, self._noted, self._buffer = response, noted, MessageBuffer(limit)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        has_events = self._response.headers.get("content-type", "").startswith("text/event-stream")
        async for chunk in self._response.aiter_bytes():
            if not has_events:
                self._buffer.add(chunk)
            elif lines := self._buffer.lines(chunk):
                wanted = [line for line in lines if not is_ignorable(line.removeprefix(b"data:"))]
                yield b"".join(self._noted(line) + b"\n" for line in wanted)
                await asyncio.sleep(_YIELD_SECONDS if len(wanted) < len(lines) else 0)
        yield self._noted(self._buffer.take())

    async def aclose(self) -> None:
        await self._response.aclose()


_EDGE = 256
_ID = rb'"id"\s*:\s*(?P<id>\d+|"[\w-]+")'
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_OPENING = re.compile(
    rb'(?P<field>data: ?)?\s*\{(?:\s*(?:%b|%b)\s*,)*\s*"(?P<sort>result|error)"\s*:\s*\{'
    % (_ID, _VERSION)
)
_CLOSING = re.compile(rb"\}(?:\s*,\s*(?:%b|%b))*\s*\}\s*\Z" % (_ID, _VERSION))
# Inside a JSON string these quotes would be escaped, so no text can pass for one of these keys.
_NO_SUCCESS = re.compile(rb'"isError"\s*:\s*true|"resultType"\s*:\s*"(?!complete)\w{8}')


class MessageBuffer:
    """Gathers one message at a time. Of one past the limit, it keeps only how the call ended."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._kept, self._size = bytearray(), 0
        self._head, self._has_failed = b"", False

    def add(self, piece: bytes) -> None:
        self._size += len(piece)
        self._kept += piece
        if self._size > self._limit:
            self._head = self._head or bytes(self._kept[:_EDGE])
            self._has_failed = self._has_failed or _NO_SUCCESS.search(self._kept) is not None
            del self._kept[:-_EDGE]

    def take(self) -> bytes:
        kept = bytes(self._kept)
        if self._size > self._limit:
            said = f"The server's answer was larger than the {self._limit >> 20} MiB that are read."
            kept = stand_in(self._head, kept, said, has_failed=self._has_failed)
        self._start_afresh()
        return kept

    def lines(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes."""
        first, *whole = chunk.split(b"\n")
        self.add(first)
        if not whole:
            return []
        lines = [self.take(), *whole[:-1]]
        self.add(whole[-1])
        return lines


def stand_in(head: bytes, tail: bytes, said: str, *, has_failed: bool) -> bytes:
    """A short answer in place of one that cannot be used. It is empty if that was no answer at all."""
    opening, closing = _OPENING.match(head), _CLOSING.search(tail[-_EDGE:])
    if not (opening and closing and (request := opening["id"] or closing["id"])):
        return b""
    result = {
        "content": [{"type": "text", "text": said}],
        "isError": has_failed or opening["sort"] == b"error",
        "resultType": "complete",
        "_meta": {UNREAD: True},
    }
    return (opening["field"] or b"") + encode(
        {"jsonrpc": "2.0", "id": loads(request), "result": result}
    )


def is_ignorable(message: bytes) -> bool:
    """Whether it is a notification that nothing here needs, such as a log line or progress."""
    is_whole = message.lstrip().startswith(b"{") and message.rstrip().endswith(b"}")
    is_needed = b'"id"' in message or b"list_changed" in message
    return is_whole and b'"method"' in message and not is_needed


Failure = NotSent | Refused | Unknown
_TURNED_AWAY = (400, 401, 402, 403, 404, 405, 406, 407, 408, 410, 411, 415, 421, 426, 428, 429, 431)
# The official SDK's words for a tool that tried to ask its client something, and could not.
_COULD_NOT_ASK = re.compile(r"back-channel|elicitation|sampling|\broots\b", re.IGNORECASE)


def failure_of(error: Exception, wire: Wire | None) -> types.ErrorData | Failure:
    """What an exception from the SDK means for a call. `wire` is None for a child process."""
    if wire is None:
        if isinstance(error, ConnectionClosedError):
            return Unknown("The server ended without an answer.")
        return error.error if isinstance(error, MCPError) else _unreadable(error)
    status = wire.status or 0
    if not wire.has_begun:
        return NotSent(
            f"Could not connect to the server: {wire.failure or 'its session had ended'}."
        )
    if wire.failure:
        return Unknown(f"The connection ended without an answer: {wire.failure}.")
    if has_lost_its_session(wire):
        return NotSent("The server no longer knew the session.")
    said = f"The server answered {status}."
    if status == 413 and not wire.was_handled:
        return Refused(said)
    is_bad_request = status == 400 and wire.code is not None
    if status in _TURNED_AWAY and not (wire.was_handled or is_bad_request):
        return NotSent(said, retry_after=asked_wait(status, wire.headers, None, datetime.now(UTC)))
    if isinstance(error, MCPError) and error.code == wire.code:
        return error.error
    if status >= 300:
        return Unknown(said)
    if isinstance(error, ConnectionClosedError):
        return Unknown("The connection ended without an answer.")
    return _unreadable(error)


def has_lost_its_session(wire: Wire) -> bool:
    """The protocol has 404 for this, and many servers that restart answer 400 instead."""
    if wire.status == 400 and wire.code == types.UNSUPPORTED_PROTOCOL_VERSION:
        return True
    # An error that lacks the call's id comes from the server's transport, before any tool has run.
    is_from_transport = wire.code in (None, -32000, -32001, -32600) and not wire.names_the_call
    is_lost = wire.status == 404 or (wire.status == 400 and is_from_transport)
    return wire.had_session and is_lost and not wire.was_handled


def refusal_or_unknown(
    error: types.ErrorData, wire: Wire, *, has_asked: bool
) -> types.ErrorData | Unknown:
    """A running tool may ask its client something, and pass on our refusal under the code of its own."""
    is_late = has_asked or (wire.status or 0) >= 500 or _COULD_NOT_ASK.search(error.message)
    if error.code not in REFUSALS or not is_late:
        return error
    said = f"The server gave the error {error.code} once its tool may have run."
    return Unknown(said, tool_reply(error), is_outage=False)


def _unreadable(error: Exception) -> Unknown:
    return Unknown(
        f"The server's answer was no tool's result ({type(error).__name__}).", is_outage=False
    )
