"""An effect's history, which is only ever added to."""

from typing import Any

from msgspec import Struct

from oncebox.shared.jsontext import dumps
from oncebox.shared.models import HistoryEntry
from oncebox.shared.transactions import Transaction, id_array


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


def confirmed_late(tx: Transaction, effect_ids: list[int]) -> set[int]:
    """Those that a person or a lookup has found to be done."""
    sql = """SELECT effect_id FROM oncebox.history WHERE effect_id = ANY (CAST(:ids AS bigint[]))
               AND event IN ('resolved', 'found') AND state = 'done'"""
    return set(tx.values(sql, ids=id_array(effect_ids)))


# Someone has said that the effect must not be sent: by cancelling it, or by undoing its event.
WITHDRAWALS = "('cancelled', 'called_off', 'undone')"


def withdrawn_by(tx: Transaction, effect_id: int) -> str | None:
    return tx.maybe(
        str,
        f"SELECT actor FROM oncebox.history WHERE effect_id = :id AND event IN {WITHDRAWALS} LIMIT 1",
        id=effect_id,
    )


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
    """For each effect with a person's correction that has not passed the gate, that correction's entry."""
    if not effect_ids:
        return {}
    entries = tx.objects(
        HistoryEntry,
        """SELECT * FROM (
               SELECT DISTINCT ON (effect_id) * FROM oncebox.history
               WHERE effect_id = ANY (CAST(:ids AS bigint[]))
                 AND (event IN ('allowed', 'sent_to_review', 'claimed', 'replaced', 'rescheduled', 'voided',
                                'sent_back')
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


def made_by_form(tx: Transaction, effect_ids: list[int], form: str) -> dict[int, HistoryEntry]:
    """The decisions that this form has already made about these effects."""
    entries = tx.objects(
        HistoryEntry,
        """SELECT * FROM oncebox.history
           WHERE effect_id = ANY (CAST(:ids AS bigint[])) AND detail ->> 'form' = :form""",
        ids=id_array(effect_ids),
        form=form,
    )
    return {entry.effect_id: entry for entry in entries}


class Horizon(Struct, frozen=True):
    """Once `writers` have ended, no history row up to `upto` can still appear."""

    upto: int = 0
    writers: frozenset[str] = frozenset()


def _writers(tx: Transaction) -> frozenset[str]:
    """The open transactions that have written history. Each takes this lock before it takes an id."""
    return frozenset(
        tx.values(
            """SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END FROM pg_locks
               WHERE relation = 'oncebox.history'::regclass AND mode = 'RowExclusiveLock'
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
        )
    )


def horizon(tx: Transaction) -> Horizon:
    upto = tx.value("SELECT coalesce(max(id), 0) FROM oncebox.history")
    return Horizon(upto, _writers(tx))


def has_passed(tx: Transaction, awaited: Horizon) -> bool:
    return not awaited.writers or (awaited.writers | {"prepared"}).isdisjoint(_writers(tx))


def server(tx: Transaction) -> str:
    """The server's identity and start time. A horizon is void once this changes."""
    return str(tx.value("SELECT oncebox.lineage_now() || pg_postmaster_start_time()::text"))


MAX_TRACE_ROWS = 10_000
# This sums up the run in the outer columns `run.id` and `run.tenant`. An effect's `run.cost` is the
# run's cost so far, so the highest counts, while each note's cost is added. A run is complete if it has
# effects of its own, not only repeats, and all of those are done or were refusals that it corrected.
STANDING = f"""
    SELECT least(links.began, notes.began) AS began,
           coalesce(links.workflow, notes.workflow) AS workflow,
           coalesce(links.cost, 0) + coalesce(notes.cost, 0) AS cost,
           links.is_complete IS TRUE AS is_complete
    FROM (SELECT min(h.at) AS began, max((claims ->> 'cost')::numeric) AS cost,
                 (array_agg(claims ->> 'workflow' ORDER BY h.id)
                      FILTER (WHERE claims ->> 'workflow' <> ''))[1] AS workflow,
                 bool_and(e.state = 'done')
                     FILTER (WHERE i.run ->> 'id' = run.id AND e.followed_by IS NULL) AS is_complete
          FROM (SELECT * FROM oncebox.history WHERE run_id = run.id AND run_tenant = run.tenant
                LIMIT {MAX_TRACE_ROWS}) h
          JOIN oncebox.intent i ON i.id = h.effect_id JOIN oncebox.effect e ON e.id = i.id,
          LATERAL (SELECT CASE WHEN h.detail -> 'run' ->> 'id' = run.id THEN h.detail -> 'run'
                               WHEN i.run ->> 'id' = run.id THEN i.run
                               ELSE (SELECT s.run FROM oncebox.stopped_call s WHERE s.id = h.id)
                          END AS claims) said) links,
         (SELECT min(at) AS began, sum((note ->> 'cost')::numeric) AS cost,
                 (array_agg(note ->> 'workflow' ORDER BY id)
                      FILTER (WHERE note ->> 'workflow' <> ''))[1] AS workflow
          FROM oncebox.run_note WHERE run_id = run.id AND tenant = run.tenant) notes"""
# People's reasons outlast an erasure. Other reasons may quote the payload, and go with it.
KEEP_THEIR_REASON = (*DECISIONS, "undone", "erased")
KEPT_REASON = f"h.event IN {KEEP_THEIR_REASON}"
