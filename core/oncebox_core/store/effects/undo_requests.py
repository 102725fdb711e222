"""Requests to undo an event. Each stays until the event's reversals are recorded."""

from dataclasses import dataclass

from oncebox._postgres.reading import OF_EVENT
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects.jobs import Job, read_jobs

_EFFECTS = f"""SELECT e.* FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
    WHERE {OF_EVENT.format("CAST(:key AS text)")}"""


@dataclass(frozen=True, slots=True)
class UndoRequest:
    event_key: str
    actor: str
    reason: str | None


def add(tx: Transaction, event_key: str, actor: str, reason: str | None) -> None:
    """An earlier request for the event stands, and is locked."""
    tx.values(
        """INSERT INTO oncebox.undo VALUES (:key, :actor, :reason)
           ON CONFLICT (event_key) DO UPDATE SET event_key = excluded.event_key""",
        key=event_key,
        actor=actor,
        reason=reason,
    )


def pending(tx: Transaction) -> list[str]:
    return tx.values("SELECT event_key FROM oncebox.undo")


def try_lock(tx: Transaction, event_key: str) -> UndoRequest | None:
    sql = "SELECT * FROM oncebox.undo WHERE event_key = :key FOR UPDATE SKIP LOCKED"
    return tx.object(UndoRequest, sql, key=event_key)


def remove(tx: Transaction, event_key: str) -> None:
    tx.values("DELETE FROM oncebox.undo WHERE event_key = :key", key=event_key)


def lock_event(tx: Transaction, event_key: str) -> None:
    sql = f"SELECT id FROM ({_EFFECTS} ORDER BY e.id FOR NO KEY UPDATE OF e) locked"
    tx.values(sql, key=event_key)


def read_event(tx: Transaction, event_key: str) -> list[Job]:
    return read_jobs(tx, _EFFECTS, key=event_key)


def forbid_corrections(tx: Transaction, event_key: str) -> None:
    """A corrected payload would bring a rejected effect of the undone event back to life."""
    tx.values(
        f"""UPDATE oncebox.effect SET correctable = false
            WHERE correctable AND id IN (SELECT id FROM ({_EFFECTS}) of_event)""",
        key=event_key,
    )
