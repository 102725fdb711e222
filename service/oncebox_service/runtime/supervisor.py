"""Several dispatcher processes under one supervisor, which replaces any that dies or hangs."""

import asyncio
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from ctypes import c_double
from multiprocessing.process import BaseProcess

from prometheus_client import values
from prometheus_client.multiprocess import MultiProcessCollector

from oncebox._postgres.database import DATABASE_ERRORS
from oncebox.errors import OnceboxError
from oncebox_dispatcher.telemetry.logs import log
from oncebox_service.presenting.terminal import complain_of
from oncebox_service.runtime.process import Part, run_parts
from oncebox_service.runtime.settings import Settings

# Each worker is a fresh interpreter, so it can share no connection, thread or lock with another.
_SPAWN = multiprocessing.get_context("spawn")
_REFUSED, _STOPPED = os.EX_CONFIG, os.EX_TEMPFAIL
_BEAT_SECONDS = 0.25
_HUNG_SECONDS = 60
_RESTART_SECONDS = 1


class _Slot:
    """A worker's place. The moments are on the monotonic clock, which all processes share."""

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
