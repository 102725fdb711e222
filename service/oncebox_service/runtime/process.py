"""Run the long-lived parts of a process until a signal stops them."""

import asyncio
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

import uvloop
from prometheus_client import REGISTRY, disable_created_metrics
from prometheus_client.registry import Collector

from oncebox_dispatcher.telemetry.logs import configure_logs, log
from oncebox_service.runtime.probes import serve_probes
from oncebox_service.runtime.settings import Settings

_POLITE_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class Part(Protocol):
    @property
    def is_ready(self) -> bool: ...

    async def run(self) -> None: ...

    def stop(self) -> None: ...


def exit_on_sigterm() -> None:
    """Until `run_parts` takes over, a signal unwinds the stack, so that what was started stops."""
    for number in _POLITE_SIGNALS:
        signal.signal(number, lambda received, _: sys.exit(128 + received))


def run_parts(parts: Sequence[Part], settings: Settings, counted: Collector = REGISTRY) -> None:
    """`counted` has the metrics that the parts count themselves."""
    configure_logs(settings.log_level)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "oncebox")
    # Every call in flight holds a socket, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # With hundreds of calls in flight, the default would rescan their objects many times a second.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    uvloop.run(_run(parts, settings, counted))


async def _run(parts: Sequence[Part], settings: Settings, counted: Collector) -> None:
    def stop_all() -> None:
        for part in parts:
            part.stop()

    def is_ready() -> bool:
        return all(part.is_ready for part in parts)

    with _stopping_on_signals(stop_all), serve_probes(is_ready, settings, counted):
        running = [asyncio.create_task(part.run()) for part in parts]
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        stop_all()
        await asyncio.wait(running)
    for task in running:
        task.result()


@contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """A process that has been asked to stop ignores further requests while it cleans up and exits.

    The event loop's own handlers would not do. They end with the loop, and a second SIGTERM would
    then kill a process that had stopped properly, leaving a private database running.
    """
    loop, received = asyncio.get_running_loop(), set[int]()

    def handle(number: int, _: object) -> None:
        is_second_interrupt = number == signal.SIGINT and number in received
        received.add(number)
        loop.call_soon_threadsafe(_abandon if is_second_interrupt else stop)

    before = {number: signal.signal(number, handle) for number in (*_POLITE_SIGNALS, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            is_ignored = received and number in _POLITE_SIGNALS
            signal.signal(number, signal.SIG_IGN if is_ignored else handler)


def _abandon() -> None:
    log.warning("interrupted twice; calls under way are abandoned")
    os._exit(128 + signal.SIGINT)
