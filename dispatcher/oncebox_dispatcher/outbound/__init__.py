"""What senders and sources share to reach the outside: connections that outlive one call, and their logins."""

import asyncio
import base64
import hashlib
import hmac
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pyreqwest.client import Client

from oncebox.shared.database import Database, connect_async
from oncebox.shared.outcomes import Hold, NotSent, Unknown
from oncebox_core.catalog import Endpoint, McpServer, Scope, Template
from oncebox_dispatcher.outbound import http
from oncebox_dispatcher.outbound.mcp_calls import Site, address_of
from oncebox_dispatcher.outbound.oauth import AccessToken, Grant
from oncebox_dispatcher.outbound.requests import Request
from oncebox_dispatcher.outbound.user_code import Threads
from oncebox_dispatcher.secrets import Secrets

if TYPE_CHECKING:
    from oncebox_dispatcher.outbound.mcp_sessions import Upstream


K = TypeVar("K")
V = TypeVar("V")
_REFRESHES_AT_ONCE = 8
_MOST_TOKENS, _MOST_DATABASES, _MOST_SESSIONS = 20_000, 64, 64


class _Recent(Generic[K, V]):
    """A cache of the most recently used values. `drop` is called with each value that it evicts."""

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
        self._clients: dict[tuple[float, http.Route, bool], Client] = {}
        self._contexts: dict[http.Route, ssl.SSLContext] = {}
        self._tokens: _Recent[Grant, AccessToken] = _Recent(_MOST_TOKENS)
        self._databases: dict[tuple[str, int], Database] = {}
        self._other_databases: _Recent[object, Database] = _Recent(
            _MOST_DATABASES, lambda each: self._close_later(each.close_async())
        )
        self._threads: dict[tuple[str, str], Threads] = defaultdict(Threads)

    def tls(self, route: http.Route) -> ssl.SSLContext:
        """Raises `Hold`, so senders ask for it while they prepare."""
        if route not in self._contexts:
            self._contexts[route] = route.context()
        return self._contexts[route]

    def client(self, timeout: float, route: http.Route, *, fresh: bool) -> Client:
        if (client := self._clients.get(key := (timeout, route, fresh))) is None:
            self.tls(route)  # This gives the clearest error if a TLS file is wrong.
            client = self._clients[key] = http.open_client(timeout, route, fresh=fresh)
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
        """The threads that run one function. All versions of its kind share them."""
        return self._threads[kind, function]

    def upstream(self, server: McpServer, secrets: Secrets) -> "Upstream":
        """Raises `Hold`. All kinds that reach a server in the same way, for one tenant, share a session."""
        try:  # This is imported late, since the SDK is optional and slow to import.
            from oncebox_dispatcher.outbound.mcp_sessions import Upstream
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


Exchange = Callable[[], Awaitable[http.Response | NotSent | Unknown]]


def prepare_exchange(
    endpoint: Endpoint,
    request: Request,
    scope: Scope,
    secrets: Secrets,
    resources: Resources,
    timeout: float,
    *,
    fresh: bool = False,
    with_proof: bool = True,
    may_start: Callable[[], bool] = lambda: True,
) -> Exchange:
    has_tls = request.url.startswith("https:") or endpoint.oauth2 is not None
    route = http.route_for(endpoint.tls, endpoint.proxy, scope, has_tls=has_tls)
    send: Exchange
    if with_proof and not request.body:
        send = partial(
            http.exchange_without_body, request, timeout, resources.tls(route), route.proxy
        )
    else:
        client = resources.client(timeout, route, fresh=fresh)
        send = partial(http.exchange, request, timeout, client, with_proof=with_proof)
    if endpoint.basic:
        login = f"{endpoint.basic.username.text(scope)}:{endpoint.basic.password.text(scope)}"
        secrets.hide(credentials := base64.b64encode(login.encode()).decode())
        request.headers["Authorization"] = f"Basic {credentials}"
    if endpoint.oauth2 is None:
        return send
    tls = resources.tls(route)
    access_token = resources.access_token(Grant.of(endpoint.oauth2, scope))

    async def send_with_token() -> http.Response | NotSent | Unknown:
        token = await access_token.get(timeout, tls, route.proxy)
        if isinstance(token, NotSent):
            return token
        if not may_start():
            return NotSent("Fetching a token took most of the lease, so the call was not started.")
        secrets.hide(token)
        request.headers["Authorization"] = f"Bearer {token}"
        response = await send()
        if isinstance(response, http.Response) and response.status == 401:
            access_token.discard(token)
        return response

    return send_with_token


def sign(
    request: Request, signers: list[Template], scope: Scope, message_id: str, now: int
) -> None:
    """Sign by Standard Webhooks. While a secret is being rotated, the old and the new one both sign."""
    signatures = [
        signature(signer, scope, message_id, str(now), request.body or b"") for signer in signers
    ]
    request.headers |= {
        "webhook-id": message_id,
        "webhook-timestamp": str(now),
        "webhook-signature": " ".join(signatures),
    }


def signature(signer: Template, scope: Scope, message_id: str, timestamp: str, body: bytes) -> str:
    try:
        key = base64.b64decode(signer.text(scope).removeprefix("whsec_") + "==")
    except ValueError:
        key = b""
    if len(key) < 16:
        raise Hold(
            f"{signer.source} is not a signing secret: whsec_ and 24 bytes or more in base64."
        )
    signed = f"{message_id}.{timestamp}.".encode() + body
    return f"v1,{base64.b64encode(hmac.digest(key, signed, hashlib.sha256)).decode()}"
