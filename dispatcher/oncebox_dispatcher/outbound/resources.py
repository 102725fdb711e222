"""Connections that outlive one call."""

import asyncio
import ssl
from collections import defaultdict
from typing import TYPE_CHECKING

from pyreqwest.client import Client

from oncebox._postgres.database import Database, connect_async
from oncebox_core.catalog.model.mcp import McpServer
from oncebox_dispatcher.outbound.http_transports import open_pool
from oncebox_dispatcher.outbound.mcp.addresses import Program, Site, address_of
from oncebox_dispatcher.outbound.oauth import AccessToken, Grant
from oncebox_dispatcher.outbound.routes import Route
from oncebox_dispatcher.outbound.threads import Threads
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets

if TYPE_CHECKING:
    from oncebox_dispatcher.outbound.mcp.upstream import Upstream


class Resources:
    """Connections that outlive an attempt, opened when first needed."""

    def __init__(self, database_url: str = "", mcp_message_bytes: int = 4 * 2**20) -> None:
        self._mcp_message_bytes = mcp_message_bytes
        self._upstreams: dict[tuple[Program | Site, float], Upstream] = {}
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

    def upstream(self, server: McpServer, secrets: Secrets) -> "Upstream":
        """Raises `Hold`. All kinds that reach a server in the same way share one session."""
        try:  # This is imported late, since the SDK is optional and slow to import.
            from oncebox_dispatcher.outbound.mcp.upstream import Upstream
        except ModuleNotFoundError:
            raise Hold(
                "This needs the MCP SDK. Install oncebox-slim[dispatch,mcp], or oncebox."
            ) from None
        key = address, seconds = address_of(server, secrets), server.timeout
        if key not in self._upstreams:
            tls = token = None
            if isinstance(address, Site):
                tls = self.tls(address.route)
                token = self.access_token(address.grant) if address.grant else None
            self._upstreams[key] = Upstream(address, seconds, self._mcp_message_bytes, tls, token)
        return self._upstreams[key]

    async def close(self) -> None:
        await asyncio.gather(*(upstream.close() for upstream in self._upstreams.values()))
        for threads in self._threads.values():
            threads.close()
        for pool in self._pools.values():
            await pool.close()
        for database in self._databases.values():
            await database.close_async()
