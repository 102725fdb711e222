"""Dramatiq on Redis. A ticket says only that a kind has due work, so any may be lost or repeated."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import dramatiq
import redis
from dramatiq.brokers.redis import RedisBroker

from oncebox.errors import InvalidInput
from oncebox_dispatcher.telemetry import metrics
from oncebox_dispatcher.telemetry.logs import log_outage

MOST_OUTSTANDING = 8
_NAMESPACE = "oncebox"
_PATIENCE_SECONDS = 2
_IDLE_MILLISECONDS = 100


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


class _Broker(RedisBroker):
    def emit_after(self, signal: str, *args: Any, **kwargs: Any) -> None:
        # No ticket is ever delayed, and each delay queue would have a thread polling it.
        if signal != "declare_delay_queue":
            super().emit_after(signal, *args, **kwargs)


class _Outages(logging.Handler):
    """Dramatiq logs each failed poll of each queue, with a traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        log_outage("tickets", Exception(record.getMessage()), "Redis")


_dramatiq_log = logging.getLogger("dramatiq")
_dramatiq_log.addHandler(_Outages(logging.WARNING))
_dramatiq_log.propagate = False


class Tickets:
    """Each kind has a queue of its own, so that a deployment takes only its kinds' tickets."""

    def __init__(self, url: str) -> None:
        self._client = connect(url)
        # There is no middleware, since Dramatiq's retries would compete with our own.
        self._broker = _Broker(  # type: ignore[no-untyped-call]
            client=self._client, middleware=[], namespace=_NAMESPACE, dead_message_ttl=60_000
        )
        self._worker: dramatiq.Worker | None = None

    def ping(self) -> None:
        self._client.ping()

    def send(self, kind: str, count: int) -> None:
        """This blocks. It never leaves more than `MOST_OUTSTANDING` tickets untaken for a kind."""
        queue = _queue(kind)
        room = MOST_OUTSTANDING - self._client.llen(f"{_NAMESPACE}:{queue}")
        for _ in range(min(count, room)):
            self._broker.enqueue(dramatiq.Message(queue, queue, (), {}, {}))
            metrics.TICKETS_SENT.labels(kind).inc()

    def take(self, kind: str, taken: Callable[[str], object]) -> None:
        """From now on, call `taken` on a Dramatiq thread for each ticket. It must return at once."""
        if self._worker is None:
            self._worker = dramatiq.Worker(
                self._broker, worker_threads=1, worker_timeout=_IDLE_MILLISECONDS
            )
            self._worker.start()
        queue = _queue(kind)
        if queue in self._broker.get_declared_actors():
            return

        @dramatiq.actor(actor_name=queue, queue_name=queue, broker=self._broker)
        def _() -> None:
            metrics.TICKETS_TAKEN.labels(kind).inc()
            taken(kind)

    def close(self) -> None:
        """This blocks for up to half a second."""
        with suppress(redis.RedisError):
            if self._worker:
                self._worker.stop(timeout=_IDLE_MILLISECONDS * 5)
            self._client.close()


def _queue(kind: str) -> str:
    return f"due.{kind}"
