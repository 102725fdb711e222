"""Watch the queue for due work. Dispatchers and relays both do."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from oncebox._postgres import nudge
from oncebox._postgres.database import DATABASE_ERRORS, Database
from oncebox._postgres.revision import require_schema
from oncebox_core.store import kinds
from oncebox_core.store.kinds import Workload
from oncebox_dispatcher.telemetry.logs import log_outage

POLL_SECONDS = 0.25
_BLIND_SECONDS = 5


class Watch:
    """Polls every `pause` seconds, and sooner when nudged or when it knows of work to come."""

    def __init__(self, database: Database, pause: float = POLL_SECONDS) -> None:
        self.is_stopping = False
        self._database = database
        self._pause = pause
        self._nudged = asyncio.Event()
        self._polled_at = -float("inf")

    @property
    def is_ready(self) -> bool:
        return time.monotonic() - self._polled_at < _BLIND_SECONDS and not self.is_stopping

    def nudge(self) -> None:
        self._nudged.set()

    def stop(self) -> None:
        self.is_stopping = True
        self._nudged.set()

    async def await_database(self, *, patiently: bool = True) -> None:
        while not self.is_stopping:
            try:
                return await self._database.run_async(require_schema)
            except DATABASE_ERRORS as error:
                if not patiently:
                    raise
                log_outage("start", error)
                await asyncio.sleep(1)

    async def run(self, act: Callable[[list[Workload]], Awaitable[None]]) -> None:
        while not self.is_stopping:
            pause = self._pause
            if self._nudged.is_set():
                # Callers leave out nudges that follow closely on another, so look once more.
                pause = min(pause, nudge.QUIET_SECONDS * 1.25)
            self._nudged.clear()
            try:
                workloads = await self._database.run_async(kinds.workloads)
                await act(workloads)
            except DATABASE_ERRORS as error:
                log_outage("poll", error)
            else:
                self._polled_at = time.monotonic()
                due_in = (seconds for each in workloads for seconds in each.due_in.values())
                pause = min([pause, *(seconds for seconds in due_in if seconds > 0)])
            with suppress(TimeoutError):
                await asyncio.wait_for(self._nudged.wait(), pause)


async def every(seconds: float, step: str, action: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await action()
        except DATABASE_ERRORS as error:
            log_outage(step, error)
            await asyncio.sleep(min(seconds, POLL_SECONDS))
        else:
            await asyncio.sleep(seconds)
