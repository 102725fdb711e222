"""What a change of state set off, and could not be done in its transaction."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects.jobs import Job

Task = Literal["wake", "notify", "undo"]


@dataclass(frozen=True, slots=True)
class LooseEnd:
    id: int
    effect_id: int
    kind: str
    state: str
    task: Task
    attempt: int | None


def add(tx: Transaction, task: Task, jobs: Iterable[Job], delay_seconds: float = 0) -> None:
    if ends := [[job.id, job.kind, job.state, job.attempt] for job in jobs]:
        tx.values(
            """INSERT INTO oncebox.pending_follow_up (effect_id, kind, state, attempt, task, due_at)
               SELECT (each ->> 0)::bigint, each ->> 1, each ->> 2, (each ->> 3)::integer, :task,
                      clock_timestamp() + make_interval(secs => :delay)
               FROM jsonb_array_elements(CAST(:ends AS jsonb)) each""",
            ends=dumps(ends),
            delay=float(delay_seconds),
            task=task,
        )


def oldest(tx: Transaction, limit: int, unreadable_kinds: Collection[str]) -> list[LooseEnd]:
    return tx.objects(
        LooseEnd,
        """SELECT * FROM oncebox.pending_follow_up
           WHERE due_at <= statement_timestamp()
             AND (task = 'wake' OR kind <> ALL (CAST(:kinds AS text[])))
           ORDER BY due_at, id LIMIT :limit""",
        kinds=list(unreadable_kinds),
        limit=limit,
    )


def take(tx: Transaction, end: LooseEnd) -> bool:
    """Returns False if another dispatcher has it."""
    return bool(
        tx.values(
            """DELETE FROM oncebox.pending_follow_up WHERE id = (
                   SELECT id FROM oncebox.pending_follow_up WHERE id = :id FOR UPDATE SKIP LOCKED)
               RETURNING id""",
            id=end.id,
        )
    )
