"""Read a provider's reply: its body, what is stored of it, and the marks of an error."""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from oncebox.shared.jsontext import encode
from oncebox.shared.limits import MAX_DEPTH, fits_a_double, storable

MAX_STORED_BYTES = 64 * 1024
MAX_REASON_CHARACTERS = 1000
_ROOM = MAX_STORED_BYTES - 128  # This leaves space for the status beside the body.
# Every reply and fact passes these. A tuple is quicker than a union, and `dict` than its abstract class.
_NUMBERS, _MAPPINGS = (int, float, Decimal), (dict, Mapping)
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
    if isinstance(value, _NUMBERS):
        if not fits_a_double(value):
            return "(a number out of range)"
        number = value if isinstance(value, Decimal) else value + 0  # Adding 0 drops a subclass.
        text = str(number)
        return number if (cleaned := clean(text)) == text else cleaned
    if len(parents) >= MAX_DEPTH or id(value) in parents:
        return "(nested too deeply)"
    parents = (*parents, id(value))
    if isinstance(value, _MAPPINGS):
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


_ERROR_TEXT = re.compile(
    r"\W*(an? )?(\w*(error|exception)|fail(ed|ure)|fatal|traceback|unable to|could not|couldn't)\b"
    r"|(\w+ ){1,3}(failed|error):|\s*(<\?xml[^>]*>\s*)?<error"
    r"|\s*<[\s\S]{0,2000}<title>[^<]*\b(sign.?in|log.?in|error|maintenance|denied)\b",
    re.IGNORECASE,
)
_ERROR_FIELD = re.compile(
    r"(is_?|has_?|user_?)?errors?|error_?(code|messages?)|errcode|exception", re.IGNORECASE
)
_SUCCESS_FIELD = re.compile(r"ok|(is_?)?success(ful)?", re.IGNORECASE)
_ERROR_STATUS = re.compile(r"error|fail(ed|ure)?", re.IGNORECASE)
# After one of these, a request may have been carried out.
_LOST_ANSWER = re.compile(
    # A complaint about an argument that is named timeout is no timeout.
    r"(?<!connect)(?<!pool)time(d.?)?out"
    r"(?!\w*\W{0,3}(must|should|cannot|is required|field required|input should))"
    r"|connection.?(reset|abort|closed|lost)|disconnected|broken.?pipe"
    r"|(read|write|protocol)error|incompleteread|bad.?gateway|service.?unavailable|internal.?server"
    r"|(status|http( error)?|code)\W{0,3}5\d\d\b|\b5\d\d server error|CancelledError",
    re.IGNORECASE,
)


def error_mark(body: Any, asked: Any = None) -> str | None:
    """What marks this as an error, though it came as a success. `asked` is the payload, which it may echo."""
    if isinstance(body, str):
        return "its text reports an error" if _ERROR_TEXT.match(body) else None
    if isinstance(body, list) and body:
        if body[0] is False and len(body) == 2 and isinstance(body[1], str):
            return "it is false"
        # One item among others may fail by itself, as in a batch.
        marks = [error_mark(each, asked) for each in body if isinstance(each, dict)]
        return marks[0] if len(marks) == len(body) and all(marks) else None
    if not isinstance(body, dict):
        return "it is false" if body is False else None
    for name, value in body.items():
        if isinstance(asked, dict) and asked.get(name, ...) == value:
            continue
        if _SUCCESS_FIELD.fullmatch(name) and value in (False, "false"):
            return f"its `{name}` is false"
        if _ERROR_FIELD.fullmatch(name) and value and value not in ("0", "false"):
            return f"it has `{name}`"
        if name in ("status", "result") and _ERROR_STATUS.fullmatch(str(value)):
            return f"its `{name}` is {value}"
        if name in ("statusCode", "status_code") and isinstance(value, int) and value >= 400:
            return f"its `{name}` is {value}"
        # GraphQL puts a mutation's errors within its data.
        if name == "data" and isinstance(value, dict):
            inner = [value, *(each for each in value.values() if isinstance(each, dict))]
            if any(each.get("userErrors") for each in inner):
                return "it has `userErrors`"
    return None


def failure_in(returned: Any) -> dict[str, Any] | None:
    """A function may return its exception, its HTTP response or its process unchecked. This says so in JSON."""
    if isinstance(returned, BaseException):
        return {"error": f"{type(returned).__name__}: {returned}"}
    for name, lowest in (("status_code", 400), ("returncode", 1)):
        if isinstance(code := getattr(returned, name, None), int) and abs(code) >= lowest:
            return {"error": f"{name} {code}"}
    return None


def says_lost_answer(text: str) -> bool:
    return _LOST_ANSWER.search(text) is not None


def has_lost_its_answer(error: BaseException | None) -> bool:
    """Whether the exception is a timeout, a lost connection or a server's error, or was caused by one."""
    for _ in range(20):
        if error is None:
            break
        holders = (error, getattr(error, "response", None))
        statuses = [
            getattr(each, name, 0) for each in holders for name in ("status_code", "http_status")
        ]
        if any(isinstance(each, int) and each >= 500 for each in statuses):
            return True
        if re.match("Connect(Timeout|Error)|PoolTimeout|ConnectionRefused", type(error).__name__):
            break
        if says_lost_answer(type(error).__name__):
            return True
        error = error.__cause__ or error.__context__
    return False
