"""Effects as CSV, a part at a time, for the person who reconciles them with a provider."""

import csv
import io
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects import search
from oncebox_core.store.effects.search import Filter

_COLUMNS = """id kind tenant idempotency_key state reason reference provider_key attempt created_at
    finished_at payload result""".split()  # noqa: SIM905
# The byte order mark tells Excel that this is UTF-8.
HEADING = "\ufeff" + ",".join(_COLUMNS) + "\r\n"
# A spreadsheet would run these as formulas, or read them as numbers or dates and so change them.
_NOT_TAKEN_AS_TEXT = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n']|(?!(0|[1-9][0-9]{0,14})\Z)[0-9.][0-9.,:/eE+% -]*\Z"
)


@dataclass(frozen=True, slots=True)
class Part:
    """`last_id` is where to go on from, and is None at the end."""

    text: str
    last_id: int | None


def next_part(tx: Transaction, wanted: Filter, above: int) -> Part:
    effects, text = search.oldest_above(tx, wanted, above), io.StringIO()
    rows = ([_cell(name, getattr(effect, name)) for name in _COLUMNS] for effect in effects)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return Part(text.getvalue(), effects[-1].id if effects else None)


def _cell(name: str, value: Any) -> str | int:
    if value is None or name in ("id", "attempt"):
        return "" if value is None else int(value)
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
    text = dumps(value) if name in ("payload", "result") else str(value)
    return f"'{text}" if _NOT_TAKEN_AS_TEXT.match(text) else text
