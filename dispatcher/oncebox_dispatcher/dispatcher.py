"""A dispatcher: the loops that feed and guard its lanes."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from importlib.metadata import version

from oncebox import _tracing
from oncebox._postgres.database import DATABASE_ERRORS, Database, connect_async
from oncebox_core.store import kinds
from oncebox_core.store.kinds import Workload
from oncebox_core.store.stats import dispatchers, tally
from oncebox_core.store.stats.dispatchers import Presence
from oncebox_dispatcher.background import recovery
from oncebox_dispatcher.background.housekeeping import Housekeeper
from oncebox_dispatcher.background.sealer import Sealer
from oncebox_dispatcher.definitions import Definitions
from oncebox_dispatcher.delivery.settler import Settler
from oncebox_dispatcher.roster import Lanes
from oncebox_dispatcher.secrets import lacking
from oncebox_dispatcher.senders.base import Resources
from oncebox_dispatcher.telemetry import metrics
from oncebox_dispatcher.telemetry.logs import log, log_moves
from oncebox_dispatcher.wakeup.listener import listen
from oncebox_dispatcher.wakeup.watch import POLL_SECONDS, Watch, every
from oncebox_dispatcher.worker import Worker

# With Redis: how often a dispatcher polls all the same, and how long work may await its ticket.
SLOW_POLL_SECONDS = 2.0
_IDLE_POLL_SECONDS = 0.02
_HEARTBEAT_SECONDS = 5
_CONNECTIONS = 4


def worker_name() -> str:
    """For people to read. Leases have ids of their own."""
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"


class Dispatcher:
    """With `until_idle`, it stops by itself once nothing is due and nothing is under way.

    With `redis_url`, a relay's tickets tell it when to look for work.
    """

    def __init__(
        self,
        database_url: str,
        *,
        lease_seconds: float = 30,
        until_idle: bool = False,
        redis_url: str | None = None,
        kinds: Collection[str] = (),
        except_kinds: Collection[str] = (),
    ) -> None:
        self._url = database_url
        self._until_idle = until_idle
        self._named_kinds = [*kinds, *except_kinds]
        self._tickets = None
        if redis_url:
            from oncebox_dispatcher.wakeup.tickets import (
                Tickets,  # Without Redis, spare its memory.
            )

            self._tickets = Tickets(redis_url)
        self._ticketed: set[str] = set()
        _tracing.tracer()  # It may take a while to set up, so not under a lease.
        name = worker_name()
        self._version = version("oncebox")
        self._database = Database(connect_async(database_url, _CONNECTIONS))
        # Renewals have a connection of their own, so that busy lanes cannot cost a lease.
        self._renewals = Database(connect_async(database_url, 1))
        pause = SLOW_POLL_SECONDS if redis_url else POLL_SECONDS
        self._watch = Watch(self._database, _IDLE_POLL_SECONDS if until_idle else pause)
        self._resources = Resources(database_url, name)
        self._settler = Settler(self._database, name, lease_seconds)
        self._worker = Worker(
            name,
            lease_seconds,
            self._database,
            Definitions(self._resources),
            self._settler,
            lambda: self._look_at(*self._lanes.by_kind),
        )
        self._lanes: Lanes = Lanes(self._worker, kinds, except_kinds, self._take_tickets)
        self._was_idle = False

    @property
    def is_ready(self) -> bool:
        return self._watch.is_ready

    def stop(self) -> None:
        """Stop claiming. `run` returns once the calls under way are settled."""
        self._watch.stop()
        self._lanes.stop()

    async def run(self) -> None:
        try:
            await self._watch.await_database(patiently=not self._until_idle)
            for kind in () if self._watch.is_stopping else self._named_kinds:
                await self._database.run_async(kinds.require_kind, kind)
            async with asyncio.TaskGroup() as group:
                await self._run(group)
        finally:
            await self._resources.close()
            await self._database.close_async()
            await self._renewals.close_async()

    async def _run(self, group: asyncio.TaskGroup) -> None:
        lease_seconds = self._worker.lease_seconds
        log.info("dispatcher started", name=self._worker.name)
        chores = [
            self._settler.run(),
            every(lease_seconds / 4, "renew", self._renew),
            every(min(lease_seconds / 4, 2), "recover", self._recover),
            every(_HEARTBEAT_SECONDS, "announce", self._announce),
            every(1, "tidy", Housekeeper(self._worker).run_once),
            every(_HEARTBEAT_SECONDS, "seal", Sealer(self._database).run_once),
            every(_HEARTBEAT_SECONDS, "count", self._count),
        ]
        if self._tickets is None:
            chores.append(listen(self._url, self._watch.nudge))
        helpers = [group.create_task(chore) for chore in chores]
        await self._watch.run(partial(self._wake_lanes, group))
        log.info("stopping once the calls under way are settled")
        if self._tickets:
            await asyncio.to_thread(self._tickets.close)
        await self._lanes.finish()
        deadline = time.monotonic() + lease_seconds
        while not self._lanes.is_idle and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        if not self._lanes.is_idle:
            log.error("some outcomes could not be stored; their effects will be recovered")
        for helper in helpers:
            helper.cancel()
        with suppress(*DATABASE_ERRORS):
            await self._database.run_async(dispatchers.retire, self._worker.name)
        log.info("dispatcher stopped")

    def _take_tickets(self, kind: str) -> None:
        if self._tickets:
            loop = asyncio.get_running_loop()
            self._tickets.take(kind, partial(loop.call_soon_threadsafe, self._look_at))

    def _look_at(self, *names: str) -> None:
        self._ticketed.update(names)
        self._watch.nudge()

    async def _wake_lanes(self, group: asyncio.TaskGroup, workloads: list[Workload]) -> None:
        ticketed, self._ticketed = self._ticketed, set()
        is_idle = self._lanes.is_idle
        for workload in workloads:
            if await self._lanes.update(workload, group):
                is_idle = False
                await self._announce()
            lane = self._lanes.serving(workload)
            patience = SLOW_POLL_SECONDS if self._tickets and workload.kind not in ticketed else 0
            for state, seconds in workload.due_in.items():
                if lane and seconds <= 0:
                    is_idle = False
                    if seconds <= -patience:
                        lane.wake(state)
        # Idle before this poll too, so that nothing was settled, and so freed, behind its back.
        if self._until_idle and is_idle and self._was_idle:
            self.stop()
        self._was_idle = is_idle

    async def _renew(self) -> None:
        await self._renewals.run_async(self._settler.renew_leases)

    async def _recover(self) -> None:
        while recovered := await self._database.run_async(recovery.recover, self._worker):
            for kind, settlement in recovered:
                metrics.meter(kind).leases_lost.inc()
                log_moves(kind, [settlement])

    async def _count(self) -> None:
        while await self._database.run_async(tally.count_batch):
            pass

    async def _announce(self) -> None:
        lacks = {
            name: reasons
            for name, lane in self._lanes.by_kind.items()
            if (reasons := lacking(lane.definition.kind))
        }
        presence = Presence(self._worker.name, list(self._lanes.by_kind), lacks, self._version)
        await self._database.run_async(dispatchers.announce, presence)
