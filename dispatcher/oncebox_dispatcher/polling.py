"""How a process learns of due work, and the loops that do it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import psycopg
from msgspec import Struct

from oncebox.shared import database, transactions
from oncebox.shared.database import (
    DATABASE_ERRORS,
    Database,
    connection_arguments,
    is_direct,
    require_schema,
)
from oncebox.shared.transactions import NUDGE_CHANNEL
from oncebox_core.effects.queue import Workload, survey
from oncebox_dispatcher.telemetry import log, log_outage, where_raised

POLL_SECONDS = 0.25
# Every statement of a dispatcher or a relay is small, so a longer silence means trouble.
PATIENCE_SECONDS = 10
_BLIND_SECONDS = 5
_EVERY_KIND = "*"


class Poll(Struct, frozen=True):
    catalog_version: int
    workloads: list[Workload]
    named: set[str]

    def was_nudged_for(self, kind: str) -> bool:
        return kind in self.named or _EVERY_KIND in self.named


class Poller:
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
                pause = min(pause, transactions.QUIET_SECONDS * 1.25)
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


_RECONNECT_SECONDS = 1


async def listen(database_url: str, nudged: Callable[[list[str]], None]) -> None:
    """`nudged` gets the kinds that each nudge names, which may be none."""
    arguments = connection_arguments(database_url)
    while True:
        with suppress(psycopg.Error):  # Polling carries on, and reports the outage.
            async with await database.AsyncConnection.connect(
                **arguments, autocommit=True
            ) as connection:
                if not await is_direct(connection):  # It would hand our nudges to other clients.
                    log.info("behind a connection pooler, so polling only")
                    return
                await connection.execute(f"LISTEN {NUDGE_CHANNEL}")
                # Silence is normal from here on. Should the server freeze, polling reports that.
                connection.patience_seconds = None
                async for nudge in connection.notifies():
                    nudged(nudge.payload.split())
        await asyncio.sleep(_RECONNECT_SECONDS)


_RETRY_SECONDS = 0.25


class PeriodicTask:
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
            with logging_errors(self._name):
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
def logging_errors(step: str) -> Iterator[None]:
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
        with logging_errors(name):
            await step()
            pause = seconds
