"""What ties a notification or a reversal to the effect that it follows from."""

import hashlib
from collections.abc import Collection
from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, decode, id_array

# A follow-up's key starts with this much of its source's key, which leaves room for a suffix.
KEY_STEM_CHARACTERS = 120


def mark_following(tx: Transaction, effect_id: int, source_id: int, source_key: str) -> None:
    """A follow-up of a follow-up names the first effect of the chain, so that `erase` finds it."""
    tx.values(
        """UPDATE oncebox.effect SET follows_key = (
               SELECT coalesce(follows_key, :key) FROM oncebox.effect WHERE id = :source)
           WHERE id = :id""",
        id=effect_id,
        source=source_id,
        key=source_key,
    )


def lasting_name(kind: str, key: str) -> str:
    """Stands for an effect in its follow-ups' keys. Its id would change if a failover forgot it."""
    return hashlib.sha256(dumps([kind, key]).encode()).hexdigest()[:16]


def once_numbered(tx: Transaction, effect_id: int) -> list[tuple[int, str, str]]:
    """The id, kind and key of the effect with this id, and of those that a failover may have renumbered."""
    found = tx.value(
        """SELECT coalesce(json_agg(json_build_array(id, kind, idempotency_key)), '[]')::text
           FROM oncebox.intent WHERE id = :id OR id = ANY (ARRAY(
               SELECT id FROM oncebox.effect WHERE state IN ('awaiting_approval', 'in_doubt')
                 AND waiting_since > (SELECT min(since) FROM oncebox.rewind) ORDER BY id DESC LIMIT 1000))""",
        id=effect_id,
    )
    return decode(list[tuple[int, str, str]], found)


def reversal_suffix(kind: str, key: str) -> str:
    return f"undo-{lasting_name(kind, key)}"


def tie_to_account(tx: Transaction, effect_id: int, account: str) -> None:
    tx.values(
        "UPDATE oncebox.effect SET account = :account WHERE id = :id", id=effect_id, account=account
    )


def reversal_of(tx: Transaction, effect_id: int) -> int | None:
    sql = "SELECT reversed_by FROM oncebox.effect WHERE id = :id"
    reversal: int | None = tx.value(sql, id=effect_id)
    return reversal


def mark_reversed(tx: Transaction, effect_id: int, reversal: int, previous: int | None) -> None:
    """The reversal is sent once the `previous` one has ended."""
    sql = (
        "UPDATE oncebox.effect SET is_reversal = true, previous_reversal = :previous WHERE id = :id"
    )
    tx.values(sql, id=reversal, previous=previous)
    tx.values(
        "UPDATE oncebox.effect SET reversed_by = :by WHERE id = :id", id=effect_id, by=reversal
    )


def mark_masked(tx: Transaction, effect_id: int, masks: Collection[str]) -> None:
    sql = "UPDATE oncebox.effect SET masks = CAST(:masks AS text[]) WHERE id = :id"
    tx.values(sql, id=effect_id, masks=sorted(masks))


def mark_unmade(tx: Transaction, effect_id: int, origin: dict[str, Any]) -> None:
    sql = "UPDATE oncebox.effect SET unmade = CAST(:origin AS jsonb) WHERE id = :id"
    tx.values(sql, id=effect_id, origin=dumps(origin))


def mark_asking(tx: Transaction, effect_id: int, ask: dict[str, Any]) -> None:
    tx.values(
        "UPDATE oncebox.effect SET ask = CAST(:ask AS jsonb) WHERE id = :id",
        id=effect_id,
        ask=dumps(ask),
    )


def reversals(tx: Transaction, effect_ids: list[int]) -> dict[int, int]:
    """For each of these that was undone, its reversal."""
    found = tx.value(
        """SELECT coalesce(json_object_agg(id, reversed_by), '{}')::text FROM oncebox.effect
           WHERE id = ANY (CAST(:ids AS bigint[])) AND reversed_by IS NOT NULL""",
        ids=id_array(effect_ids),
    )
    return decode(dict[int, int], found)
