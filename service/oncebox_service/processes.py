"""Run the long-lived parts of a process until a signal stops them."""

import asyncio
import gc
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_double
from multiprocessing.process import BaseProcess
from typing import Protocol

import uvloop
from prometheus_client import REGISTRY, disable_created_metrics, values
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from oncebox.errors import OnceboxError
from oncebox.shared.database import DATABASE_ERRORS
from oncebox_dispatcher.telemetry import configure_logs, log
from oncebox_service.metrics import serve_probes
from oncebox_service.settings import Settings
from oncebox_service.terminal import complain_of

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


# Each worker is a fresh interpreter, so it can share no connection, thread or lock with another.
_SPAWN = multiprocessing.get_context("spawn")
_REFUSED, _STOPPED = os.EX_CONFIG, os.EX_TEMPFAIL
_BEAT_SECONDS = 0.25
_HUNG_SECONDS = 60
_RESTART_SECONDS = 1


class _Slot:
    """One worker process's state. Its times are on the monotonic clock, which all processes share."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.alive_at = _SPAWN.RawValue(c_double, 0)
        self.ready_at = _SPAWN.RawValue(c_double, 0)


class Supervisor:
    """`make` must be picklable. A worker that ends with 0 has finished, and is not replaced."""

    def __init__(self, make: Callable[[], Part], size: int, settings: Settings) -> None:
        self._make = make
        self._settings = settings.model_copy(update={"metrics_port": None})
        self._slots = [_Slot(number) for number in range(size)]
        self._workers: dict[int, BaseProcess] = {}
        self._stopping = False
        self._folder = tempfile.TemporaryDirectory(prefix="oncebox-metrics-")
        self.collector = MultiProcessCollector(None, self._folder.name)  # type: ignore[no-untyped-call]

    @property
    def is_ready(self) -> bool:
        lately = time.monotonic() - 20 * _BEAT_SECONDS
        return not self._stopping and all(slot.ready_at.value > lately for slot in self._slots)

    def stop(self) -> None:
        self._stopping = True
        for worker in self._workers.values():
            worker.terminate()

    async def run(self) -> None:
        with self._folder:
            codes = await asyncio.gather(*map(self._keep_filled, self._slots))
        if _REFUSED in codes:
            raise OnceboxError("The workers cannot start, for the reason above.")

    async def _keep_filled(self, slot: _Slot) -> int:
        while not self._stopping:
            slot.alive_at.value, slot.ready_at.value = time.monotonic(), 0
            worker = self._workers[slot.number] = _SPAWN.Process(
                target=_work, args=(self._make, self._settings, slot, self._folder.name)
            )
            worker.start()
            log.info("worker started", pid=worker.pid)
            while (code := worker.exitcode) is None:
                await asyncio.sleep(_BEAT_SECONDS / 5)
                # A silent worker is spared until its leases run out, since it may yet settle its calls.
                silent = time.monotonic() - slot.alive_at.value
                if silent > max(_HUNG_SECONDS, 2 * self._settings.lease):
                    worker.kill()
            if code == _REFUSED:
                self.stop()
            if code in (0, _REFUSED):
                return code
            if not self._stopping:
                log.error("worker ended; starting another", pid=worker.pid, code=code)
                await asyncio.sleep(_RESTART_SECONDS)
        return 0


class _Worker:
    """A part that reports to its supervisor, and stops gracefully should that be killed."""

    is_ready = True

    def __init__(self, part: Part, slot: _Slot) -> None:
        self._part = part
        self._slot = slot
        self.was_stopped = False
        self.exit_code = 0

    def stop(self) -> None:
        self.was_stopped = True
        self._part.stop()

    async def run(self) -> None:
        beating = asyncio.create_task(self._beat())
        await self._part.run()
        beating.cancel()
        self.exit_code = _STOPPED if self.was_stopped else 0

    async def _beat(self) -> None:
        supervisor = multiprocessing.parent_process()
        while True:
            self._slot.alive_at.value = time.monotonic()
            self._slot.ready_at.value = time.monotonic() if self._part.is_ready else 0
            if not (supervisor and supervisor.is_alive()):
                self.stop()
            await asyncio.sleep(_BEAT_SECONDS)


def _work(make: Callable[[], Part], settings: Settings, slot: _Slot, folder: str) -> None:
    # A replacement counts on in the same files, so the totals hold and the files stay few.
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
    values.ValueClass = values.MultiProcessValue(lambda: slot.number)  # type: ignore[no-untyped-call]
    try:
        worker = _Worker(make(), slot)
        run_parts([worker], settings)
    except (OnceboxError, *DATABASE_ERRORS) as error:
        complain_of(error)
        sys.exit(_REFUSED)
    sys.exit(worker.exit_code)
