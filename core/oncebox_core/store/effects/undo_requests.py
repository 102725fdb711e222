"""Requests to undo an event. Each stays until the event's reversals are recorded."""

from dataclasses import dataclass
from datetime import datetime

from oncebox._postgres.reading import OF_EVENT
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects.links import KEY_STEM_CHARACTERS

_EFFECTS = f"""SELECT e.* FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
    WHERE {OF_EVENT.format("CAST(:key AS text)")}"""


@dataclass(frozen=True, slots=True)
class UndoRequest:
    event_key: str
    actor: str
    reason: str | None


@dataclass(frozen=True, slots=True)
class Member:
    id: int
    state: str
    state_since: datetime


def add(tx: Transaction, event_key: str, actor: str, reason: str | None) -> None:
    """An earlier request for the event stands, and is locked."""
    tx.values(
        """INSERT INTO oncebox.undo VALUES (:key, :actor, :reason)
           ON CONFLICT (event_key) DO UPDATE SET event_key = excluded.event_key""",
        key=event_key,
        actor=actor,
        reason=reason,
    )


def unblocked(tx: Transaction, after: str, limit: int) -> tuple[list[str], str | None]:
    """Of the next requests, those that wait for nothing. Also returns where to go on, if anywhere."""
    keys = tx.values(
        "SELECT event_key FROM oncebox.undo WHERE event_key > :after ORDER BY 1 LIMIT :limit",
        after=after,
        limit=limit,
    )
    free = keys and tx.values(
        f"""SELECT key FROM unnest(CAST(:keys AS text[])) key WHERE NOT EXISTS (
                SELECT FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
                WHERE {OF_EVENT.format("key")} AND e.state IN ('running', 'in_doubt') OFFSET 0)""",
        keys=keys,
    )
    return free, keys[-1] if len(keys) == limit else None


def lock(tx: Transaction, event_key: str) -> UndoRequest | None:
    sql = "SELECT * FROM oncebox.undo WHERE event_key = :key FOR UPDATE"
    return tx.object(UndoRequest, sql, key=event_key)


def kinds_of(tx: Transaction, event_key: str) -> set[str]:
    return set(tx.values(f"SELECT DISTINCT kind FROM ({_EFFECTS}) e", key=event_key))


def remove(tx: Transaction, event_key: str) -> None:
    tx.values("DELETE FROM oncebox.undo WHERE event_key = :key", key=event_key)


def lock_event(tx: Transaction, event_key: str) -> list[Member]:
    sql = f"SELECT id, state, state_since FROM ({_EFFECTS} ORDER BY e.id FOR NO KEY UPDATE OF e) e"
    return tx.objects(Member, sql, key=event_key)


def lock_failed_followers(tx: Transaction, event_key: str, recorded_by: str) -> list[Member]:
    """The failed effects that `recorded_by` recorded in answer to this event's."""
    # A follow-up's key starts with the same stem as the event's, so one range holds them all.
    return tx.objects(
        Member,
        f"""SELECT e.id, e.state, e.state_since FROM oncebox.intent own JOIN oncebox.effect e USING (id)
            WHERE own.idempotency_key >= :stem AND own.idempotency_key < :stem || chr(1114111)
              AND own.recorded_by = :recorded_by AND (e.state = 'failed') IS TRUE AND e.follows_key IN (
                  SELECT idempotency_key FROM oncebox.intent i
                  WHERE {OF_EVENT.format("CAST(:key AS text)")})
            ORDER BY e.id FOR NO KEY UPDATE OF e""",
        key=event_key,
        stem=event_key[:KEY_STEM_CHARACTERS],
        recorded_by=recorded_by,
    )


def forbid_corrections(tx: Transaction, event_key: str) -> None:
    """A corrected payload would bring an effect of the undone event back to life.

    A failed row is written too, so that a caller with an older snapshot gets 40001.
    """
    tx.values(
        f"""UPDATE oncebox.effect SET correctable = false
            WHERE (correctable OR state = 'failed') AND id IN (SELECT id FROM ({_EFFECTS}) of_event)""",
        key=event_key,
    )
