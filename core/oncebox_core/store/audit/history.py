"""An effect's history, which is only ever added to."""

from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, id_array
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


def unjudged_corrections(tx: Transaction, effect_ids: list[int]) -> dict[int, HistoryEntry]:
    """For each of these whose payload is a person's that has never passed, the entry that set it."""
    if not effect_ids:
        return {}
    entries = tx.objects(
        HistoryEntry,
        """SELECT * FROM (
               SELECT DISTINCT ON (effect_id) * FROM oncebox.history
               WHERE effect_id = ANY (CAST(:ids AS bigint[]))
                 AND (event IN ('allowed', 'sent_to_review', 'claimed', 'replaced', 'rescheduled', 'voided')
                      OR event IN ('approved', 'retried') AND payload_digest IS NOT NULL)
               ORDER BY effect_id, id DESC) latest
           WHERE event IN ('approved', 'retried')""",
        ids=id_array(effect_ids),
    )
    return {entry.effect_id: entry for entry in entries}


# A person's decisions about an effect.
DECISIONS = ("approved", "declined", "retried", "cancelled", "resolved", "dismissed")


def last_decisions(tx: Transaction, effect_ids: list[int]) -> dict[int, HistoryEntry]:
    entries = tx.objects(
        HistoryEntry,
        f"""SELECT DISTINCT ON (effect_id) * FROM oncebox.history
            WHERE effect_id = ANY (CAST(:ids AS bigint[])) AND event IN {DECISIONS}
            ORDER BY effect_id, id DESC""",
        ids=id_array(effect_ids),
    )
    return {entry.effect_id: entry for entry in entries}


# Anyone can repeat a decision by its key alone, so that does not make its effects theirs.
ASKED_FOR_IT = """h.event IN ('recorded', 'replaced', 'duplicate') AND (h.detail ? 'by_decision') IS NOT TRUE"""


def is_own(tx: Transaction, agent: str | None, effect_id: int) -> bool:
    """Whether the agent has recorded or repeated the effect. With no agent to ask about, it is."""
    sql = f"SELECT true FROM oncebox.history h WHERE effect_id = :id AND actor = :agent AND {ASKED_FOR_IT}"
    return agent is None or bool(tx.value(sql, id=effect_id, agent=agent))
