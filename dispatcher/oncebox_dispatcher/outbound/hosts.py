"""Render a URL in which a connection may choose the host, and hold that choice to its `hosts`."""

import re
from urllib.parse import quote

import httpx

from oncebox._postgres.urls import parse_url
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template
from oncebox_dispatcher.outcomes import Hold

GIVEN = "\0"  # This marks where an expression's text starts. No payload can hold it.
_HAS_PATH = re.compile(r"[\w+]+://[^/?#]*[/?#]")
_HOST = re.compile(r"(\[[0-9A-Fa-f:]+\]|[\w.-]+)(:[0-9]+)?", re.ASCII)
_PORTS = {"http": 80, "https": 443, "smtp": 25, "smtp+starttls": 587, "smtps": 465}


def marked_url(template: Template, scope: Scope) -> tuple[str, bool]:
    """The URL with `GIVEN` before each value, and whether the connection had a say before its path.

    At the very start, a connection may give a whole URL. Anywhere else its text cannot leave its place.
    """
    url, is_chosen = "", False
    for text, by in template.pieces(scope):
        if by is None:
            url += text
        elif by.roots == {"connection"} and not _HAS_PATH.match(url):
            url += text if not url or _HOST.fullmatch(text) else quote(text, safe="")
            is_chosen = True
        elif by.is_of_account and "?" not in url and text in ("", ".", ".."):
            raise Hold(
                f"`{by.source}` is empty, '.' or '..', which a path cannot hold. Mend the tenant's row."
            )
        else:
            url += GIVEN + quote(text, safe="")
    return url, is_chosen


def server_url(template: Template, scope: Scope) -> str:
    """That of a mail server or a token endpoint, in which no payload has a part."""
    marked, is_chosen = marked_url(template, scope)
    url = marked.replace(GIVEN, "")
    if is_chosen:
        url = require_allowed(url, scope)
    return url


def database_url(template: Template, scope: Scope) -> str:
    """libpq reads hosts from the query too, and files of this machine, so its own parser decides."""
    marked, is_chosen = marked_url(template, scope)
    url = marked.replace(GIVEN, "")
    if is_chosen:
        given = parse_url(url)
        if odd := given.keys() - {"host", "port", "user", "password", "dbname", "sslmode"}:
            raise Hold(f"The connection's database URL may not have {min(odd)}. Remove it.")
        port = given.get("port", "5432")
        _require_host(given.get("host", ""), int(port) if port.isdecimal() else 0, scope)
    return url


def require_allowed(url: str, scope: Scope) -> str:
    """Returns the URL as it was parsed, so that no other parser can read another host in it."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        raise Hold("The connection does not give a valid URL. Mend the tenant's row.") from None
    host = parsed.raw_host.decode(errors="replace")
    _require_host(
        f"[{host}]" if ":" in host else host, parsed.port or _PORTS.get(parsed.scheme), scope
    )
    return str(parsed)


def _require_host(host: str, port: int | None, scope: Scope) -> None:
    host, allowed = host.lower(), scope.values.get("hosts", ())
    for pattern in allowed if _HOST.fullmatch(host) else ():
        for place in (host, f"{host}:{port}"):
            if place == pattern or (pattern[0] == "*" and place.endswith(pattern[1:])):
                return
    # A malformed URL may have put a part of its password here.
    named = f"the host {host[:100]}" if _HOST.fullmatch(host) else "a host"
    raise Hold(
        f"The connection chooses {named}, which is not among its `hosts`. "
        "Mend the tenant's row, or add the host."
    )
