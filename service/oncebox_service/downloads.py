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
from oncebox_core.effects import follow_ups, history, search
from oncebox_core.effects.search import Filter
from oncebox_core.reports import ever_flagged

_COLUMNS = """id kind tenant idempotency_key state reason reference provider_key attempt created_at
    finished_at payload result""".split()  # noqa: SIM905
_MOST_FIELDS, _MOST_DIGITS = 200, 15
# A spreadsheet would run these as formulas, or read them as numbers or dates and so change them.
_NOT_TAKEN_AS_TEXT = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n']|(?!(0|[1-9][0-9]{0,14})\Z)[0-9.][0-9.,:/eE+% -]*\Z"
    r"|[($€£] ?[0-9.]|(?i:true|false)\Z"
    r"|(?i:(?=.{0,12}[0-9])[0-9 ./-]*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[0-9 ,./-]*\Z)"
)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,15})?")
_MONEY = re.compile(
    r"(?i)(amount|total|price|fee|cost|cents|tax|balance|gross|refund|^net|^value)s?$"
    r"|^(amount|total|price|fee|cost)s?_(?!.*(id|code|number|type|currency|key|status)$)"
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
        names = (".".join(f"[{n}]" if "." in n else n for n in path) for path in self.fields)
        rest = _written([["time_zone", "warning", *names]])
        # The byte order mark tells Excel that this is UTF-8.
        return Part(f"\ufeff{','.join(_COLUMNS)},{rest}", 0)

    def part_after(self, tx: Transaction, last_id: int) -> Part:
        effects = search.oldest_above(tx, self.wanted, last_id)
        ids = [each.id for each in effects]
        marks = {
            "The provider's reports disagree, so it may have been returned.": ever_flagged(tx, ids),
            "An undo has recorded its reversal.": set(follow_ups.reversals(tx, ids)),
            "It was confirmed only after a doubt, so it happened before its finished_at.": (
                history.confirmed_late(tx, [each.id for each in effects if each.reason])
            ),
        }
        text = _written(self._row(each, marks) for each in effects)
        return Part(text, ids[-1] if ids else None)

    def _row(self, effect: Effect, marks: dict[str, set[int]]) -> list[Any]:
        values = {**_members("payload", effect.payload), **_members("result", effect.result)}
        fields = [_field(path[-1], values.pop(tuple(path), None)) for path in self.fields]
        warnings = {text: effect.id in ids for text, ids in marks.items()} | {
            "It may have happened twice.": effect.possible_duplicate,
            "An amount is no plain number, so a sum leaves it out.": any(
                isinstance(cell, str)
                and re.search("[0-9][.,][0-9]", cell)
                and _MONEY.search(path[-1])
                for path, cell in zip(self.fields, fields, strict=True)
            ),
            "Its fields were erased.": effect.erased,
            "Some of its fields have no column.": bool(values),
        }
        warning = " ".join(text for text, is_so in warnings.items() if is_so)
        own = (self._cell(name, getattr(effect, name)) for name in _COLUMNS)
        return [*own, str(self.zone or "UTC"), warning, *fields]

    def _cell(self, name: str, value: Any) -> str | int:
        if value is None or name in ("id", "attempt"):
            return "" if value is None else int(value)
        if isinstance(value, datetime) and self.zone:  # A spreadsheet reads this form as a time.
            return f"{value.astimezone(self.zone):%Y-%m-%d %H:%M:%S}"
        if isinstance(value, datetime):
            return f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        return _as_text(dumps(value) if name in ("payload", "result") else str(value))


def _field(name: str, value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return "" if value is None else dumps(value)
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        # Many providers take money as text. In any other column all such texts must stay text alike.
        return Decimal(value) if _MONEY.search(name) else f"'{value}"
    # A spreadsheet would round a longer number, which is an id and no amount.
    if isinstance(value, int | float | Decimal) and abs(value) < 10**_MOST_DIGITS:
        return value
    return _as_text(value if isinstance(value, str) else dumps(value))


def _as_text(text: str) -> str:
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


def _written(rows: Iterable[list[Any]]) -> str:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()
