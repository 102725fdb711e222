"""Dramatiq on Redis. The relay sends messages, and each dispatcher is a worker that runs the actor `wake`.

A message says only which kinds have due work, so any may be lost or repeated. Dispatchers that serve the
same kinds share a queue, and announce its name in the database.
"""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Collection
from contextlib import suppress

import dramatiq
import redis
from dramatiq.brokers.redis import RedisBroker

from oncebox.errors import InvalidInput
from oncebox_dispatcher.telemetry import metrics
from oncebox_dispatcher.telemetry.logs import log_outage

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
    """It has no middleware, since Dramatiq's retries would compete with our own."""
    return RedisBroker(  # type: ignore[no-untyped-call]
        client=client, middleware=[], namespace="oncebox", dead_message_ttl=60_000
    )


def send(broker: RedisBroker, queue: str, kinds: list[str]) -> None:
    broker.enqueue(dramatiq.Message(queue, ACTOR, (kinds,), {}, {}))
    for kind in kinds:
        metrics.TICKETS_SENT.labels(kind).inc()


class _OutageLog(logging.Handler):
    """Dramatiq logs a lost connection itself, and reconnects."""

    def emit(self, record: logging.LogRecord) -> None:
        log_outage("dramatiq", Exception(record.getMessage()), "Redis")


_dramatiq_log = logging.getLogger("dramatiq")
_dramatiq_log.handlers, _dramatiq_log.propagate = [_OutageLog(logging.WARNING)], False


class DramatiqWorker:
    def __init__(self, url: str, kinds: Collection[str], except_kinds: Collection[str]) -> None:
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
                metrics.TICKETS_TAKEN.labels(kind).inc()
            loop.call_soon_threadsafe(on_due, kinds)

        self._worker.start()
        try:
            await loop.create_future()
        finally:
            with suppress(redis.RedisError):  # A message that cannot be put back is no loss.
                self._worker.stop(timeout=10 * _POLL_MILLISECONDS)
