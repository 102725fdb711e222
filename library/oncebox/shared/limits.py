"""Turn a caller's values into JSON that PostgreSQL can take.

The SQL function enforces the limits. What is refused here would not survive the trip there:
it would abort the caller's transaction, or take long to send.
"""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any, NoReturn
from uuid import UUID

from oncebox.errors import InvalidInput, TooLarge
from oncebox.shared.jsontext import encode
from oncebox.shared.models import Key

MAX_NAME_CHARACTERS = 255
MAX_PAYLOAD_KIB = 256
MAX_RUN_KIB = 64
MAX_DEPTH = 32
MAX_EFFECTS_PER_CALL = 1000
MAX_CALL_MIB = 32  # As jsonb it can be six times that, and jsonb ends at 256 MiB.
MAX_ID = 2**63 - 1
_MAX_DECIMAL_PLACES = 400  # PostgreSQL prints every one of them.
_LARGEST = Decimal(sys.float_info.max)
_CONTAINERS = (dict, list, tuple, Mapping)
_Path = tuple[str | int, ...]

UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def storable(text: str) -> str:
    """Mend text that must be stored whatever it holds."""
    return text if text.isascii() and "\0" not in text else UNSTORABLE.sub("\ufffd", text)


def checked_text(what: str, text: str, limit: int) -> str:
    if len(text) > limit:
        raise InvalidInput(
            f"The {what} has {len(text)} characters; the limit is {limit}. Use a shorter one."
        )
    if UNSTORABLE.search(text):
        raise InvalidInput(f"The {what} has a NUL or a lone surrogate. Remove that character.")
    return text


def checked_name(what: str, name: object) -> str:
    """A key, a kind or another short name. Ids often come as integers or UUIDs."""
    if type(name) is str:
        return checked_text(what, name, MAX_NAME_CHARACTERS)
    if isinstance(name, Enum):
        name = name.value
    if isinstance(name, bool) or not isinstance(name, str | int | UUID):
        raise InvalidInput(f"The {what} must be a string, not {type(name).__name__}.")
    return checked_text(what, str(name), MAX_NAME_CHARACTERS)


def fits_a_double(number: int | float | Decimal) -> bool:
    if isinstance(number, float):
        return math.isfinite(number)
    if isinstance(number, int):
        return abs(number) <= sys.float_info.max
    exponent = number.as_tuple().exponent
    return (
        isinstance(exponent, int)
        and -_MAX_DECIMAL_PLACES <= exponent <= sys.float_info.max_10_exp
        and number.copy_abs() <= _LARGEST
    )


def checked_json(what: str, value: object, limit_kib: int = MAX_PAYLOAD_KIB) -> dict[str, Any]:
    """A copy of `value` made of plain JSON types and Decimals."""
    if not isinstance(value, dict | Mapping):
        raise InvalidInput(f"The {what} must be a JSON object, not {type(value).__name__}.")
    copier = _Copier(what, limit_kib)
    checked: dict[str, Any] = copier.copy(value, ())
    if len(encode(checked)) > limit_kib * 1024:
        raise copier.too_large()
    return checked


class _Copier:
    """Copies a value as JSON, and stops as soon as it cannot fit, so that a huge value is refused quickly."""

    def __init__(self, what: str, limit_kib: int) -> None:
        self._what = what
        self._limit_kib = limit_kib
        self._room = limit_kib * 1024

    def too_large(self) -> TooLarge:
        return TooLarge(
            f"The {self._what} is larger than {self._limit_kib} KiB. "
            "Store the bulk elsewhere and send a reference."
        )

    def _refuse(self, path: _Path, fault: str) -> NoReturn:
        where = ascii(".".join(map(str, path))[:120]) if path else "its top level"
        raise InvalidInput(f"The {self._what}, at {where}, {fault}")

    def copy(self, item: object, path: _Path) -> Any:
        self._room -= len(item) + 2 if isinstance(item, str) else 1
        if self._room < 0:
            raise self.too_large()
        if type(item) is str:
            if UNSTORABLE.search(item):
                self._refuse(path, "has a NUL or a lone surrogate. Remove that character.")
            return item
        if type(item) is int or type(item) is float or isinstance(item, Decimal):
            if not fits_a_double(item):
                self._refuse(
                    path, "has NaN or a number beyond the range of a double. Use a string."
                )
            return item
        if item is None or isinstance(item, bool):
            return item
        if isinstance(item, _CONTAINERS):
            return self._copy_container(item, path)
        return self.copy(self._simplified(item, path), path)

    def _copy_container(self, item: Mapping[Any, Any] | Sequence[Any], path: _Path) -> Any:
        if len(path) >= MAX_DEPTH:
            raise InvalidInput(
                f"The {self._what} is nested more than {MAX_DEPTH} levels deep. Flatten it."
            )
        if not isinstance(item, dict | Mapping):
            return [self.copy(each, (*path, index)) for index, each in enumerate(item)]
        fields = {}
        for name, each in item.items():
            if not isinstance(name, str):
                self._refuse(path, "has a field name that is not a string. Convert it with str().")
            fields[self.copy(name, path)] = self.copy(each, (*path, name))
        return fields

    def _simplified(self, item: object, path: _Path) -> object:
        # Its simpler form is counted instead.
        self._room += len(item) + 2 if isinstance(item, str) else 1
        match item:
            case Enum():
                return item.value
            case str():
                return str.__str__(item)
            case int():
                return int(item)
            case float():
                return float(item)
            case date() | time():
                return item.isoformat()
            case UUID():
                return str(item)
        self._refuse(
            path, f"has a {type(item).__name__}, which JSON cannot hold. Convert it first."
        )


# The SQL function `key_problem` has the same pattern, for callers that have no library.
_NOTHING = re.compile(
    r"^\s*(nan|<?nil>?|\[undefined\]|[A-Za-z]+[-_:/])\s*$|(^|[-_:/ ])(null|NULL|NaN)\s*$"
    r"|(^|[-_:/ ])(None|undefined|\[object Object\]|<no value>|\{[a-z_.]+\})([-_:/ ]|$)"
    r"|\$\{|\{\{[^#]*$"
)


def found(what: str, text: str) -> str:
    """Refuse text such as "undefined", which a failed expression would give to every event alike."""
    if _NOTHING.search(text):
        raise InvalidInput(
            f"{what} is {text!r}, which looks like an expression that found nothing. "
            "Check that it reads the input event."
        )
    return text


def checked_event_key(key: Key) -> str:
    """The key is checked before the model runs, so that no model is ever told that it is at fault."""
    checked = checked_name("key", key)
    if not checked.strip():
        raise InvalidInput("The key is empty. Take it from the input event, such as its order id.")
    return found("The key", checked)
