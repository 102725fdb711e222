"""Carry numbers into CEL and out again, though it has only doubles and 64-bit integers.

A number that a double would round is called long. It goes in as an integer where it is one, and
otherwise in a sealed wrapper, which an expression can pass on but not compute with.
"""

import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from oncebox._jsontext import fits_exactly, shortest
from oncebox._shapes import Shape

Long = int | Decimal
EXACT_UP_TO = 2**53
SEAL = "oncebox_long_number"
_INT64 = range(-(2**63), 2**63)


def for_cel(value: Any, shape: Shape | None, stand_in: Callable[[Long], Any]) -> Any:
    """With a shape, a number is an int only where that says integer. Without, where it is one."""
    if isinstance(value, dict):
        return {
            name: for_cel(item, shape and (shape.fields.get(name) or shape.other_fields), stand_in)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [for_cel(item, shape and shape.items, stand_in) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    is_whole = "integer" in shape.types if shape else isinstance(value, int)
    # Past 2**53 a double may print as the right number and yet hold another, which int() would show.
    if not fits_exactly(value) or EXACT_UP_TO < abs(int(value)) < _INT64.stop:
        return stand_in(shortest(value))
    return int(value) if is_whole and int(value) in _INT64 else float(value)


def sealed(number: Long) -> Any:
    return number if isinstance(number, int) and number in _INT64 else {SEAL: str(number).encode()}


def unsealed(value: dict[Any, Any]) -> Any:
    """Returns None for any other map. JSON has no bytes, so nothing can pass for a seal."""
    digits = value.get(SEAL)
    return shortest(Decimal(digits.decode())) if isinstance(digits, bytes | bytearray) else None


def just_below(number: Long) -> float:
    return math.nextafter(float(number), -math.inf)


def just_above(number: Long) -> float:
    return math.nextafter(float(number), math.inf)


def shortened_by_format(value: Any) -> Iterator[str]:
    """What `%s` prints for each number in here that needs more than the six digits which it keeps."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from shortened_by_format(item)
    elif isinstance(value, float) and float(f"{value:g}") != value:
        yield f"{value:g}"
