"""The parts of an MCP call that need no SDK, which is optional: its address, arguments and result."""

import asyncio
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from importlib import import_module
from typing import Any

from oncebox.shared.jsontext import dumps, encode, loads
from oncebox.shared.limits import storable
from oncebox.shared.outcomes import Hold
from oncebox.shared.replies import MAX_STORED_BYTES, plain
from oncebox.shared.schemas import Shape
from oncebox_core import catalog
from oncebox_core.catalog import McpServer, Scope, Template, walk
from oncebox_dispatcher.outbound.http import Route, route_for
from oncebox_dispatcher.outbound.oauth import Grant
from oncebox_dispatcher.outbound.requests import build_request
from oncebox_dispatcher.secrets import Secrets

_Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Program:
    command: tuple[str, ...] = field(repr=False)
    env: _Pairs = field(repr=False)
    cwd: str | None

    def executable(self) -> str:
        """It is looked for on the PATH that the catalog gives, or else on this process's."""
        name = self.command[0]
        if "/" in name:
            return name
        if found := shutil.which(name, path=dict(self.env).get("PATH")):
            return found
        raise Hold(f"There is no program {name} on the PATH. Install it, or give its whole path.")


@dataclass(frozen=True, slots=True)
class Site:
    url: str = field(repr=False)
    headers: _Pairs = field(repr=False)
    route: Route = field(repr=False)
    grant: Grant | None


def address_of(server: McpServer, secrets: Secrets) -> Program | Site:
    """Calls share a session only if this is equal, so a rotated secret starts a new one."""
    scope = Scope(secrets.variables, Shape({}, []), secrets.reveal)
    templates = (
        found for at, found in walk(server) if isinstance(found, Template) and at[0] != "policy"
    )
    scope = secrets.connect(scope, (one for each in templates for one in each.expressions))
    if (endpoint := server.endpoint) is None:
        return Program(
            tuple(word.text(scope) for word in server.command or ()),
            tuple((name, value.text(scope)) for name, value in server.env.items()),
            server.cwd.text(scope) if server.cwd else None,
        )
    request = build_request(endpoint, scope, secrets)
    has_tls = request.url.startswith("https:") or endpoint.oauth2 is not None
    return Site(
        request.url,
        tuple(request.headers.items()),
        route_for(endpoint.tls, endpoint.proxy, scope, has_tls=has_tls),
        Grant.of(endpoint.oauth2, scope) if endpoint.oauth2 else None,
    )


@cache
def _load() -> None:
    with suppress(ModuleNotFoundError):  # Asking for a server then says what to install.
        import_module("oncebox_dispatcher.outbound.mcp_sessions")


async def load_sdk() -> None:
    if not _load.cache_info().currsize:
        await asyncio.to_thread(_load)


# This marks a result that stands in for one which was too large or malformed to read.
UNREAD = "oncebox/unread"
# These come before any tool is run. -32602 is missing, since checking a tool's output also gives it.
REFUSALS = (-32700, -32600, -32601)


def arguments_of(call: catalog.McpCall, scope: Scope, otherwise: Any) -> dict[str, Any]:
    given = otherwise if call.arguments is None else catalog.render(call.arguments, scope)
    if not isinstance(given, dict):
        raise catalog.ExpressionError("A tool's arguments must be a mapping.")
    arguments: dict[str, Any] = loads(dumps(given))
    if _has_long_fraction(arguments):
        raise catalog.UnfitValue(
            "A number has more digits than MCP carries. Round it, or send it as text."
        )
    return arguments


def _has_long_fraction(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_long_fraction, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Decimal)


def tool_reply(answer: Any) -> dict[str, Any]:
    """What expressions see as `reply`. Of an answer that was not read, `text` and `structured` are missing."""
    given = answer.model_dump(mode="json", by_alias=True, exclude_none=True)
    code = given.get("code")
    content = given["content"] if code is None else [_text_block(given["message"])]
    body = {"content": content, "isError": code is not None or given.get("isError", False)}
    body |= {key: given[key] for key in ("structuredContent", "code") if key in given}
    body = plain(body, storable)
    text = "\n".join(block["text"] for block in body["content"] if block["type"] == "text")
    reply = {"is_error": body["isError"], "code": code, "body": body}
    if UNREAD in given.get("_meta", {}):
        return reply | {"truncated": True}
    return reply | {"text": text, "structured": body.get("structuredContent")}


def within_bounds(reply: dict[str, Any], scrub: Callable[[str], str]) -> dict[str, Any]:
    """A long result keeps the start of its text, so that it is still a result that a gateway can give."""
    if len(encode(reply["body"])) < MAX_STORED_BYTES * 0.9:
        return reply
    text = scrub(reply["text"])
    while len(encode(text)) > MAX_STORED_BYTES * 0.8:
        text = text[: len(text) * 3 // 4]
    content = [_text_block(text), _text_block("The rest of this result was too large to keep.")]
    return reply | {"body": {"content": content, "isError": reply["is_error"]}, "truncated": True}


def _text_block(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
