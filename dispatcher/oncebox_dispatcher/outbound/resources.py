"""Connections that outlive one call."""

import ssl
from collections import defaultdict

from pyreqwest.client import Client

from oncebox._postgres.database import Database, connect_async
from oncebox_dispatcher.outbound.http_transports import open_pool
from oncebox_dispatcher.outbound.oauth import AccessToken, Grant
from oncebox_dispatcher.outbound.routes import Route
from oncebox_dispatcher.outbound.threads import Threads


class Resources:
    """Connections that outlive an attempt, opened when first needed."""

    def __init__(self, database_url: str) -> None:
        self._database_url = database_url
        self._pools: dict[tuple[float, Route], Client] = {}
        self._contexts: dict[Route, ssl.SSLContext] = {}
        self._tokens: dict[Grant, AccessToken] = {}
        self._databases: dict[tuple[str, int, str | None], Database] = {}
        self._threads: dict[tuple[str, str], Threads] = defaultdict(Threads)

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

    def threads(self, kind: str, function: str) -> Threads:
        """All versions of a kind share these."""
        return self._threads[kind, function]

    async def close(self) -> None:
        for threads in self._threads.values():
            threads.close()
        for pool in self._pools.values():
            await pool.close()
        for database in self._databases.values():
            await database.close_async()
