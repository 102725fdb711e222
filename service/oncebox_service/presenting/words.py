"""Text and numbers for people, on the command line and in the console."""

import re

# Controls that a terminal would obey, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
NOTHING = "–"  # noqa: RUF001


def printable(text: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], str(text))


def amount(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:.3g}" if abs(value) < 1 else f"{value:,.2f}".removesuffix(".00")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
