"""The index by which effects are found by a bound or subject value, or by the provider's reference."""

from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import dumps
from oncebox._limits import MAX_ID
from oncebox._postgres.transactions import Transaction
from oncebox_core.store import guards

BATCH = 5000
_FROZEN_SECONDS = 10
_PAYLOAD = "coalesce(e.correction, i.payload)"
# The index gives candidates, and so does whatever is newer than it. Each is then checked.
IS_ABOUT = f"""e.id = ANY (ARRAY(
        SELECT effect_id FROM oncebox.term WHERE hash = ANY (ARRAY(
            SELECT oncebox.term_of(each) FROM jsonb_array_elements(CAST(:about AS jsonb)) each))
        UNION SELECT effect_id FROM oncebox.history WHERE id > :indexed AND payload_digest IS NOT NULL))
    AND (e.reference = CAST(:about AS jsonb) ->> 0 OR (
        SELECT bool_or({_PAYLOAD} -> field IN (SELECT jsonb_array_elements(CAST(:about AS jsonb))))
        FROM jsonb_array_elements_text(CAST(:searched AS jsonb) -> e.kind) field))"""


@dataclass(frozen=True, slots=True)
class _Cursor:
    fields: dict[str, list[str]]
    upto: int


def parameters(tx: Transaction, values: list[Any]) -> dict[str, Any]:
    """Those of `IS_ABOUT`."""
    (cursor,) = tx.objects(_Cursor, "SELECT * FROM oncebox.term_cursor")
    return {
        "about": dumps(values),
        "searched": dumps(cursor.fields),
        "indexed": cursor.upto if cursor.fields else MAX_ID,
    }


def choose_fields(tx: Transaction) -> None:
    tx.values("SELECT oncebox.choose_searched_fields()::text")


def index_batch(tx: Transaction, upto: int) -> bool:
    """Go on towards a horizon that has passed. Returns False if there is nothing more to do now."""
    guards.guard_transaction(tx, _FROZEN_SECONDS)
    cursor = tx.object(
        _Cursor,
        "SELECT * FROM oncebox.term_cursor WHERE upto < :upto FOR UPDATE SKIP LOCKED",
        upto=upto,
    )
    if cursor is None:
        return False
    end = min(upto, cursor.upto + BATCH) if cursor.fields else upto
    if cursor.fields:
        tx.values(
            f"""INSERT INTO oncebox.term SELECT hash, id FROM (
                    SELECT e.id, oncebox.term_of({_PAYLOAD} -> field) AS hash
                    FROM oncebox.history h JOIN oncebox.effect e ON e.id = h.effect_id
                    JOIN oncebox.intent i ON i.id = e.id,
                         jsonb_array_elements_text(CAST(:fields AS jsonb) -> e.kind) field
                    WHERE h.id > :above AND h.id <= :end AND h.payload_digest IS NOT NULL) found
                WHERE hash IS NOT NULL ON CONFLICT DO NOTHING""",
            fields=dumps(cursor.fields),
            above=cursor.upto,
            end=end,
        )
    tx.values("UPDATE oncebox.term_cursor SET upto = :end", end=end)
    return end < upto


def hold_off_indexing(tx: Transaction) -> None:
    """An erasure must find every term of its effects, so none may be added until it has committed."""
    tx.values("SELECT upto FROM oncebox.term_cursor FOR SHARE")
