"""Oncebox's errors as RFC 9457 problems, and back."""

from http import HTTPStatus
from typing import Any

import msgspec

from oncebox import errors
from oncebox.shared.limits import storable
from oncebox.shared.models import Receipt

MEDIA_TYPE = "application/problem+json"
_PREFIX = "urn:oncebox:problem:"
# Subclasses come before their bases.
_PROBLEMS: dict[str, tuple[type[errors.OnceboxError], int, str]] = {
    "conflict": (errors.Conflict, 422, "The key was recorded with another payload"),
    "invalid-payload": (errors.InvalidPayload, 422, "The payload does not fit the schema"),
    "unknown-kind": (errors.UnknownKind, 404, "There is no such kind"),
    "too-large": (errors.TooLarge, 413, "The request is too large"),
    "invalid-input": (errors.InvalidInput, 400, "The request is not valid"),
    "unauthenticated": (errors.Unauthenticated, 401, "A valid token is needed"),
    "forbidden": (errors.Forbidden, 403, "The token may not do this"),
    "not-found": (errors.NotFound, 404, "There is no such thing"),
    "wrong-state": (errors.WrongState, 409, "The effect's state does not allow this"),
    "schema-outdated": (errors.SchemaOutdated, 503, "The database needs a migration"),
    "unavailable": (errors.OnceboxError, 503, "Oncebox cannot answer now"),
}


def from_error(error: errors.OnceboxError) -> dict[str, Any]:
    name = next(name for name, (cls, *_) in _PROBLEMS.items() if isinstance(error, cls))
    _, status, title = _PROBLEMS[name]
    problem = {"type": _PREFIX + name, "title": title, "status": status}
    problem["detail"] = storable(str(error))
    if isinstance(error, errors.Conflict):
        faults = dict.fromkeys(error.fields, "differs from the first request, which stands")
        problem |= {"differs": error.fields, "receipt": error.receipt.as_json()}
    else:
        faults = getattr(error, "fields", {})
    if faults:
        problem["errors"] = [
            {"field": storable(f), "detail": storable(d)} for f, d in faults.items()
        ]
    return problem


def plain(status: int, detail: str) -> dict[str, Any]:
    """A problem with no type of its own, which its HTTP status describes."""
    title = HTTPStatus(status).phrase
    return {"type": "about:blank", "title": title, "status": status, "detail": detail}


def to_error(problem: dict[str, Any]) -> errors.OnceboxError:
    name = str(problem.get("type")).removeprefix(_PREFIX)
    detail = str(problem.get("detail"))
    if name == "conflict":
        return errors.Conflict(msgspec.convert(problem["receipt"], Receipt))
    cls = _PROBLEMS[name][0] if name in _PROBLEMS else errors.OnceboxError
    if issubclass(cls, errors.InvalidInput):
        return cls(detail, {each["field"]: each["detail"] for each in problem.get("errors", [])})
    return cls(detail)
