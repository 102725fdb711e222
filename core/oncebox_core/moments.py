"""Moments as people write them."""

from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from oncebox.errors import InvalidInput
from oncebox_core.durations import parse_duration


def moment(what: str, text: str, direction: int) -> datetime:
    """A duration counts from now, back or forth by `direction`."""
    with suppress(ValueError):
        return datetime.now(UTC) + timedelta(seconds=parse_duration(text)) * direction
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(text), time(), UTC)
    with suppress(ValueError, OverflowError):
        if (parsed := datetime.fromisoformat(text)).tzinfo:
            return parsed.astimezone(UTC)
    raise InvalidInput(
        f"{what} takes a duration (2h), a date (2026-03-01) or a moment with its time zone "
        f"(2026-03-01T09:30Z), not {text[:80]!a}."
    )
