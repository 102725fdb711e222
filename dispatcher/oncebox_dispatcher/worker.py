"""What the parts of one dispatcher share."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from oncebox._postgres.database import DATABASE_ERRORS, Database
from oncebox_dispatcher.definitions import Definitions
from oncebox_dispatcher.delivery.settler import Settler
from oncebox_dispatcher.telemetry.logs import log, log_outage, where_raised


@dataclass(frozen=True, slots=True)
class Worker:
    name: str
    lease_seconds: float
    database: Database
    definitions: Definitions
    settler: Settler
    look_again: Callable[[], None]


class Chore:
    """Work that is done a batch at a time, whenever it is woken, until `step` says no more."""

    def __init__(self, name: str, step: Callable[[], Awaitable[bool]]) -> None:
        self.is_busy = False
        self._name = name
        self._step = step
        self._due = asyncio.Event()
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
                if await self._step():
                    self._due.set()
            except DATABASE_ERRORS as error:
                log_outage(self._name, error)
            except Exception as error:  # One kind's trouble must not end the calls of the others.
                log.error("unexpected error", step=self._name, error=where_raised(error))
            self.is_busy = False
