"""The relay: it watches PostgreSQL for all dispatchers, and sends them tickets."""

import asyncio
import time

from redis import RedisError

from oncebox._postgres.database import Database, connect_async
from oncebox_core.store.effects.workloads import Workload
from oncebox_dispatcher.telemetry.logs import log, log_outage
from oncebox_dispatcher.wakeup.listener import listen
from oncebox_dispatcher.wakeup.tickets import MOST_OUTSTANDING, Tickets
from oncebox_dispatcher.wakeup.watch import PATIENCE_SECONDS, POLL_SECONDS, Watch

_REMINDER_SECONDS = 1


class Relay:
    """It writes nothing to PostgreSQL, so any number can run."""

    def __init__(self, database_url: str, redis_url: str) -> None:
        self._url = database_url
        self._tickets = Tickets(redis_url)
        self._database = Database(connect_async(database_url, 1), PATIENCE_SECONDS)
        self._watch = Watch(self._database)
        self._reaches_redis = True
        self._quiet_until: dict[str, float] = {}

    @property
    def is_ready(self) -> bool:
        return self._watch.is_ready and self._reaches_redis

    def stop(self) -> None:
        self._watch.stop()

    async def run(self) -> None:
        listening = asyncio.create_task(listen(self._url, lambda _: self._watch.nudge()))
        try:
            await self._watch.await_database()
            log.info("relay started")
            await self._watch.run(lambda poll: asyncio.to_thread(self._send, poll.workloads))
        finally:
            listening.cancel()
            await asyncio.wait([listening])
            self._tickets.close()
            await self._database.close_async()

    def _send(self, workloads: list[Workload]) -> None:
        try:
            self._tickets.ping()
            for workload in workloads:
                if count := self._tickets_due(workload):
                    self._tickets.send(workload.kind, count)
        except RedisError as error:
            self._reaches_redis = False
            log_outage("relay", error, "Redis")
        else:
            self._reaches_redis = True

    def _tickets_due(self, workload: Workload) -> int:
        """Work that has outlasted a poll is a backlog, which more processes should share.

        While a kind has a backlog, its tickets are topped up only once a second, since a dispatcher
        that has started on it goes on by itself. But behind one tenant's backlog, another's effect may
        have come at any time.
        """
        overdue, now = -min(workload.due_in.values(), default=1), time.monotonic()
        if overdue <= POLL_SECONDS:
            return int(overdue >= 0)
        if now < self._quiet_until.get(workload.kind, now):
            return int(workload.per_tenant)
        self._quiet_until[workload.kind] = now + _REMINDER_SECONDS
        return MOST_OUTSTANDING
