"""What every sender is, and what they share."""

import ssl
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import cached_property

import httpx
from pyreqwest.client import Client

from oncebox.store.database import Database, connect_async
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outcomes import Hold, Outcome
from oncebox_dispatcher.senders.http_transports import open_pool

# None: the call has settled its effect itself.
Call = Callable[[], Awaitable[Outcome | None]]


class Sender(ABC):
    async def warm_up(self) -> None:  # noqa: B027
        """Do slow set-up off the event loop. Called before each claim, when no lease is ticking."""

    @abstractmethod
    def prepare(self, attempt: Attempt) -> Call:
        """Render the call without touching the provider. The call keeps the kind's timeout.

        Raises `UnfitValue` to reject the payload, `ExpressionError` or `Hold` to hold the effect.
        """


class Resources:
    """Connections that outlive an attempt, opened when first needed."""

    def __init__(self, database_url: str, worker: str) -> None:
        self.worker = worker
        self._database_url = database_url
        self._pools: dict[float, Client] = {}
        self._databases: dict[tuple[str, int, str | None], Database] = {}

    @cached_property
    def tls(self) -> ssl.SSLContext:
        """Raises `Hold`, so senders ask for it while they prepare."""
        try:
            return httpx.create_ssl_context()
        except OSError:
            raise Hold("SSL_CERT_FILE does not name a readable PEM file. Mend it.") from None

    def pool(self, timeout: float) -> Client:
        if timeout not in self._pools:
            self._pools[timeout] = open_pool(timeout)
        return self._pools[timeout]

    def database(self, kind: str, size: int, url: str | None = None) -> Database:
        """A pool for one kind alone, so that a locked table holds up no other."""
        if (kind, size, url) not in self._databases:
            self._databases[kind, size, url] = Database(
                connect_async(url or self._database_url, size)
            )
        return self._databases[kind, size, url]

    async def close(self) -> None:
        for pool in self._pools.values():
            await pool.close()
        for database in self._databases.values():
            await database.close_async()
