"""Requests to undo an event. Each stays for ever, and is open until the event's reversals are recorded."""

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
    tx.values(
        """INSERT INTO oncebox.undo_request VALUES (:key, :actor, :reason, :tenant)
           ON CONFLICT (event_key, tenant) DO UPDATE SET is_open = true""",
        **event.params,
        actor=actor,
        reason=reason,
    )


def unblocked(tx: Transaction, after: Event, limit: int) -> tuple[list[Event], Event | None]:
    """Of the next requests, those that wait for nothing. Also returns where to go on, if anywhere."""
    events = tx.objects(
        Event,
        """SELECT event_key AS key, tenant FROM oncebox.undo_request
           WHERE is_open AND (event_key, tenant) > (:key, :tenant) ORDER BY 1, 2 LIMIT :limit""",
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


def set_open(tx: Transaction, event: Event, *, is_open: bool) -> None:
    sql = "UPDATE oncebox.undo_request SET is_open = :is_open WHERE event_key = :key AND tenant = :tenant"
    tx.values(sql, **event.params, is_open=is_open)


def lock_event(tx: Transaction, event: Event) -> list[Member]:
    sql = f"SELECT id, state, state_since FROM ({_EFFECTS} ORDER BY e.id FOR NO KEY UPDATE OF e) e"
    return tx.objects(Member, sql, **event.params)


def pending_notifications(tx: Transaction, event: Event, recorded_by: str) -> list[Event]:
    """Those that `recorded_by` recorded for this event's effects, and that could still be sent."""
    # A follow-up's key starts with the same stem as the event's, so one range holds them all.
    return tx.objects(
        Event,
        f"""SELECT own.event_key AS key, own.tenant FROM oncebox.intent own JOIN oncebox.effect e USING (id)
            WHERE own.idempotency_key >= :stem AND own.idempotency_key < :stem || chr(1114111)
              AND own.tenant = :tenant AND own.recorded_by = :recorded_by
              AND (e.state NOT IN ('done', 'rejected', 'cancelled')) IS TRUE
              AND e.follows_key IN (SELECT idempotency_key FROM oncebox.intent i WHERE {OF_THE_EVENT})
            ORDER BY e.id""",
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
