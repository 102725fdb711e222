"""The usual marks of an error, in an answer that came as a success and in an exception."""

import re
from typing import Any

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
    r"(?<!connect)(?<!pool)time(d.?)?out|connection.?(reset|abort|closed|lost)|disconnected|broken.?pipe"
    r"|(read|write|protocol)error|incompleteread|bad.?gateway|service.?unavailable|internal.?server"
    r"|(status|http|code)\W{0,3}5\d\d\b",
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
        if name == "data" and isinstance(
            value, dict
        ):  # GraphQL puts a mutation's errors within it.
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
