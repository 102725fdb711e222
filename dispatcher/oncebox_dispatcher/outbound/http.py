"""Make one HTTP exchange, and claim "not sent" only on proof.

Requests go through pyreqwest, since httpx takes ten times the CPU for each. The benchmark `clients`
compares the two.
"""

import asyncio
import os
import re
import ssl
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

import certifi
import httpx
from pyreqwest.client import Client, ClientBuilder
from pyreqwest.http import HeaderMap
from pyreqwest.proxy import ProxyBuilder

from oncebox.shared.outcomes import Hold, NotSent, Unknown
from oncebox.shared.replies import read_body
from oncebox_core.catalog import Scope, Template, Tls
from oncebox_core.times import format_duration, parse_duration
from oncebox_dispatcher.outbound.requests import Request

MAX_BODY_BYTES = 1024 * 1024
_BUFFER_BYTES = 16 * 1024
# Connecting must time out before the whole call does, since only that proves that nothing was sent.
_CONNECTING_SHARE = 0.8


@dataclass(slots=True)
class Response:
    """An HTTP response. Its status counts even if its body is then cut off."""

    status: int
    headers: dict[str, str]
    content: bytearray = field(default_factory=bytearray)
    is_whole: bool = False

    def length(self) -> int | None:
        declared = self.headers.get("content-length", "")
        is_declared = declared.isdigit() and "transfer-encoding" not in self.headers
        return int(declared) if is_declared else None

    def add(self, chunk: Any) -> bool:
        """Returns False once the body is too long to read on."""
        self.content += chunk
        return len(self.content) <= MAX_BODY_BYTES

    def finish(self) -> None:
        if self.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            self.content = bytearray(inflater.decompress(self.content, MAX_BODY_BYTES))
            self.is_whole = inflater.eof
        else:
            self.is_whole = True


class Route(NamedTuple):
    """The TLS files and proxy of a request. `changed` has the files' times, so a renewed one makes a new route.

    Loading the authorities is slow, so it is left out for a route that has no TLS in it.
    """

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    proxy: str | None = None
    changed: tuple[int, ...] = ()
    has_tls: bool = True

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.has_tls:
                context.load_verify_locations(cadata="\n".join(authorities(self.ca)))
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError:
            raise Hold("tls does not name readable, unencrypted PEM files. Mend it.") from None
        return context


def open_client(timeout: float, route: Route, *, fresh: bool) -> Client:
    """With `fresh`, each call has a connection of its own, as one that must never be repeated needs.

    On a reused connection, a reset would not tell an idle close from a lost reply.
    """
    builder = (
        ClientBuilder()
        .timeout(timedelta(seconds=timeout))
        .connect_timeout(timedelta(seconds=timeout * _CONNECTING_SHARE))
        # We close idle connections before most servers do, since their close looks like a lost reply.
        .pool_idle_timeout(timedelta(seconds=4))
        .follow_redirects(False)
        .no_proxy()
        .gzip(False)
        .deflate(False)
        .brotli(False)
        .zstd(False)
    )
    if fresh:  # HTTP/2 would share a connection, and resend a request whose stream was refused.
        builder = builder.pool_max_idle_per_host(0).http1_only()
    try:
        for pem in authorities(route.ca) if route.has_tls else ():
            builder = builder.add_root_certificate_pem(pem.encode())
        if route.cert:
            files = {route.cert, route.key or route.cert}
            builder = builder.identity_pem(b"\n".join(Path(file).read_bytes() for file in files))
        return (builder.proxy(ProxyBuilder.all(route.proxy)) if route.proxy else builder).build()
    except (OSError, ValueError):
        raise Hold("Its tls files or its proxy's URL cannot be used. Check them.") from None


