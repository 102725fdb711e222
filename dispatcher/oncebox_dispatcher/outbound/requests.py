"""Render an HTTP request. Payload text stays text, wherever the catalog puts it."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from oncebox.shared.database import parse_url
from oncebox.shared.jsontext import as_text, encode
from oncebox.shared.outcomes import Hold
from oncebox_core import catalog
from oncebox_core.catalog import Endpoint, ExpressionError, Http, Scope, Template, UnfitValue
from oncebox_dispatcher.secrets import Secrets

MAX_URL_CHARACTERS = 16_384


@dataclass(slots=True)
class Request:
    method: str
    url: str
    headers: dict[str, str]
    body: bytes | None


def build_request(
    http: Endpoint,
    scope: Scope,
    secrets: Secrets,
    payload: bytes | None = None,
    extra_fields: dict[str, str] | None = None,
) -> Request:
    """`payload` is the body unless the catalog gives one. `extra_fields` join the body."""
    url, credentials = _parse(_url(http.url, scope), http.url.source)
    if http.query is not None and (query := _encoded(http.query, scope, {}, repeat_lists=True)):
        url += ("&" if "?" in url else "?") + query
    if len(url) > MAX_URL_CHARACTERS:
        raise UnfitValue(f"The URL is longer than {MAX_URL_CHARACTERS} characters.")
    method, body, content_type = "GET", None, ""
    if isinstance(http, Http):
        method, (body, content_type) = http.method, _body(http, scope, payload, extra_fields or {})
    headers = {"User-Agent": "oncebox", "Accept": "*/*", "Accept-Encoding": "identity"}
    if body is not None:
        headers["Content-Type"] = content_type
    if credentials:
        secrets.hide(credentials)
        headers["Authorization"] = f"Basic {credentials}"
    for name, template in http.headers.items():
        if template.is_left_out(scope):
            continue
        headers.pop(name.title(), None)
        headers[name] = header_value(name, template, scope)
    return Request(method, url, headers, body)


def _url(template: Template, scope: Scope) -> str:
    marked, is_chosen = marked_url(template, scope)
    if GIVEN in marked:
        _require_values_in_place(marked, template)
    url = marked.replace(GIVEN, "")
    return require_allowed(url, scope) if is_chosen else url


def _require_values_in_place(marked: str, template: Template) -> None:
    if not re.match(r"\w+://[^/?#\0]+[/?]", marked):
        raise Hold(f"In {template.source}, the payload could choose the host. Add a / after it.")
    for segment in marked.partition("?")[0].split("/"):
        if GIVEN in segment and segment.replace(GIVEN, "") in ("", ".", ".."):
            raise UnfitValue(f"A value in the path of {template.source} is empty, '.' or '..'.")
    if len(marked) > MAX_URL_CHARACTERS:
        raise UnfitValue(f"The URL is longer than {MAX_URL_CHARACTERS} characters.")


@lru_cache(maxsize=64)
def _parse(text: str, source: str) -> tuple[str, str | None]:
    """The URL without its user and password, and those as Basic credentials."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise Hold(f"{source} does not give a URL like https://host/path. Check its variables.")
    login = f"{url.username}:{url.password}".encode()
    credentials = base64.b64encode(login).decode() if url.userinfo else None
    return str(url.copy_with(userinfo=b"", fragment=None)), credentials


def _body(
    http: Http, scope: Scope, payload: bytes | None, extra: dict[str, str]
) -> tuple[bytes | None, str]:
    if http.form is not None:
        form = _encoded(http.form, scope, extra, repeat_lists=http.lists == "repeated")
        return form.encode(), "application/x-www-form-urlencoded"
    if http.json_body is not None:
        body = catalog.render(http.json_body, scope)
    elif extra:
        body = scope.values["payload"]
    else:
        return None if http.method in ("GET", "DELETE") else payload, "application/json"
    return encode(_mapping(body) | extra if extra else body), "application/json"


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ExpressionError("The request's fields must be a mapping.")
    return value


def _encoded(tree: Any, scope: Scope, extra: dict[str, str], *, repeat_lists: bool = False) -> str:
    """Nested fields in Stripe's style: metadata[k]=v and items[0][price]=p. Nulls are left out."""

    def pairs(name: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict):
            for field, item in value.items():
                yield from pairs(f"{name}[{_field_name(field)}]", item)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from pairs(name if repeat_lists else f"{name}[{index}]", item)
        elif value is not None:
            yield name, as_text(value)

    fields = _mapping(catalog.render(tree, scope)) | extra
    if isinstance(tree, Template):  # Then the payload chose the names, not the catalog.
        fields = {_field_name(name): value for name, value in fields.items()}
    return urlencode([pair for name, value in fields.items() for pair in pairs(name, value)])


def _field_name(name: str) -> str:
    if "[" in name or "]" in name:
        raise UnfitValue(f"The field name {name[:80]!r} has a bracket, which a form cannot carry.")
    return name


_BREAKS_A_HEADER = re.compile("[\0-\x08\n-\x1f\x7f\x85\u2028\u2029]")


def header_value(name: str, template: Template, scope: Scope) -> str:
    value = template.text(scope, lambda given: one_line(name, given)).strip()
    if _BREAKS_A_HEADER.search(value):
        raise Hold(f"The catalog or a variable puts a line break in the {name} header. Remove it.")
    return value


def one_line(name: str, given: str) -> str:
    if _BREAKS_A_HEADER.search(given):
        raise UnfitValue(
            f"The value for the {name} header has a line break or control character. Remove it."
        )
    return given


def key_header_value(name: str, provider_key: str) -> str:
    if provider_key != provider_key.strip():  # Trimming would merge two effects' keys.
        raise UnfitValue(f"The key for the {name} header starts or ends with a space.")
    return one_line(name, provider_key)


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
    """The URL of a mail server or a token endpoint. No payload has a part in it."""
    marked, is_chosen = marked_url(template, scope)
    url = marked.replace(GIVEN, "")
    return require_allowed(url, scope) if is_chosen else url


def database_url(template: Template, scope: Scope) -> str:
    """A source's database URL. libpq's own parser checks it, since its query can name hosts and files."""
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
