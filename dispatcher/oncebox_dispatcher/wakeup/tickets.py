"""Dramatiq on Redis. A ticket says only that a kind has due work, so any may be lost or repeated."""

import random
import threading
from collections.abc import Callable, Iterable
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
_WAIT_SECONDS = 1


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


class Tickets:
    """Each kind has a queue of its own, so that a deployment takes only its kinds' tickets."""

    def __init__(self, url: str) -> None:
        self._client = connect(url)
        # There is no middleware, since Dramatiq's retries would compete with our own.
        self._broker = RedisBroker(  # type: ignore[no-untyped-call]
            client=self._client, middleware=[], namespace=_NAMESPACE, dead_message_ttl=60_000
        )
        self._kinds: dict[str, str] = {}
        self._taker: threading.Thread | None = None
        self._closed = threading.Event()

    def ping(self) -> None:
        self._client.ping()

    def send(self, kind: str, count: int) -> None:
        """This blocks. It never leaves more than `MOST_OUTSTANDING` tickets untaken for a kind."""
        queue = _queue(kind)
        room = MOST_OUTSTANDING - self._client.llen(f"{_NAMESPACE}:{queue}")
        for _ in range(min(count, room)):
            self._broker.enqueue(dramatiq.Message(queue, queue, (), {}, {}))
            metrics.TICKETS_SENT.labels(kind).inc()

    def take(self, kinds: Iterable[str], taken: Callable[[str], object]) -> None:
        """From now on, call `taken` on a thread for each ticket of these kinds. It must not block."""
        self._kinds = {f"{_NAMESPACE}:{_queue(kind)}": kind for kind in kinds}
        if self._taker is None:
            self._taker = threading.Thread(target=self._take_all, args=[taken], daemon=True)
            self._taker.start()

    def _take_all(self, taken: Callable[[str], object]) -> None:
        """One command waits on every queue. Dramatiq's worker would poll each from its own thread."""
        while not self._closed.is_set():
            try:
                if kind := self._take_one():
                    metrics.TICKETS_TAKEN.labels(kind).inc()
                    with suppress(RuntimeError):  # The dispatcher's loop may have ended meanwhile.
                        taken(kind)
            except redis.RedisError as error:
                if not self._closed.wait(_WAIT_SECONDS):
                    log_outage("tickets", error, "Redis")
        self._client.close()

    def _take_one(self) -> str | None:
        kinds = self._kinds
        if not kinds:
            self._closed.wait(_WAIT_SECONDS)
            return None
        # Redis serves the first queue that has a ticket, so no kind may always come first.
        ticket: Any = self._client.blpop(random.sample(list(kinds), len(kinds)), _WAIT_SECONDS)
        if ticket is None:
            return None
        queue, message_id = ticket
        self._client.hdel(f"{queue.decode()}.msgs", message_id)
        return kinds[queue.decode()]

    def close(self) -> None:
        self._closed.set()
        if self._taker is None:
            self._client.close()


def _queue(kind: str) -> str:
    return f"due.{kind}"
