"""The queue: which effects are due, and when to look at the others."""

from collections.abc import Sequence

from oncebox._postgres.transactions import Hot, Transaction, id_array
from oncebox_core.store.effects.jobs import Job, read_batch

# Rows are locked only as the outer limit asks for them. This one tells the planner to expect few.
MOST_AT_ONCE = 1000


def lock_due(
    tx: Transaction,
    kind: str,
    version: int,
    states: Sequence[str],
    limit: int,
    *,
    newest: bool = False,
) -> list[Job]:
    """The oldest due effects of each state in turn. There are none if the kind is paused or changed."""
    if not limit:
        return []
    # The kind and the limit are subqueries, so that one plan serves all of them and can be kept.
    queues = " UNION ALL ".join(
        f"""SELECT * FROM (
                SELECT * FROM oncebox.effect
                WHERE kind = (SELECT CAST(:kind AS text)) AND state = '{state}' AND finished_at IS NULL
                  AND due_at <= statement_timestamp()
                ORDER BY due_at {"DESC" if newest else ""}
                LIMIT {MOST_AT_ONCE} FOR NO KEY UPDATE SKIP LOCKED) {state}"""
        for state in states
    )
    return read_batch(
        tx,
        Hot(f"""SELECT * FROM ({queues}) due
            WHERE EXISTS (SELECT FROM oncebox.kind WHERE name = :kind AND version = :version
                          AND paused_by IS NULL AND NOT removed)
            LIMIT (SELECT CAST(:limit AS integer))"""),
        kind=kind,
        version=version,
        limit=limit,
    )


def postpone(tx: Transaction, ids: list[int], seconds: float) -> None:
    """Look at locked effects again later. Nothing has changed, so nothing enters their history."""
    if ids:
        tx.values(
            """UPDATE oncebox.effect
               SET due_at = clock_timestamp() + make_interval(secs => :seconds),
                   hold_type = NULL, hold_key = NULL
               WHERE id = ANY (CAST(:ids AS bigint[]))""",
            ids=id_array(ids),
            seconds=seconds,
        )


def lock_waiting_longer(tx: Transaction, kind: str, seconds: float, limit: int) -> list[Job]:
    """Effects that were never sent and have waited this long. Scheduled ones have not begun to."""
    # Proposed effects have no index for this, which spares recording. The oldest head the queue.
    return read_batch(
        tx,
        """SELECT * FROM (
               SELECT * FROM oncebox.effect
               WHERE kind = :kind AND state IN ('waiting', 'awaiting_approval', 'ready')
                 AND doubt_since IS NULL AND progress IS NULL
                 AND waiting_since < now() - make_interval(secs => :seconds)
               ORDER BY waiting_since LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED) gated
           UNION ALL SELECT * FROM (
               SELECT * FROM oncebox.effect WHERE id = ANY (ARRAY(
                   SELECT id FROM oncebox.effect
                   WHERE kind = :kind AND state = 'proposed' AND finished_at IS NULL
                   ORDER BY due_at LIMIT :limit))
                 AND (state = 'proposed' AND progress IS NULL) IS TRUE
                 AND waiting_since < now() - make_interval(secs => :seconds)
               FOR NO KEY UPDATE SKIP LOCKED) proposed
           LIMIT :limit""",
        kind=kind,
        seconds=seconds,
        limit=limit,
    )


def lock_accepted_longer(tx: Transaction, kind: str, seconds: float, limit: int) -> list[Job]:
    return read_batch(
        tx,
        """SELECT * FROM oncebox.effect
           WHERE kind = :kind AND state = 'accepted' AND state_since < now() - make_interval(secs => :seconds)
           ORDER BY state_since LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED""",
        kind=kind,
        seconds=seconds,
        limit=limit,
    )
