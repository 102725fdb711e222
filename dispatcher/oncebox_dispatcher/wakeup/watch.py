"""Watch the queue for due work. Dispatchers and relays both do."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from oncebox._postgres import nudge
from oncebox._postgres.database import DATABASE_ERRORS, Database
from oncebox._postgres.revision import require_schema
from oncebox_core.store.effects.workloads import Workload, survey
from oncebox_dispatcher.telemetry.logs import log_outage

POLL_SECONDS = 0.25
# Every statement of a dispatcher or a relay is small, so a longer silence means trouble.
PATIENCE_SECONDS = 10
_BLIND_SECONDS = 5
_EVERY_KIND = "*"


@dataclass(frozen=True, slots=True)
class Poll:
    catalog_version: int
    workloads: list[Workload]
    named: set[str]

    def was_nudged_for(self, kind: str) -> bool:
        return kind in self.named or _EVERY_KIND in self.named


class Watch:
    """Polls every `pause` seconds, and sooner when nudged or when it knows of work to come."""

    def __init__(self, database: Database, pause: float = POLL_SECONDS) -> None:
        self.is_stopping = False
        self._database = database
        self._pause = pause
        self._nudged = asyncio.Event()
        self._polled_at = -float("inf")
        self._named: set[str] = set()

    @property
    def is_ready(self) -> bool:
        return time.monotonic() - self._polled_at < _BLIND_SECONDS and not self.is_stopping

    def nudge(self, *kinds: str) -> None:
        """Poll now. The kinds that are named here are known to have work."""
        self._named.update(kinds)
        self._nudged.set()

    def nudge_every_kind(self) -> None:
        self.nudge(_EVERY_KIND)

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

    async def run(self, act: Callable[[Poll], Awaitable[None]]) -> None:
        while not self.is_stopping:
            pause = self._pause
            if self._nudged.is_set():
                # A caller leaves out a nudge that closely follows its last, so poll again soon.
                pause = min(pause, nudge.QUIET_SECONDS * 1.25)
            self._nudged.clear()
            named, self._named = self._named, set()
            try:
                found = await self._database.run_async(survey)
                await act(Poll(found.catalog_version, found.workloads, named))
            except DATABASE_ERRORS as error:
                log_outage("poll", error)
            else:
                self._polled_at = time.monotonic()
                due_in = (seconds for each in found.workloads for seconds in each.due_in.values())
                pause = min([pause, *(seconds for seconds in due_in if seconds > 0)])
            with suppress(TimeoutError):
                await asyncio.wait_for(self._nudged.wait(), pause)
