"""Run the long-lived parts of a process until a signal stops them."""

import asyncio
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import uvloop
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from oncebox.errors import OnceboxError
from oncebox_dispatcher.logs import configure_logs, log
from oncebox_service.settings import Settings


class Part(Protocol):
    @property
    def is_ready(self) -> bool: ...

    async def run(self) -> None: ...

    def stop(self) -> None: ...


def exit_on_sigterm() -> None:
    """Until `run_parts` takes over, a signal unwinds the stack, so that what was started stops."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))


def run_parts(parts: Sequence[Part], settings: Settings) -> None:
    configure_logs(settings.log_level)
    # Every call in flight holds a socket, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_run(parts, settings))


async def _run(parts: Sequence[Part], settings: Settings) -> None:
    loop = asyncio.get_running_loop()

    def stop_all() -> None:
        for part in parts:
            part.stop()

    def interrupt() -> None:
        stop_all()
        loop.add_signal_handler(signal.SIGINT, _abandon)

    loop.add_signal_handler(signal.SIGTERM, stop_all)
    loop.add_signal_handler(signal.SIGHUP, stop_all)
    loop.add_signal_handler(signal.SIGINT, interrupt)
    async with _probes(parts, settings):
        running = [asyncio.create_task(part.run()) for part in parts]
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        stop_all()
        await asyncio.wait(running)
    for task in running:
        task.result()


def _abandon() -> None:
    log.warning("interrupted twice; calls under way are abandoned")
    os._exit(128 + signal.SIGINT)


@asynccontextmanager
async def _probes(parts: Sequence[Part], settings: Settings) -> AsyncIterator[None]:
    """/healthz asks only whether the process answers. A restart would not mend the database."""
    if settings.metrics_port is None:
        yield
        return

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(_: web.Request) -> web.Response:
        if all(part.is_ready for part in parts):
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", alive), web.get("/readyz", ready)]
    )
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host, settings.metrics_port).start()
        except OSError as error:
            raise cannot_listen(
                settings.host, settings.metrics_port, "--metrics-port", error
            ) from None
        yield
    finally:
        await runner.cleanup()


def cannot_listen(host: str, port: int, flag: str, error: OSError) -> OnceboxError:
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return OnceboxError(f"Cannot listen on {host}:{port}: {cause}. Choose another with {flag}.")
