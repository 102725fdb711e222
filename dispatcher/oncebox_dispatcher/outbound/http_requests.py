"""Render an HTTP request. Payload text stays text, wherever the catalog puts it."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import urlencode

import httpx

from oncebox._jsontext import as_text, encode
from oncebox_core.catalog.expressions.errors import ExpressionError, UnfitValue
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template, render
from oncebox_core.catalog.model.senders import Endpoint, Http
from oncebox_dispatcher.outbound.headers import header_value
from oncebox_dispatcher.outbound.hosts import GIVEN, marked_url, require_allowed
from oncebox_dispatcher.outcomes import Hold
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
        return _encoded(
            http.form, scope, extra, repeat_lists=http.lists == "repeated"
        ).encode(), "application/x-www-form-urlencoded"
    if http.json_body is not None:
        body = render(http.json_body, scope)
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

    fields = _mapping(render(tree, scope)) | extra
    if isinstance(tree, Template):  # Then the payload chose the names, not the catalog.
        fields = {_field_name(name): value for name, value in fields.items()}
    return urlencode([pair for name, value in fields.items() for pair in pairs(name, value)])


def _field_name(name: str) -> str:
    if "[" in name or "]" in name:
        raise UnfitValue(f"The field name {name[:80]!r} has a bracket, which a form cannot carry.")
    return name
