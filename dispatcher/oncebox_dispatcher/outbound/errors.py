"""The usual marks of an error, in an answer that came as a success and in an exception."""

import re
from typing import Any

_ERROR_TEXT = re.compile(
    r"\W*(an? )?(\w*(error|exception)|fail(ed|ure)|fatal|traceback|unable to|could not|couldn't)\b",
    re.IGNORECASE,
)
_ERROR_FIELD = re.compile(
    r"(is_?|has_?)?errors?|error_?(code|messages?)|errcode|exception", re.IGNORECASE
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
    if not isinstance(body, dict):
        return "it is false" if body is False else None
    for name, value in body.items():
        if isinstance(asked, dict) and asked.get(name, ...) == value:
            continue
        if _SUCCESS_FIELD.fullmatch(name) and (value is False or value == "false"):
            return f"its `{name}` is false"
        if _ERROR_FIELD.fullmatch(name) and value and value not in ("0", "false"):
            return f"it has `{name}`"
        if name in ("status", "result") and _ERROR_STATUS.fullmatch(str(value)):
            return f"its `{name}` is {value}"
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
