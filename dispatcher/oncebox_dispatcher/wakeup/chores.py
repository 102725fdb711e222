"""Loops that do a step of work when woken, or at intervals, and outlast the step's errors."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from oncebox._postgres.database import DATABASE_ERRORS
from oncebox_dispatcher.telemetry.logs import log, log_outage, where_raised

_RETRY_SECONDS = 0.25


class Chore:
    """`step` does one batch. It returns the seconds until the next, or None to wait for a wake."""

    def __init__(self, name: str, step: Callable[[], Awaitable[float | None]]) -> None:
        self._is_running = False
        self._name = name
        self._step = step
        self._due = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._stopping = False

    @property
    def is_busy(self) -> bool:
        return self._is_running or (self._due.is_set() and not self._stopping)

    def wake(self) -> None:
        self._due.set()

    def stop(self) -> None:
        self._stopping = True
        self._due.set()

    async def run(self) -> None:
        while await self._due.wait() and not self._stopping:
            self._due.clear()
            self._is_running = True
            with surviving(self._name):
                self._wake_in(await self._step())
            self._is_running = False
            await asyncio.sleep(0)  # A step that never waits must still let the others run.

    def _wake_in(self, seconds: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        if seconds == 0:
            self.wake()
        elif seconds is not None:
            self._alarm = asyncio.get_running_loop().call_later(seconds, self.wake)


@contextmanager
def surviving(step: str) -> Iterator[None]:
    """Log an error and go on, since one kind's trouble must not end the calls of the others."""
    try:
        yield
    except DATABASE_ERRORS as error:
        log_outage(step, error)
    except Exception as error:
        log.error("unexpected error", step=step, error=where_raised(error))


async def every(seconds: float, name: str, step: Callable[[], Awaitable[None]]) -> None:
    """The first step comes after one interval. One that fails is tried again sooner."""
    pause = seconds
    while True:
        await asyncio.sleep(pause)
        pause = min(seconds, _RETRY_SECONDS)
        with surviving(name):
            await step()
            pause = seconds
