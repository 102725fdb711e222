"""Loops that do a step of work when woken, or at intervals, and outlast the step's errors."""

import asyncio
from collections.abc import Awaitable, Callable

from oncebox._postgres.database import DATABASE_ERRORS
from oncebox_dispatcher.telemetry.logs import log, log_outage, where_raised

_RETRY_SECONDS = 0.25


class Chore:
    """`step` does one batch. It returns the seconds until the next, or None to wait for a wake."""

    def __init__(self, name: str, step: Callable[[], Awaitable[float | None]]) -> None:
        self.is_busy = False
        self._name = name
        self._step = step
        self._due = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._stopping = False

    def wake(self) -> None:
        self._due.set()

    def stop(self) -> None:
        self._stopping = True
        self._due.set()

    async def run(self) -> None:
        while await self._due.wait() and not self._stopping:
            self._due.clear()
            self.is_busy = True
            try:
                self._wake_in(await self._step())
            except DATABASE_ERRORS as error:
                log_outage(self._name, error)
            except Exception as error:  # One kind's trouble must not end the calls of the others.
                log.error("unexpected error", step=self._name, error=where_raised(error))
            self.is_busy = False

    def _wake_in(self, seconds: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        if seconds is not None:
            self._alarm = asyncio.get_running_loop().call_later(seconds, self.wake)


async def every(seconds: float, name: str, step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except DATABASE_ERRORS as error:
            log_outage(name, error)
            await asyncio.sleep(min(seconds, _RETRY_SECONDS))
        else:
            await asyncio.sleep(seconds)
