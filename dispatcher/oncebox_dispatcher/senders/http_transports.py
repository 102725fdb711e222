"""Two ways to make one HTTP exchange. Each claims "not sent" only on proof."""

import asyncio
import os
import ssl
import zlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import httpx
from yarl import URL

from oncebox.durations import format_duration
from oncebox_dispatcher.outcomes import NotSent, Unknown
from oncebox_dispatcher.senders.http_requests import Request

MAX_BODY_BYTES = 1024 * 1024
_MAX_HEADER_BYTES = 64 * 1024


@dataclass(slots=True)
class Response:
    """Once the status is in, nothing that befalls the body undoes it."""

    status: int
    headers: Mapping[str, str]
    content: bytearray = field(default_factory=bytearray)
    is_whole: bool = False

    async def read(self, chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks:
            self.content += chunk
            if len(self.content) > MAX_BODY_BYTES:
                return
        if self.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            self.content = bytearray(inflater.decompress(self.content, MAX_BODY_BYTES))
            self.is_whole = inflater.eof
        else:
            self.is_whole = True


async def exchange_fresh(
    request: Request, timeout: float, tls: ssl.SSLContext
) -> Response | NotSent | Unknown:
    """Stock httpx on a connection of its own, for calls that must never be repeated.

    On a reused connection, a reset would not tell an idle close from a lost reply.
    """
    response = None
    has_begun = False

    async def trace(event: str, _: dict[str, Any]) -> None:
        nonlocal has_begun
        has_begun = has_begun or not event.startswith("connection.")

    headers = [(name.encode(), value.encode()) for name, value in request.headers.items()]
    outgoing = httpx.Request(
        request.method,
        request.url,
        headers=headers,
        content=request.body,
        extensions={"trace": trace},
    )
    try:
        async with httpx.AsyncHTTPTransport(verify=tls) as transport, asyncio.timeout(timeout):
            incoming = await transport.handle_async_request(outgoing)
            response = Response(incoming.status_code, incoming.headers)
            await response.read(incoming.aiter_raw())
    except Exception as error:
        return response or _failure(error, timeout, has_begun=has_begun)
    return response


def open_session() -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
    )
    # aiohttp would silently repeat a PUT, and report only how the repeat went.
    session._retry_connection = False
    return session


async def exchange_pooled(
    request: Request, timeout: float, tls: ssl.SSLContext, session: aiohttp.ClientSession
) -> Response | NotSent | Unknown:
    """aiohttp on kept-alive connections, which is many times faster, for calls safe to repeat."""
    response = None
    try:
        async with (
            asyncio.timeout(timeout),
            session.request(
                request.method,
                URL(request.url, encoded=True),
                headers=request.headers,
                data=request.body,
                allow_redirects=False,
                ssl=tls,
                # Connecting must time out first, or the overall deadline would hide that proof.
                timeout=aiohttp.ClientTimeout(connect=timeout * 0.8, ceil_threshold=timeout),
            ) as incoming,
        ):
            response = Response(incoming.status, incoming.headers)
            await response.read(incoming.content.iter_any())
    except Exception as error:
        unconnected = isinstance(
            error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
        )
        return response or _failure(error, timeout, has_begun=not unconnected)
    return response


def _failure(error: Exception, timeout: float, *, has_begun: bool) -> NotSent | Unknown:
    if not has_begun:
        return NotSent(f"Could not connect to the provider: {network_cause(error)}.")
    if isinstance(error, TimeoutError):
        return Unknown(f"The provider did not answer within {format_duration(timeout)}.")
    return Unknown(f"The connection ended without an answer: {network_cause(error)}.")


def network_cause(error: BaseException) -> str:
    """The system's words for a failure. The libraries' own quote the URL, secrets and all."""
    described = "timed out" if isinstance(error, TimeoutError) else type(error).__name__
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLError):
            described = f"TLS: {getattr(cause, 'verify_message', None) or cause.strerror}"
        elif isinstance(cause, OSError) and cause.errno:
            described = os.strerror(cause.errno) if cause.errno > 0 else str(cause.strerror)
        cause = cause.__cause__ or cause.__context__
    return described.rstrip(".")
