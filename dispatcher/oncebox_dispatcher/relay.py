"""Dramatiq on Redis. The relay sends messages, and each dispatcher is a worker that runs the actor `wake`.

A message says only which kinds have due work, so any may be lost or repeated. Dispatchers that serve the
same kinds share a queue, and announce its name in the database.
"""

import asyncio
import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

import dramatiq
import redis
from dramatiq.brokers.redis import RedisBroker
from redis import RedisError

from oncebox.errors import InvalidInput
from oncebox.shared.database import Database, connect_async
from oncebox_core import stats
from oncebox_core.effects.queue import Workload
from oncebox_dispatcher import telemetry
from oncebox_dispatcher.polling import PATIENCE_SECONDS, POLL_SECONDS, Poll, Poller, listen
from oncebox_dispatcher.telemetry import log, log_outage

ACTOR = "wake"
_PATIENCE_SECONDS = 2
# Dramatiq polls Redis, and waits at most this long in between.
_POLL_MILLISECONDS = 25


def connect(url: str) -> redis.Redis:
    try:
        client = redis.Redis.from_url(
            url.strip(), socket_timeout=_PATIENCE_SECONDS, socket_connect_timeout=_PATIENCE_SECONDS
        )
        client.connection_pool.make_connection()  # Unknown options fail here. No socket opens.
    except (ValueError, TypeError):
        raise InvalidInput(
            "The Redis URL must look like redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS, "
            "with special characters in the password percent-encoded."
        ) from None
    return client


def open_broker(client: redis.Redis) -> RedisBroker:
    """A broker with no middleware, since Dramatiq's retries would compete with our own."""
    return RedisBroker(  # type: ignore[no-untyped-call]
        client=client, middleware=[], namespace="oncebox", dead_message_ttl=60_000
    )


def send(broker: RedisBroker, queue: str, kinds: list[str]) -> None:
    broker.enqueue(dramatiq.Message(queue, ACTOR, (kinds,), {}, {}))
    for kind in kinds:
        telemetry.MESSAGES_SENT.labels(kind).inc()


class _OutageLog(logging.Handler):
    """Dramatiq logs a lost connection itself, and reconnects."""

    def emit(self, record: logging.LogRecord) -> None:
        log_outage("dramatiq", Exception(record.getMessage()), "Redis")


class DramatiqWorker:
    def __init__(self, url: str, kinds: Collection[str], except_kinds: Collection[str]) -> None:
        its_log = logging.getLogger("dramatiq")
        its_log.handlers, its_log.propagate = [_OutageLog(logging.WARNING)], False
        choice = repr((sorted(kinds), sorted(except_kinds))).encode()
        self.queue = f"due-{hashlib.sha256(choice).hexdigest()[:12]}"
        self._broker = open_broker(connect(url))
        self._worker = dramatiq.Worker(
            self._broker, worker_threads=1, worker_timeout=_POLL_MILLISECONDS
        )

    async def run(self, on_due: Callable[[list[str]], object]) -> None:
        """It runs until it is cancelled, and calls `on_due` on this event loop."""
        loop = asyncio.get_running_loop()

        @dramatiq.actor(broker=self._broker, actor_name=ACTOR, queue_name=self.queue)
        def wake(kinds: list[str]) -> None:
            for kind in kinds:
                telemetry.MESSAGES_TAKEN.labels(kind).inc()
            loop.call_soon_threadsafe(on_due, kinds)

        self._worker.start()
        try:
            await loop.create_future()
        finally:
            with suppress(redis.RedisError):  # A message that cannot be put back is no loss.
                self._worker.stop(timeout=10 * _POLL_MILLISECONDS)


_REMINDER_SECONDS = 1


class Relay:
    """Tells dispatchers of due work. It writes nothing to PostgreSQL, so any number can run."""

    def __init__(self, database_url: str, redis_url: str) -> None:
        self._url = database_url
        self._redis = connect(redis_url)
        self._broker = open_broker(self._redis)
        self._database = Database(connect_async(database_url, 1), PATIENCE_SECONDS)
        self._poller = Poller(self._database)
        self._reaches_redis = True
        self._quiet_until: dict[str, float] = {}
        self._live: list[stats.Presence] = []
        self._live_until = 0.0

    @property
    def is_ready(self) -> bool:
        return self._poller.is_ready and self._reaches_redis

    def stop(self) -> None:
        self._poller.stop()

    async def run(self) -> None:
        listening = asyncio.create_task(listen(self._url, lambda _: self._poller.nudge()))
        try:
            await self._poller.await_database()
            log.info("relay started")
            await self._poller.run(self._relay)
        finally:
            listening.cancel()
            await asyncio.wait([listening])
            self._redis.close()
            await self._database.close_async()

    async def _relay(self, poll: Poll) -> None:
        if time.monotonic() > self._live_until:
            self._live = await self._database.run_async(stats.live_dispatchers)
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
                send(self._broker, each.queue, kinds)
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
