"""Commit a heartbeat each second, and so find out if the database has gone back in time."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from oncebox._postgres.database import DATABASE_ERRORS, Database
from oncebox_core.operations import rewinding
from oncebox_core.operations.rewinding import Pulse
from oncebox_core.store.rewinds import witnesses
from oncebox_dispatcher.memory import Memory
from oncebox_dispatcher.telemetry.logs import log
from oncebox_dispatcher.wakeup.chores import surviving

_SECONDS, _HASTY_SECONDS = 0.9, 0.1


class Heartbeat:
    """`forgotten` is called when the database turns out to lack something that this process committed."""

    def __init__(
        self,
        memory: Memory,
        lease_seconds: float,
        database: Database,
        forgotten: Callable[[], None],
        *,
        goes_on_regardless: bool,
    ) -> None:
        self._memory, self._lease_seconds = memory, lease_seconds
        self._database, self._forgotten = database, forgotten
        self._goes_on_regardless = goes_on_regardless
        self._is_holding = False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS if self._memory.would_be_missed else _HASTY_SECONDS)
            with surviving("heartbeat"):
                await self.beat()

    async def beat(self) -> None:
        memory = self._memory
        await memory.file.take_over(self._database, memory.last.name, self._lease_seconds)
        began = time.monotonic()
        pulse = Pulse(
            memory.last,
            memory.last_at,
            memory.begin_beat(),
            memory.has_lapsed,
            self._lease_seconds,
            memory.recall,
            self._goes_on_regardless,
        )
        echo = await self._database.run_async(rewinding.beat, pulse)
        memory.note_beat(echo.beaten, began, was_forgotten=echo.was_forgotten)
        if echo.was_forgotten:
            log.error("the database lacks this dispatcher's last commit")
            self._forgotten()
        if echo.is_holding and not self._is_holding:
            log.error("kinds hold, since the database may have lost sends; run `oncebox recover`")
        elif self._is_holding and not echo.is_holding:
            log.info("kinds no longer hold")
        self._is_holding = echo.is_holding

    async def retire(self) -> None:
        """The last beat gives any account that is owed, since the memory ends with this process.

        One that has claimed stays until its peers have seen it, so that they would miss it.
        """
        memory, deadline = self._memory, time.monotonic() + witnesses.LIVE_SECONDS
        with suppress(*DATABASE_ERRORS):
            await self.beat()
            while memory.last.effect and not memory.would_be_missed and time.monotonic() < deadline:
                await asyncio.sleep(_HASTY_SECONDS)
                await self.beat()
            await self._database.run_async(witnesses.retire, memory.last.name)
            memory.write_down(has_stopped=True)
