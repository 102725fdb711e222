"""Read the wait that a provider's reply asks for."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from email.utils import parsedate_to_datetime
from typing import Any

from oncebox_core.times import parse_duration

_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_IN_MILLISECONDS = ("retry-after-ms", "x-ms-retry-after-ms")
# Many providers send these with every reply, so they count only once the limit is reached.
_RESETS = ("x-ratelimit-reset-after", "ratelimit-reset", "x-ratelimit-reset", "x-rate-limit-reset")
_REMAINING = ("ratelimit-remaining", "x-ratelimit-remaining", "x-rate-limit-remaining")
_YEAR_2001 = 10**9  # A number of seconds above this is a moment, not a length of time.
_LARGEST = 1e13


def asked_wait(status: int, headers: dict[str, str], body: Any, now: datetime) -> float | None:
    """`now` is used only where the provider does not give its own clock in `Date`."""
    now = _moment(headers.get("date", "")) or now
    for name in _IN_MILLISECONDS:
        if (milliseconds := _number(headers.get(name, ""))) is not None:
            return milliseconds / 1000
    if (seconds := _seconds(headers.get("retry-after", ""), now)) is not None:
        return seconds
    is_exhausted = any(headers.get(name, "").strip() == "0" for name in _REMAINING)
    if not (status == 429 or (status == 403 and is_exhausted)):
        return None
    if (seconds := _in_body(body)) is not None:
        return seconds
    # OpenAI limits both of these, and the one that has run out comes first.
    meters = sorted(
        ("requests", "tokens"), key=lambda each: headers.get(f"x-ratelimit-remaining-{each}") != "0"
    )
    resets = [
        headers.get(name, "") for name in (*_RESETS, *(f"x-ratelimit-reset-{m}" for m in meters))
    ]
    resets += re.findall(r"\b(?:t|reset)=([0-9]+)", headers.get("ratelimit", ""))
    waits = (_seconds(text, now) for text in resets)
    return next((seconds for seconds in waits if seconds is not None), None)


def _in_body(body: Any) -> float | None:
    parts = [body, body.get("parameters"), body.get("error")] if isinstance(body, dict) else []
    for part in parts:
        given = part.get("retry_after", part.get("retryAfter")) if isinstance(part, dict) else None
        if isinstance(given, int | Decimal | str) and (seconds := _number(str(given))) is not None:
            return seconds
    return None


def _seconds(text: str, now: datetime) -> float | None:
    # A proxy may repeat the header, which then arrives as "5, 5".
    if (number := _number(text.partition(",")[0])) is not None:
        if not _YEAR_2001 < number < _LARGEST:
            return number
        return max(0, (number / 1000 if number > _YEAR_2001 * 999 else number) - now.timestamp())
    with suppress(ValueError):
        return parse_duration(text)
    moment = _moment(text)
    return max(0, (moment - now).total_seconds()) if moment else None


def _number(text: str) -> float | None:
    return min(float(text), _LARGEST) if _NUMBER.fullmatch(text.strip()) else None


def _moment(text: str) -> datetime | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            moment = parse(text.strip())
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None
