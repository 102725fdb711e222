"""A tool's answer, as rules see it and as it is stored. This module does not need the SDK."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from oncebox._jsontext import dumps, encode, loads
from oncebox._limits import storable
from oncebox_core.catalog.expressions.errors import ExpressionError, UnfitValue
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.mcp import McpCall
from oncebox_dispatcher.outbound.mcp.messages import UNREAD
from oncebox_dispatcher.outbound.replies import MAX_STORED_BYTES, plain

# These come before any tool is run. -32602 is missing, since checking a tool's output also gives it.
REFUSALS = (-32700, -32600, -32601)


def arguments_of(call: McpCall, scope: Scope, otherwise: Any) -> dict[str, Any]:
    given = otherwise if call.arguments is None else render(call.arguments, scope)
    if not isinstance(given, dict):
        raise ExpressionError("A tool's arguments must be a mapping.")
    arguments: dict[str, Any] = loads(dumps(given))
    if _has_long_fraction(arguments):
        raise UnfitValue("A number has more digits than MCP carries. Round it, or send it as text.")
    return arguments


def _has_long_fraction(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_long_fraction, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Decimal)


def reply_of(answer: Any) -> dict[str, Any]:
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
