"""Connections that outlive one call."""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pyreqwest.client import Client

from oncebox._postgres.database import Database, connect_async
from oncebox_core.catalog.model.mcp import McpServer
from oncebox_dispatcher.outbound.http_transports import open_client
from oncebox_dispatcher.outbound.mcp.addresses import Site, address_of
from oncebox_dispatcher.outbound.oauth import AccessToken, Grant
from oncebox_dispatcher.outbound.routes import Route
from oncebox_dispatcher.outbound.threads import Threads
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets

if TYPE_CHECKING:
    from oncebox_dispatcher.outbound.mcp.upstream import Upstream


K = TypeVar("K")
V = TypeVar("V")
_REFRESHES_AT_ONCE = 8
_MOST_TOKENS, _MOST_DATABASES, _MOST_SESSIONS = 20_000, 64, 64


class _Recent(Generic[K, V]):
    """`drop` gets each value that makes way for a newer one."""

    def __init__(self, most: int, drop: Callable[[V], object] = id) -> None:
        self.kept: dict[K, V] = {}
        self._most, self._drop = most, drop

    def get(self, key: K, make: Callable[[], V]) -> V:
        value = self.kept[key] = self.kept.pop(key) if key in self.kept else make()
        if len(self.kept) > self._most:
            self._drop(self.kept.pop(next(iter(self.kept))))
        return value


class Resources:
    """Connections that outlive an attempt, opened when first needed.

    Tenants bring their own, so of those only the most recently used are kept.
    """

    def __init__(self, database_url: str = "", mcp_message_bytes: int = 4 * 2**20) -> None:
        self._mcp_message_bytes = mcp_message_bytes
        self._closing: set[asyncio.Task[None]] = set()
        self._upstreams: _Recent[object, Upstream] = _Recent(
            _MOST_SESSIONS, lambda each: self._close_later(each.retire())
        )
        self._database_url = database_url
        self._clients: dict[tuple[float, Route, bool], Client] = {}
        self._contexts: dict[Route, ssl.SSLContext] = {}
        self._tokens: _Recent[Grant, AccessToken] = _Recent(_MOST_TOKENS)
        self._databases: dict[tuple[str, int], Database] = {}
        self._other_databases: _Recent[object, Database] = _Recent(
            _MOST_DATABASES, lambda each: self._close_later(each.close_async())
        )
        self._threads: dict[tuple[str, str], Threads] = defaultdict(Threads)

    def tls(self, route: Route) -> ssl.SSLContext:
        """Raises `Hold`, so senders ask for it while they prepare."""
        if route not in self._contexts:
            self._contexts[route] = route.context()
        return self._contexts[route]

    def client(self, timeout: float, route: Route, *, fresh: bool) -> Client:
        if (client := self._clients.get(key := (timeout, route, fresh))) is None:
            self.tls(route)  # This says best what is wrong with its files.
            client = self._clients[key] = open_client(timeout, route, fresh=fresh)
        return client

    def access_token(self, grant: Grant) -> AccessToken:
        shares = grant.refresh_token and self._database_url
        return self._tokens.get(
            grant,
            lambda: AccessToken(grant, self.database("", _REFRESHES_AT_ONCE) if shares else None),
        )

    def database(self, kind: str, size: int, url: str | None = None) -> Database:
        """A pool for one kind alone, so that a locked table holds up no other."""
        if url:
            return self._other_databases.get(
                (kind, url), lambda: Database(connect_async(url, size, prepares=True))
            )
        if (kind, size) not in self._databases:
            self._databases[kind, size] = Database(
                connect_async(self._database_url, size, prepares=True)
            )
        return self._databases[kind, size]

    def threads(self, kind: str, function: str) -> Threads:
        """All versions of a kind share these."""
        return self._threads[kind, function]

    def upstream(self, server: McpServer, secrets: Secrets) -> "Upstream":
        """Raises `Hold`. All kinds that reach a server in the same way, for one tenant, share a session."""
        try:  # This is imported late, since the SDK is optional and slow to import.
            from oncebox_dispatcher.outbound.mcp.upstream import Upstream
        except ModuleNotFoundError:
            raise Hold(
                "This needs the MCP SDK. Install oncebox-slim[dispatch,mcp], or oncebox."
            ) from None
        address = address_of(server, secrets)

        def make() -> Upstream:
            tls = token = None
            if isinstance(address, Site):
                tls = self.tls(address.route)
                token = self.access_token(address.grant) if address.grant else None
            return Upstream(address, server.timeout, self._mcp_message_bytes, tls, token)

        return self._upstreams.get((secrets.tenant, address, server.timeout), make)

    def _close_later(self, closing: Coroutine[Any, Any, None]) -> None:
        self._closing.add(task := asyncio.create_task(closing))
        task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        await asyncio.gather(
            *(each.close() for each in self._upstreams.kept.values()), *self._closing
        )
        for threads in self._threads.values():
            threads.close()
        for client in self._clients.values():
            await client.close()
        for database in (*self._databases.values(), *self._other_databases.kept.values()):
            await database.close_async()