async def exchange(
    request: Request, timeout: float, client: Client, *, with_proof: bool = False
) -> Response | NotSent | Unknown:
    """pyreqwest raises the same error before a request and after it. But it reads a streamed body only
    once it has connected, so an unread one proves that nothing was sent. That costs a tenth more.
    """
    response, unread = None, [request.body] if with_proof and request.body else []
    outgoing = client.request(request.method, request.url).headers(request.headers)
    if unread:
        outgoing = outgoing.header("content-length", str(len(unread[0])))
        outgoing = outgoing.body_stream(unread.pop() for _ in range(1))
    elif request.body is not None:
        outgoing = outgoing.body_bytes(request.body)
    # With no buffer, the status arrives before any fault in the body can hide it. That takes half as
    # much CPU again. A call without proof can be made again, and then has it.
    buffer = 0 if with_proof or not request.body else _BUFFER_BYTES
    try:
        async with outgoing.streamed_read_buffer_limit(buffer).build_streamed() as incoming:
            response = Response(incoming.status, _readable_headers(incoming.headers))
            reader, length = incoming.body_reader, response.length()
            while len(response.content) != length:
                chunk = await reader.read_chunk()
                if chunk is None:
                    break
                if not response.add(chunk):
                    return response
            response.finish()
    except Exception as error:
        causes = [cause["message"] for cause in getattr(error, "details", {}).get("causes") or []]
        # The first cause quotes the URL, secrets and all.
        cause = re.sub(r" \(os error \d+\)", "", causes[-1]) if causes[1:] else type(error).__name__
        return response or _failure(error, cause, timeout, has_begun=not unread)
    return response


async def exchange_without_body(
    request: Request, timeout: float, tls: ssl.SSLContext, proxy: str | None
) -> Response | NotSent | Unknown:
    """With no body to stream, the proof is the class of httpx's error."""
    response, limits = None, httpx.Timeout(None, connect=timeout * _CONNECTING_SHARE)
    headers = {name.encode(): value.encode() for name, value in request.headers.items()}
    client = httpx.AsyncClient(
        verify=tls, proxy=proxy_for(proxy, tls), trust_env=False, timeout=limits
    )
    try:
        async with (
            asyncio.timeout(timeout),
            client,
            client.stream(request.method, request.url, headers=headers) as incoming,
        ):
            response = Response(incoming.status_code, dict(incoming.headers))
            async for chunk in incoming.aiter_raw():
                if not response.add(chunk):
                    return response
            response.finish()
    except Exception as error:
        is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
        return response or _failure(error, network_cause(error), timeout, has_begun=not is_unsent)
    return response


def _readable_headers(headers: HeaderMap) -> dict[str, str]:
    """A header that comes several times is joined by commas."""
    with suppress(ValueError):
        values = headers.dict_multi_value()
        return {
            name: each if isinstance(each, str) else ", ".join(each)
            for name, each in values.items()
        }
    readable = {}
    for name in headers:
        with suppress(ValueError):  # The value is not ASCII.
            readable[name] = ", ".join(headers.getall(name))
    return readable


def _failure(error: Exception, cause: str, timeout: float, *, has_begun: bool) -> NotSent | Unknown:
    if not has_begun:
        return NotSent(f"Could not connect to the provider: {cause}.")
    if isinstance(error, TimeoutError):
        return Unknown(f"The provider did not answer within {format_duration(timeout)}.")
    return Unknown(f"The connection ended without an answer: {cause}.")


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


def reply_of(response: Response) -> dict[str, Any]:
    """What expressions see as `reply`. A body that did not arrive whole is missing from it."""
    reply = {"status": response.status, "headers": response.headers}
    return reply | {"body": read_body(text_of(response))} if response.is_whole else reply


def text_of(response: Response) -> str:
    return response.content.decode(errors="replace").removeprefix("\ufeff")


def describe_status(response: Response, request_url: str) -> str:
    """The status, and where a redirect leads. The query is left out, as it may hold a credential."""
    if not 300 <= response.status < 400 or "location" not in response.headers:
        return f"{response.status}."
    try:
        target = httpx.URL(request_url).join(response.headers["location"])
    except httpx.InvalidURL:
        return f"{response.status}, a redirect to no valid URL."
    place = str(target.copy_with(userinfo=b"", query=None, fragment=None))[:200]
    return (
        f"{response.status}, a redirect to {place}. Redirects are not followed, so check the URL."
    )


def route_for(tls: Tls | None, proxy: Template | None, scope: Scope, *, has_tls: bool) -> Route:
    if tls is None and proxy is None:
        return Route(has_tls=has_tls)
    files = (tls.ca, tls.cert, tls.key) if tls else (None,) * 3
    paths = [each.text(scope) if each else None for each in files]
    try:
        changed = tuple(Path(path).stat().st_mtime_ns for path in paths if path)
    except OSError as error:
        raise Hold(f"This process cannot read {error.filename}: {error.strerror}.") from None
    through = proxy.text(scope) if proxy else None
    if through is not None and not through.startswith(("http://", "https://")):
        raise Hold("The proxy's URL must start with http:// or https://. Check its variable.")
    return Route(paths[0], paths[1], paths[2], through, changed, has_tls=True)


