"""The keys that say how hard a provider may be called."""

import re
from typing import Annotated, Literal

from pydantic import Field, PlainValidator

from oncebox_core.catalog.model.sections import Section
from oncebox_core.durations import Seconds, parse_duration


def _rate(text: object) -> tuple[int, float]:
    """Returns the number of calls, and the seconds in which they may be made."""
    found = re.fullmatch(r"([1-9]\d{0,8}) */ *(\d*)(s|m|h|d)", str(text))
    if found is None:
        raise ValueError("Write calls per period, such as 100/s, 600/m or 50/10s.")
    return int(found[1]), parse_duration(f"{found[2] or 1}{found[3]}")


class Limit(Section):
    rate: Annotated[tuple[int, float], PlainValidator(_rate)] | None = None
    concurrency: int | None = Field(None, ge=1)
    per: Literal["tenant"] | None = None


class SharedLimit(Limit):
    """A limit as `apply` stores it with each kind that names it."""

    kinds: list[str]


class Breaker(Section):
    name: str | None = None
    after: int | None = Field(None, ge=1)
    pause: Seconds = 1.0
    max_pause: Seconds = 30.0
