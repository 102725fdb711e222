"""What every sender is, and what they share."""

import ssl
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from pyreqwest.client import Client

from oncebox._postgres.database import Database, connect_async
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outbound.http_transports import open_pool
from oncebox_dispatcher.outbound.oauth import AccessToken, Grant
from oncebox_dispatcher.outbound.routes import Route
from oncebox_dispatcher.outcomes import Outcome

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
        self._pools: dict[tuple[float, Route], Client] = {}
        self._contexts: dict[Route, ssl.SSLContext] = {}
        self._tokens: dict[Grant, AccessToken] = {}
        self._databases: dict[tuple[str, int, str | None], Database] = {}

    def tls(self, route: Route) -> ssl.SSLContext:
        """Raises `Hold`, so senders ask for it while they prepare."""
        if route not in self._contexts:
            self._contexts[route] = route.context()
        return self._contexts[route]

    def pool(self, timeout: float, route: Route) -> Client:
        if (timeout, route) not in self._pools:
            self._pools[timeout, route] = open_pool(timeout, route)
        return self._pools[timeout, route]

    def access_token(self, grant: Grant) -> AccessToken:
        return self._tokens.get(grant) or self._tokens.setdefault(grant, AccessToken(grant))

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
