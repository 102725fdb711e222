"""The relay: it watches PostgreSQL for all dispatchers, and tells them of due work through Dramatiq."""

import asyncio
import time
from collections import defaultdict

from redis import RedisError

from oncebox._postgres.database import Database, connect_async
from oncebox_core.store.effects.workloads import Workload
from oncebox_core.store.stats import dispatchers
from oncebox_dispatcher.telemetry.logs import log, log_outage
from oncebox_dispatcher.wakeup import broker
from oncebox_dispatcher.wakeup.listener import listen
from oncebox_dispatcher.wakeup.watch import PATIENCE_SECONDS, POLL_SECONDS, Poll, Watch

_REMINDER_SECONDS = 1


class Relay:
    """It writes nothing to PostgreSQL, so any number can run."""

    def __init__(self, database_url: str, redis_url: str) -> None:
        self._url = database_url
        self._redis = broker.connect(redis_url)
        self._broker = broker.open_broker(self._redis)
        self._database = Database(connect_async(database_url, 1), PATIENCE_SECONDS)
        self._watch = Watch(self._database)
        self._reaches_redis = True
        self._quiet_until: dict[str, float] = {}
        self._live: list[dispatchers.Presence] = []
        self._live_until = 0.0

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
            await self._watch.run(self._relay)
        finally:
            listening.cancel()
            await asyncio.wait([listening])
            self._redis.close()
            await self._database.close_async()

    async def _relay(self, poll: Poll) -> None:
        if time.monotonic() > self._live_until:
            self._live = await self._database.run_async(dispatchers.live)
            self._live_until = time.monotonic() + _REMINDER_SECONDS
        try:
            await asyncio.to_thread(self._send, poll.workloads)
        except RedisError as error:
            self._reaches_redis = False
            log_outage("relay", error, "Redis")
        else:
            self._reaches_redis = True

    def _send(self, workloads: list[Workload]) -> None:
        """Only queues that a live dispatcher reads get messages, so none grows without bound."""
        self._redis.ping()
        wanted = {each.kind: self._dispatchers_wanted(each) for each in workloads}
        messages: dict[str, int] = defaultdict(int)
        for each in self._live:
            sent = messages[each.queue or ""]
            kinds = [kind for kind in each.kinds if wanted.get(kind, 0) > sent]
            if kinds and each.queue:
                broker.send(self._broker, each.queue, kinds)
                messages[each.queue] += 1

    def _dispatchers_wanted(self, workload: Workload) -> int:
        """Work that has outlasted a poll is a backlog, which every dispatcher should share.

        They are told of a backlog only once a second, since one that has started on it goes on by
        itself. But behind one tenant's backlog, another's effect may have come at any time.
        """
        overdue, now = -min(workload.due_in.values(), default=1), time.monotonic()
        if overdue <= POLL_SECONDS:
            return int(overdue >= 0)
        if now < self._quiet_until.get(workload.kind, now):
            return int(workload.per_tenant)
        self._quiet_until[workload.kind] = now + _REMINDER_SECONDS
        return len(self._live)
