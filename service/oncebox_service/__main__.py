"""The `oncebox` command's entry point, which keeps its start quick."""

import asyncio
import gc
import re
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from importlib import import_module
from typing import Any

from oncebox_service import host_environment


def main() -> None:
    # Importing makes many objects and no garbage, and collecting meanwhile slows every command.
    gc.disable()
    with ExitStack() as stack:
        early = None
        # The command itself meets the same fault later, and explains it.
        with suppress(ModuleNotFoundError, OSError):
            if sys.argv[1:2] in (["gateway"], ["mcp"]):
                _import_mcp()
            if words := _server_on_stdio(sys.argv[1:]):
                runner = asyncio.Runner(loop_factory=import_module("uvloop").new_event_loop)
                early = EarlyServer(stack.enter_context(runner), words)
        from oncebox_service import cli

        gc.freeze()
        gc.set_threshold(50_000, 20, 20)
        gc.enable()
        cli.main(early)


def _import_mcp() -> None:
    """A host waits for these commands. They use few of the SDK's models, so each is built at its first use."""
    from pydantic import BaseModel

    BaseModel.model_config["defer_build"] = True
    try:
        import_module("mcp")
    finally:
        del BaseModel.model_config["defer_build"]


def _server_on_stdio(arguments: list[str]) -> list[str]:
    """COMMAND, where these surely are `gateway NAME [--OPTION VALUE]... -- COMMAND` and stay on stdio."""
    end = arguments.index("--") if "--" in arguments else 0
    if end < 2 or arguments[0] != "gateway" or arguments[1].startswith("-"):
        return []
    pairs = [each for each in arguments[2:end] if each != "--observe"]
    are_options = all(re.fullmatch(r"--(?!port|help)[a-z-]+", each) for each in pairs[::2])
    return arguments[end + 1 :] if are_options and len(pairs) % 2 == 0 else []


class EarlyServer:
    """A gateway's server, which starts while the gateway does the rest of its imports.

    The SDK's streams belong to one event loop, so the gateway must go on with `runner`.
    """

    def __init__(self, runner: asyncio.Runner, words: list[str]) -> None:
        self.runner = runner
        self._is_left = asyncio.Event()
        self._streams = runner.run(self._start(words))

    async def _start(self, words: list[str]) -> Any:
        from mcp import StdioServerParameters, stdio_client

        program = StdioServerParameters(command=words[0], args=words[1:], env=host_environment())
        started = asyncio.Future[Any]()

        async def hold() -> None:
            async with stdio_client(program) as streams:
                started.set_result(streams)
                await self._is_left.wait()

        self._holding = asyncio.create_task(hold())
        await asyncio.wait([started, self._holding], return_when=asyncio.FIRST_COMPLETED)
        return started.result() if started.done() else self._holding.result()

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        try:
            yield self._streams
        finally:
            await self.stop()

    async def stop(self) -> None:
        self._is_left.set()
        await self._holding


if __name__ == "__main__":
    main()
