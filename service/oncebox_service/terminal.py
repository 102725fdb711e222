"""Print for people or for programs. Whatever users wrote stays text."""

import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from psycopg.errors import InsufficientPrivilege, LockNotAvailable
from rich.console import Console
from rich.table import Table
from rich.text import Text

from oncebox.errors import OnceboxError
from oncebox.shared.database import describe, sqlstate
from oncebox.shared.jsontext import encode

_COLOURS = {
    "ok": "green",
    "warning": "yellow",
    "problem": "bold red",
    "done": "green",
    "failed": "red",
    "rejected": "red",
    "in_doubt": "bold magenta",
    "awaiting_approval": "bold yellow",
    "waiting": "yellow",
    "accepted": "cyan",
    "cancelled": "dim",
    "errored": "dim",
}


def say(text: str) -> None:
    print(printable(text), flush=True)


def complain(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def complain_of(error: Exception) -> None:
    """Print an error of Oncebox's own, or one of the database's."""
    if isinstance(error, OnceboxError):
        complain(str(error))
    elif sqlstate(error) == LockNotAvailable.sqlstate:
        complain("Another transaction holds a lock that this needs. Run the command again.")
    elif sqlstate(error) == InsufficientPrivilege.sqlstate:
        complain(f"The database refused: {describe(error)}\nConnect as the outbox's owner.")
    else:
        complain(
            f"The database failed: {describe(error)}\n"
            "Check that it is running (`oncebox up` runs the private one), and that its URL is right."
        )


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(msgspec.json.format(encode(value), indent=2) + b"\n")
    sys.stdout.buffer.flush()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The last column takes what width is left. With no headings, it is a list of labels."""
    listed = [[_cell(value) for value in row] for row in rows]
    table = Table(box=None, show_header=bool(headings), pad_edge=False, header_style="bold")
    count = len(headings) or len(listed[0])
    for place in range(count):
        table.add_column(headings[place] if headings else "", overflow="fold")
    for row in listed:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else 1_000_000)
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n", flush=True)


def _cell(value: object) -> Text:
    if isinstance(value, datetime):
        value = f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
    text = "" if value is None else printable(value)
    return Text(text, style=_COLOURS.get(text, ""))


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
