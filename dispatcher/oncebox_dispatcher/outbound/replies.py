"""Make whatever a provider said safe to store, so that saving it cannot fail."""

import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from oncebox._jsontext import encode
from oncebox._limits import MAX_DEPTH, fits_a_double, storable

MAX_STORED_BYTES = 64 * 1024
MAX_REASON_CHARACTERS = 1000
_ROOM = MAX_STORED_BYTES - 128  # This leaves space for the status beside the body.
_parse = json.JSONDecoder(parse_float=Decimal, parse_constant=str).decode


def read_body(text: str) -> Any:
    """JSON where it is JSON, else the text. None if it is empty."""
    try:
        return plain(_parse(text), storable)
    except (ValueError, ArithmeticError, RecursionError):
        return storable(text) or None


def plain(value: Any, clean: Callable[[str], str], parents: tuple[int, ...] = ()) -> Any:
    """The value in JSON's types, within the limits of a payload."""
    if isinstance(value, str):
        return clean(str.__str__(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float | Decimal):
        if not fits_a_double(value):
            return "(a number out of range)"
        number = value if isinstance(value, Decimal) else value + 0  # Adding 0 drops a subclass.
        text = str(number)
        return number if (cleaned := clean(text)) == text else cleaned
    if len(parents) >= MAX_DEPTH or id(value) in parents:
        return "(nested too deeply)"
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {clean(str(name)): plain(item, clean, parents) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, clean, parents) for item in value]
    return clean(str(value))


def without_client_secrets(value: Any) -> Any:
    """Stripe puts one in many an object. With it, whoever reads the reply could complete the payment."""
    if isinstance(value, dict):
        return {
            n: without_client_secrets(v)
            for n, v in value.items()
            if n not in ("client_secret", "clientSecret")
        }
    return list(map(without_client_secrets, value)) if isinstance(value, list) else value


def cut(value: Any) -> tuple[Any, bool]:
    """A plain value, or the start of its text if it is too long; and whether it was cut."""
    encoded = encode(value)
    if len(encoded) <= _ROOM:
        return value, False
    text = value if isinstance(value, str) else encoded.decode()
    while (size := len(encode(text))) > _ROOM:
        text = text[: len(text) * _ROOM // size - 1]
    return text, True


def stored_reply(reply: dict[str, Any], scrub: Callable[[str], str]) -> dict[str, Any]:
    """Headers are left out: they carry cookies and tokens."""
    body, was_cut = cut(without_client_secrets(plain(reply.get("body"), scrub)))
    stored = {"status": reply["status"], "body": body} if "status" in reply else {"body": body}
    return stored | {"truncated": True} if was_cut or reply.get("truncated") else stored
