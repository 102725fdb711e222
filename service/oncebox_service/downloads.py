"""A search as CSV, read a part at a time, for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from typing import Any

from msgspec import Struct

from oncebox.shared.jsontext import dumps
from oncebox.shared.models import Effect
from oncebox.shared.transactions import Transaction
from oncebox_core.effects import search
from oncebox_core.effects.search import Filter

_COLUMNS = """id kind tenant idempotency_key state reason reference provider_key attempt created_at
    finished_at payload result""".split()  # noqa: SIM905
_MOST_FIELDS, _MOST_DIGITS = 200, 15
# A spreadsheet would run these as formulas, or read them as numbers or dates and so change them.
_NOT_TAKEN_AS_TEXT = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n']|(?!(0|[1-9][0-9]{0,14})\Z)[0-9.][0-9.,:/eE+% -]*\Z"
)


class Part(Struct, frozen=True):
    """`last_id` is where the next one starts, and is None at the end."""

    text: str
    last_id: int | None


class Download(Struct, frozen=True):
    """`fields` are paths into the payload or the result, and each has a column."""

    wanted: Filter
    zone: tzinfo | None
    fields: list[list[str]]

    @property
    def heading(self) -> Part:
        names = [*_COLUMNS, "time_zone", *(".".join(path) for path in self.fields), "left_out"]
        # The byte order mark tells Excel that this is UTF-8.
        return Part("\ufeff" + _written([names], csv.QUOTE_MINIMAL), 0)

    def part_after(self, tx: Transaction, last_id: int) -> Part:
        effects = search.oldest_above(tx, self.wanted, last_id)
        text = _written(map(self._row, effects), csv.QUOTE_NONNUMERIC)
        return Part(text, effects[-1].id if effects else None)

    def _row(self, effect: Effect) -> list[Any]:
        values = {**_members("payload", effect.payload), **_members("result", effect.result)}
        whole = {"payload": effect.payload, "result": effect.result}
        own = [
            (None if whole[name] is None else dumps(whole[name]))
            if name in whole
            else getattr(effect, name)
            for name in _COLUMNS
        ]
        row = [
            *own,
            str(self.zone or "UTC"),
            *(values.pop(tuple(path), None) for path in self.fields),
        ]
        if effect.erased:
            return [*map(self._cell, row), "Its fields were erased."]
        return [*map(self._cell, row), "Some of its fields have no column." if values else ""]

    def _cell(self, value: Any) -> Any:
        if isinstance(value, datetime):
            if self.zone:  # A spreadsheet reads this form as a time.
                return f"{value.astimezone(self.zone):%Y-%m-%d %H:%M:%S}"
            return f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
        # A spreadsheet would round a longer whole number, which is an id and no amount.
        if is_number and abs(value) < 10**_MOST_DIGITS:
            return value
        text = "" if value is None else value if isinstance(value, str) else dumps(value)
        return f"'{text}" if _NOT_TAKEN_AS_TEXT.match(text) else text


def begin(tx: Transaction, wanted: Filter, zone: tzinfo | None) -> Download:
    return Download(wanted, zone, search.field_paths(tx, wanted, _MOST_FIELDS))


def _members(part: str, value: Any) -> dict[tuple[str, ...], Any]:
    found: dict[tuple[str, ...], Any] = {}
    for name, own in value.items() if isinstance(value, dict) else ():
        if isinstance(own, dict) and own:
            found |= {(part, name, inner): each for inner, each in own.items()}
        else:
            found[part, name] = own
    return found


def _written(rows: Iterable[list[Any]], quoting: Any) -> str:
    csv.writer(text := io.StringIO(), quoting=quoting).writerows(rows)
    return text.getvalue()
