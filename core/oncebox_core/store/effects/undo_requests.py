"""Requests to undo an event. Each stays until the event's reversals are recorded."""

from dataclasses import dataclass
from datetime import datetime

from oncebox._jsontext import dumps
from oncebox._postgres.reading import of_event
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects.events import OF_THE_EVENT, Event

_EFFECTS = (
    f"SELECT e.* FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id WHERE {OF_THE_EVENT}"
)
_REQUEST = "FROM oncebox.undo_request WHERE event_key = :key AND tenant = :tenant"


@dataclass(frozen=True, slots=True)
class UndoRequest:
    actor: str
    reason: str | None


@dataclass(frozen=True, slots=True)
class Member:
    id: int
    state: str
    state_since: datetime


def add(tx: Transaction, event: Event, actor: str, reason: str | None) -> None:
    """An earlier request for the event stands, and is locked."""
    table, identity = (
        ("undo_request", "event_key, tenant") if event.tenant else ("undo", "event_key")
    )
    tx.values(
        f"""INSERT INTO oncebox.{table} VALUES (:key, :actor, :reason, :tenant)
            ON CONFLICT ({identity}) DO UPDATE SET event_key = excluded.event_key""",
        **event.params,
        actor=actor,
        reason=reason,
    )


def unblocked(tx: Transaction, after: Event, limit: int) -> tuple[list[Event], Event | None]:
    """Of the next requests, those that wait for nothing. Also returns where to go on, if anywhere."""
    events = tx.objects(
        Event,
        """SELECT event_key AS key, tenant FROM oncebox.undo_request
           WHERE (event_key, tenant) > (:key, :tenant) ORDER BY 1, 2 LIMIT :limit""",
        **after.params,
        limit=limit,
    )
    free = events and tx.objects(
        Event,
        f"""SELECT * FROM jsonb_to_recordset(CAST(:events AS jsonb)) AS asked (key text, tenant text)
            WHERE NOT EXISTS (
                SELECT FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
                WHERE {of_event("asked.key", "asked.tenant")}
                  AND e.state IN ('running', 'accepted', 'in_doubt') OFFSET 0)""",
        events=dumps(events),
    )
    return free, events[-1] if len(events) == limit else None


def lock(tx: Transaction, event: Event) -> UndoRequest | None:
    return tx.object(UndoRequest, f"SELECT * {_REQUEST} FOR UPDATE", **event.params)


def kinds_of(tx: Transaction, event: Event) -> set[str]:
    return set(tx.values(f"SELECT DISTINCT kind FROM ({_EFFECTS}) e", **event.params))


def remove(tx: Transaction, event: Event) -> None:
    tx.values(f"DELETE {_REQUEST}", **event.params)


def lock_event(tx: Transaction, event: Event) -> list[Member]:
    sql = f"SELECT id, state, state_since FROM ({_EFFECTS} ORDER BY e.id FOR NO KEY UPDATE OF e) e"
    return tx.objects(Member, sql, **event.params)


def lock_failed_followers(tx: Transaction, event: Event, recorded_by: str) -> list[Member]:
    """The failed effects that `recorded_by` recorded in answer to this event's."""
    # A follow-up's key starts with the same stem as the event's, so one range holds them all.
    return tx.objects(
        Member,
        f"""SELECT e.id, e.state, e.state_since FROM oncebox.intent own JOIN oncebox.effect e USING (id)
            WHERE own.idempotency_key >= :stem AND own.idempotency_key < :stem || chr(1114111)
              AND own.tenant = :tenant AND own.recorded_by = :recorded_by AND (e.state = 'failed') IS TRUE
              AND e.follows_key IN (SELECT idempotency_key FROM oncebox.intent i WHERE {OF_THE_EVENT})
            ORDER BY e.id FOR NO KEY UPDATE OF e""",
        **event.params,
        recorded_by=recorded_by,
    )


def forbid_corrections(tx: Transaction, event: Event) -> None:
    """A corrected payload would bring an effect of the undone event back to life.

    A failed row is written too, so that a caller with an older snapshot gets 40001.
    """
    tx.values(
        f"""UPDATE oncebox.effect SET correctable = false
            WHERE (correctable OR state = 'failed') AND id IN (SELECT id FROM ({_EFFECTS}) of_event)""",
        **event.params,
    )
