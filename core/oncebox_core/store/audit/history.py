"""An effect's history, which is only ever added to."""

from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox.models import HistoryEntry


def read(tx: Transaction, effect_id: int) -> list[HistoryEntry]:
    return tx.objects(
        HistoryEntry,
        "SELECT * FROM oncebox.history WHERE effect_id = :id ORDER BY id",
        id=effect_id,
    )


def note(
    tx: Transaction,
    effect_id: int,
    event: str,
    actor: str,
    reason: str | None,
    detail: dict[str, Any] | None = None,
    attempt: int | None = None,
) -> None:
    """Add to an effect's history without moving it."""
    tx.values(
        """INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason, detail)
           SELECT id, revision, coalesce(:attempt, attempt), :event, :actor, :reason,
                  CAST(:detail AS jsonb)
           FROM oncebox.effect WHERE id = :id""",
        id=effect_id,
        attempt=attempt,
        event=event,
        actor=actor,
        reason=reason,
        detail=None if detail is None else dumps(detail),
    )


def actors(tx: Transaction, effect_id: int, *events: str) -> list[str]:
    return tx.values(
        """SELECT actor FROM oncebox.history
           WHERE effect_id = :id AND event = ANY (CAST(:events AS text[]))""",
        id=effect_id,
        events=list(events),
    )


# Someone has said that the effect must not be sent: by cancelling it, or by undoing its event.
WITHDRAWALS = "('cancelled', 'called_off', 'undone')"


def withdrawn_by(tx: Transaction, effect_id: int) -> str | None:
    actor: str | None = tx.value(
        f"SELECT actor FROM oncebox.history WHERE effect_id = :id AND event IN {WITHDRAWALS} LIMIT 1",
        id=effect_id,
    )
    return actor


def of_attempt(tx: Transaction, effect_id: int, attempt: int) -> list[HistoryEntry]:
    """What happened during an attempt and after it, until the next one began."""
    return tx.objects(
        HistoryEntry,
        """SELECT * FROM oncebox.history WHERE effect_id = :id AND attempt = :attempt
           AND event NOT IN ('duplicate', 'conflict', 'looked_up', 'held') ORDER BY id""",
        id=effect_id,
        attempt=attempt,
    )


# The tally finds possible duplicates by this sentence, so it must never be reworded.
POSSIBLE_DUPLICATE = "It had been declared not to have happened, so this is a possible duplicate."
