"""Durations and moments, as people type them."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator

from oncebox.errors import InvalidInput

_UNITS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_PART = r"(\d+(?:\.\d+)?) *(ms|s|m|h|d) *"
_LONGEST_SECONDS = 3650 * 86400


def parse_duration(text: object) -> float:
    """Returns seconds. A bare number is refused, since 24 might mean hours."""
    if not isinstance(text, str) or not re.fullmatch(f"(?:{_PART})+", text.strip()):
        raise ValueError("Write a number with its unit, such as 500ms, 30s, 10m, 24h or 3d.")
    seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, text))
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise ValueError("A duration must be above zero and at most 3650d.")
    return seconds


def format_duration(seconds: float) -> str:
    for unit, length in _UNITS.items():
        if seconds >= length:
            return f"{round(seconds / length, 1):g}{unit}"
    return "0s"


Seconds = Annotated[float, BeforeValidator(parse_duration)]


def time_zone(name: str | None) -> ZoneInfo | None:
    if not name:
        return None
    with suppress(LookupError, ValueError, OSError):
        return ZoneInfo(name)
    raise InvalidInput(f"{name[:80]!a} is no time zone. Name one as in Europe/Berlin, or UTC.")


def moment(what: str, text: str, direction: int, zone: tzinfo | None = None) -> datetime:
    """A duration counts from now, back or forth by `direction`. `zone` is for a text that gives none."""
    with suppress(ValueError):
        return datetime.now(UTC) + timedelta(seconds=parse_duration(text)) * direction
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(text), time(), zone or UTC)
    with suppress(ValueError, OverflowError):
        if (parsed := datetime.fromisoformat(text)).tzinfo:
            return parsed.astimezone(UTC)
        if zone:
            return parsed.replace(tzinfo=zone)
    raise InvalidInput(
        f"{what} takes a duration (2h), a date (2026-03-01) or a moment with its time zone "
        f"(2026-03-01T09:30Z), not {text[:80]!a}."
    )
