"""A dispatcher: a lane for each kind, and the loops that feed and guard them."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from oncebox import nudge
from oncebox.store import catalogs, dispatchers, kinds
from oncebox.store.database import DATABASE_ERRORS, Database, connect_async
from oncebox.store.db import Db
from oncebox.store.kinds import Workload
from oncebox.store.revision import require_schema
from oncebox_dispatcher import metrics, recovery
from oncebox_dispatcher.definitions import Definitions
from oncebox_dispatcher.housekeeping import Housekeeper
from oncebox_dispatcher.lane import Lane
from oncebox_dispatcher.listener import listen
from oncebox_dispatcher.logs import log, log_moves, log_outage
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.sealer import Sealer
from oncebox_dispatcher.senders.base import Resources
from oncebox_dispatcher.settler import Settler
from oncebox_dispatcher.worker import Worker

POLL_SECONDS = 0.25
_HEARTBEAT_SECONDS = 5
_CONNECTIONS = 4


def worker_name() -> str:
    """For people to read. Leases have ids of their own."""
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"


class Dispatcher:
    """With `until_idle`, it stops by itself once nothing is due and nothing is under way."""

    def __init__(self, database_url: str, *, lease_seconds: float = 30, until_idle: bool = False):
        self._url = database_url
        self._until_idle = until_idle
        name = worker_name()
        self._database = Database(connect_async(database_url, _CONNECTIONS))
        # Renewals have a connection of their own, so that busy lanes cannot cost a lease.
        self._renewals = Database(connect_async(database_url, 1))
        self._nudged = asyncio.Event()
        self._resources = Resources(database_url, name)
        self._settler = Settler(self._database, name, lease_seconds)
        self._worker = Worker(
            name,
            lease_seconds,
            self._database,
            Definitions(self._resources),
            self._settler,
            self._nudged.set,
        )
        self._lanes: dict[str, Lane] = {}
        self._lane_tasks: list[asyncio.Task[None]] = []
        self._unreadable: set[tuple[str, int]] = set()
        self._stopping = asyncio.Event()
        self._polled_at = 0.0

    @property
    def is_ready(self) -> bool:
        return time.monotonic() - self._polled_at < 5 and not self._stopping.is_set()

    def stop(self) -> None:
        """Stop claiming. `run` returns once the calls under way are settled."""
        self._stopping.set()
        self._nudged.set()
        for lane in self._lanes.values():
            lane.stop()

    async def run(self) -> None:
        try:
            await self._await_database()
            async with asyncio.TaskGroup() as group:
                await self._run(group)
        finally:
            await self._resources.close()
            await self._database.close_async()
            await self._renewals.close_async()

    async def _await_database(self) -> None:
        while not self._stopping.is_set():
            try:
                return await self._database.run_async(require_schema)
            except DATABASE_ERRORS as error:
                if self._until_idle:
                    raise
                log_outage("start", error)
                await asyncio.sleep(1)

    async def _run(self, group: asyncio.TaskGroup) -> None:
        lease_seconds = self._worker.lease_seconds
        log.info("dispatcher started", name=self._worker.name)
        helpers = [
            group.create_task(self._settler.run()),
            group.create_task(listen(self._url, self._nudged.set)),
            group.create_task(_every(lease_seconds / 4, "renew", self._renew)),
            group.create_task(_every(min(lease_seconds / 4, 2), "recover", self._recover)),
            group.create_task(_every(_HEARTBEAT_SECONDS, "announce", self._announce)),
            group.create_task(_every(1, "tidy", Housekeeper(self._worker).run_once)),
            group.create_task(_every(_HEARTBEAT_SECONDS, "seal", Sealer(self._database).run_once)),
        ]
        await self._watch(group)
        log.info("stopping once the calls under way are settled")
        await asyncio.gather(*self._lane_tasks)
        deadline = time.monotonic() + lease_seconds
        while not self._is_idle() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        if not self._is_idle():
            log.error("some outcomes could not be stored; their effects will be recovered")
        for helper in helpers:
            helper.cancel()
        with suppress(*DATABASE_ERRORS):
            await self._database.run_async(dispatchers.retire, self._worker.name)
        log.info("dispatcher stopped")

    async def _watch(self, group: asyncio.TaskGroup) -> None:
        """Poll for due work and catalog changes, sooner when nudged."""
        while not self._stopping.is_set():
            # Callers leave out nudges that follow closely on another, so look once more.
            pause = nudge.QUIET_SECONDS * 1.25 if self._nudged.is_set() else POLL_SECONDS
            self._nudged.clear()
            was_idle = self._is_idle()
            try:
                due_in = await self._poll(group)
            except DATABASE_ERRORS as error:
                log_outage("poll", error)
            else:
                pause = min([pause, *(seconds for seconds in due_in if seconds > 0)])
                if self._until_idle and was_idle and self._is_idle() and min(due_in, default=1) > 0:
                    self.stop()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._nudged.wait(), 0.02 if self._until_idle else pause)

    async def _poll(self, group: asyncio.TaskGroup) -> list[float]:
        """Wake the lanes that have work, and return the seconds until each has."""
        due_in = []
        for workload in await self._database.run_async(kinds.workloads):
            lane = await self._lane_for(workload, group)
            for state, seconds in workload.due_in.items():
                if lane and lane.handles(state):
                    due_in.append(seconds)
                    if seconds <= 0:
                        lane.wake(state)
        self._polled_at = time.monotonic()
        return due_in

    async def _lane_for(self, workload: Workload, group: asyncio.TaskGroup) -> Lane | None:
        name, version = workload.kind, workload.version
        lane = self._lanes.get(name)
        if lane and lane.definition.version == version:
            return lane
        if (name, version) in self._unreadable:
            return None
        try:
            definition = await self._database.run_async(self._worker.definitions.get, name, version)
        except Hold as hold:
            self._unreadable.add((name, version))
            log.error("kind left to other dispatchers", kind=name, reason=str(hold))
            return None
        # This process may have the variable that others lacked.
        await self._database.run_async(catalogs.wake_held, [name])
        if self._stopping.is_set():
            return None
        if lane is None:
            lane = self._lanes[name] = Lane(name, definition, self._worker)
            self._lane_tasks.append(group.create_task(lane.run()))
            await self._announce()
        lane.definition = definition
        lane.wake()
        return lane

    def _is_idle(self) -> bool:
        return all(lane.is_idle for lane in self._lanes.values())

    async def _renew(self) -> None:
        await self._renewals.run_async(self._settler.renew_leases)

    async def _recover(self) -> None:
        while recovered := await self._database.run_async(recovery.recover, self._worker):
            for kind, settlement in recovered:
                metrics.LEASES_LOST.labels(kind).inc()
                log_moves(kind, [settlement])

    async def _announce(self) -> None:
        def announce(db: Db) -> None:
            dispatchers.announce(db, self._worker.name, list(self._lanes))
            metrics.OLDEST_TRANSACTION_SECONDS.set(dispatchers.oldest_transaction_seconds(db))

        await self._database.run_async(announce)


async def _every(seconds: float, step: str, action: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await action()
        except DATABASE_ERRORS as error:
            log_outage(step, error)
            await asyncio.sleep(min(seconds, POLL_SECONDS))
        else:
            await asyncio.sleep(seconds)
