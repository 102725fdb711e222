"""A server that is reached by Streamable HTTP.

The SDK reports a lost session, a redirect and an unreadable answer with the same error codes by
which a server refuses a call. So this transport notes what really crossed the wire.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx2
import msgspec
from mcp import types
from mcp.client.streamable_http import streamable_http_client

from oncebox_dispatcher.outbound.http_transports import network_cause
from oncebox_dispatcher.outbound.mcp.addresses import Site
from oncebox_dispatcher.outbound.mcp.messages import Gatherer, is_chatter
from oncebox_dispatcher.outbound.oauth import AccessToken
from oncebox_dispatcher.outcomes import NotSent

_BREATH_SECONDS = 0.002
# Transports give these when they turn a request away, before any handler has seen it.
_TRANSPORTS_CODES = (-32700, -32600, -32000, -32001, types.UNSUPPORTED_PROTOCOL_VERSION)


@dataclass(slots=True)
class Wire:
    """What is known of one call's own request. `code` is that of an error which the server itself sent.

    With `was_handled`, the answer is one that only the call's handler gives, whatever its status.
    """

    seconds: float
    is_write: bool = False
    has_begun: bool = False
    failure: str | None = None
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    had_session: bool = False
    code: int | None = None
    was_handled: bool = False


# The SDK makes each request in the context of the call that asked for it.
current_wire: ContextVar[Wire] = ContextVar("oncebox_wire")


class _Error(msgspec.Struct):
    code: int


class _Message(msgspec.Struct):
    id: Any = None
    method: str | None = None
    error: _Error | None = None
    result: msgspec.Raw = msgspec.Raw()


def _read(message: bytes) -> _Message:
    with suppress(ValueError, msgspec.MsgspecError, RecursionError):
        return msgspec.json.decode(message.removeprefix(b"data:"), type=_Message)
    return _Message()


def _is_question(message: _Message) -> bool:
    return message.method is not None and message.id is not None


class Web(httpx2.AsyncBaseTransport):
    """`tokens` gets each access token that is used, so that it can be scrubbed.

    `questions` counts the server's own requests.
    """

    def __init__(
        self,
        site: Site,
        tls: ssl.SSLContext,
        token: AccessToken | None,
        tokens: deque[str],
        limit: int,
    ) -> None:
        self.questions = 0
        self._site, self._tls, self._limit = site, tls, limit
        self._token, self._tokens = token, tokens
        proxy = None
        if url := site.route.proxy:
            proxy = httpx2.Proxy(url, ssl_context=tls if url.startswith("https:") else None)
        kept = httpx2.Limits(max_connections=None, keepalive_expiry=4)
        self._pooled = httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy, limits=kept)
        # On a reused connection, a reset would not tell an idle close from a lost reply.
        never = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._fresh = httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy, limits=never)

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        headers = [(name.encode(), value.encode()) for name, value in self._site.headers]
        async with (
            httpx2.AsyncClient(transport=self, headers=headers, trust_env=False) as client,
            streamable_http_client(
                self._site.url,
                http_client=client,
                max_sse_event_size=2 * self._limit,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    async def aclose(self) -> None:
        await self._pooled.aclose()
        await self._fresh.aclose()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        wire = current_wire.get()
        if request.method != "POST" or not _is_question(_read(request.content)):
            # A stream of notifications, or our reply to the server's ping, says nothing about a call.
            wire = Wire(wire.seconds)
        token = await self._authorize(request, wire)
        # Connecting must time out first, or the call's own deadline would hide that proof.
        request.extensions["timeout"] = {"connect": wire.seconds * 0.8}
        had_begun, wire.has_begun = wire.has_begun, True
        try:
            way = self._fresh if wire.is_write else self._pooled
            response = await way.handle_async_request(request)
        except httpx2.TransportError as error:
            wire.failure = network_cause(error)
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
                wire.has_begun = had_begun
            raise
        wire.status, wire.headers = response.status_code, dict(response.headers)
        wire.had_session = "mcp-session-id" in request.headers
        if wire.status == 401 and self._token:
            self._token.discard(token)
        framing = ("content-length", "content-encoding")
        headers = [each for each in response.headers.multi_items() if each[0] not in framing]
        body = _Body(response, partial(self._noted, wire), self._limit)
        response = httpx2.Response(wire.status, headers=headers, stream=body)
        if response.is_client_error:  # The SDK leaves some of these unread.
            await response.aread()
        return response

    def _noted(self, wire: Wire, line: bytes) -> bytes:
        message = _read(line)
        self.questions += _is_question(message)
        if message.error:
            wire.code = message.error.code
        is_handlers_error = message.error and message.error.code not in _TRANSPORTS_CODES
        wire.was_handled |= message.id is not None and bool(message.result or is_handlers_error)
        return line

    async def _authorize(self, request: httpx2.Request, wire: Wire) -> str:
        if self._token is None:
            return ""
        token = await self._token.get(wire.seconds * 0.8, self._tls, self._site.route.proxy)
        if isinstance(token, NotSent):
            wire.failure = token.reason.rstrip(".")
            raise httpx2.ConnectError(token.reason)
        if token not in self._tokens:
            self._tokens.append(token)
        request.headers["Authorization"] = f"Bearer {token}"
        return token


class _Body(httpx2.AsyncByteStream):
    def __init__(
        self, response: httpx2.Response, noted: Callable[[bytes], bytes], limit: int
    ) -> None:
        self._response, self._noted, self._gatherer = response, noted, Gatherer(limit)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        has_events = self._response.headers.get("content-type", "").startswith("text/event-stream")
        async for chunk in self._response.aiter_bytes():
            if not has_events:
                self._gatherer.add(chunk)
            elif lines := self._gatherer.lines(chunk):
                wanted = [line for line in lines if not is_chatter(line.removeprefix(b"data:"))]
                yield b"".join(self._noted(line) + b"\n" for line in wanted)
                await asyncio.sleep(_BREATH_SECONDS if len(wanted) < len(lines) else 0)
        yield self._noted(self._gatherer.take())

    async def aclose(self) -> None:
        await self._response.aclose()
