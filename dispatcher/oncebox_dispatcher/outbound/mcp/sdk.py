"""Import the SDK off the event loop, since that takes seconds."""

import asyncio
from contextlib import suppress
from functools import cache
from importlib import import_module


@cache
def _load() -> None:
    with suppress(ModuleNotFoundError):  # Asking for a server then says what to install.
        import_module("oncebox_dispatcher.outbound.mcp.upstream")


async def load_sdk() -> None:
    if not _load.cache_info().currsize:
        await asyncio.to_thread(_load)
