"""How a provider is reached: whose certificates are trusted and shown, and through which proxy."""

import ssl
from pathlib import Path
from typing import NamedTuple

import httpx

from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.senders import Tls
from oncebox_dispatcher.outbound.trust import authorities
from oncebox_dispatcher.outcomes import Hold


class Route(NamedTuple):
    """`changed` makes a route new when its files are, so that a renewed certificate is used.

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


def route_for(tls: Tls | None, proxy: Template | None, scope: Scope, *, has_tls: bool) -> Route:
    if tls is None and proxy is None:
        return Route(has_tls=has_tls)
    paths = (
        [each.text(scope) if each else None for each in (tls.ca, tls.cert, tls.key)]
        if tls
        else [None] * 3
    )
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