def proxy_for(url: str | None, tls: ssl.SSLContext) -> httpx.Proxy | None:
    """Left to itself, httpx would check an https:// proxy against other authorities."""
    if url is None:
        return None
    return httpx.Proxy(url, ssl_context=tls if url.startswith("https:") else None)


_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def authorities(ca_file: str | None) -> list[str]:
    """Mozilla's, the system's, those that SSL_CERT_FILE and SSL_CERT_DIR name, and `tls.ca`.

    OpenSSL and rustls would each let the variables replace the rest, and read different stores.
    So the certificates are gathered here, in PEM, and handed to both.
    """
    system = ssl.get_default_verify_paths()
    files = [Path(certifi.where()), Path(system.openssl_cafile)]
    for folder in filter(None, [system.openssl_capath, *os.getenv("SSL_CERT_DIR", "").split(":")]):
        files += Path(folder).glob("*")
    found = [pem for file in dict.fromkeys(map(Path.resolve, files)) for pem in _read(file)]
    for setting, path in (("SSL_CERT_FILE", os.getenv("SSL_CERT_FILE")), ("tls.ca", ca_file)):
        if path and not (named := _read(Path(path))):
            raise Hold(f"{setting} does not name a readable PEM file with a certificate. Mend it.")
        found += named if path else []
    return list(dict.fromkeys(found))


def _read(file: Path) -> list[str]:
    try:
        return _CERTIFICATE.findall(file.read_text(encoding="ascii", errors="ignore"))
    except OSError:
        return []


# Providers have many ways to ask for a wait.
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_IN_MILLISECONDS = ("retry-after-ms", "x-ms-retry-after-ms")
# Many providers send these with every reply, so they count only once the limit is reached.
_RESETS = ("x-ratelimit-reset-after", "ratelimit-reset", "x-ratelimit-reset", "x-rate-limit-reset")
_REMAINING = ("ratelimit-remaining", "x-ratelimit-remaining", "x-rate-limit-remaining")
_YEAR_2001 = 10**9  # A number of seconds above this is a moment, not a length of time.
_LARGEST = 1e13


def asked_wait(status: int, headers: dict[str, str], body: Any, now: datetime) -> float | None:
    """`now` is used only where the provider does not give its own clock in `Date`."""
    now = _moment(headers.get("date", "")) or now
    for name in _IN_MILLISECONDS:
        if (milliseconds := _number(headers.get(name, ""))) is not None:
            return milliseconds / 1000
    if (seconds := _seconds(headers.get("retry-after", ""), now)) is not None:
        return seconds
    is_exhausted = any(headers.get(name, "").strip() == "0" for name in _REMAINING)
    if not (status == 429 or (status == 403 and is_exhausted)):
        return None
    if (seconds := _in_body(body)) is not None:
        return seconds
    # OpenAI limits both of these, and the one that has run out comes first.
    meters = sorted(
        ("requests", "tokens"), key=lambda each: headers.get(f"x-ratelimit-remaining-{each}") != "0"
    )
    resets = [
        headers.get(name, "") for name in (*_RESETS, *(f"x-ratelimit-reset-{m}" for m in meters))
    ]
    resets += re.findall(r"\b(?:t|reset)=([0-9]+)", headers.get("ratelimit", ""))
    waits = (_seconds(text, now) for text in resets)
    return next((seconds for seconds in waits if seconds is not None), None)


def _in_body(body: Any) -> float | None:
    parts = [body, body.get("parameters"), body.get("error")] if isinstance(body, dict) else []
    for part in parts:
        given = part.get("retry_after", part.get("retryAfter")) if isinstance(part, dict) else None
        if isinstance(given, int | Decimal | str) and (seconds := _number(str(given))) is not None:
            return seconds
    return None


def _seconds(text: str, now: datetime) -> float | None:
    # A proxy may repeat the header, which then arrives as "5, 5".
    if (number := _number(text.partition(",")[0])) is not None:
        if not _YEAR_2001 < number < _LARGEST:
            return number
        return max(0, (number / 1000 if number > _YEAR_2001 * 999 else number) - now.timestamp())
    with suppress(ValueError):
        return parse_duration(text)
    moment = _moment(text)
    return max(0, (moment - now).total_seconds()) if moment else None


def _number(text: str) -> float | None:
    return min(float(text), _LARGEST) if _NUMBER.fullmatch(text.strip()) else None


def _moment(text: str) -> datetime | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            moment = parse(text.strip())
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None
