"""Write what the gate made of effects."""

from typing import Any

from oncebox._postgres.transactions import Db
from oncebox_core.store.effects.transitions import Move, Transition


class Judged(Move, kw_only=True):
    correctable: bool = False
    facts: dict[str, Any] | None = None
    results: dict[str, Any] | None = None
    verdict: dict[str, Any] | None = None
    approvals: list[dict[str, Any]] | None = None
    # What approvers were shown is no longer what would be sent.
    is_new_request: bool = False


_JUDGE = Transition(
    fields="""correctable boolean, facts jsonb, results jsonb,
              verdict jsonb, approvals jsonb, is_new_request boolean""",
    # What is gated again keeps its place. At the back, it could be stale again by its turn.
    changes="""due_at = CASE WHEN m.to_state = 'ready' AND e.gated_at IS NOT NULL
                        THEN e.waiting_since ELSE clock_timestamp() END,
               correctable = m.correctable IS TRUE AND NOT e.reached,
               revision = e.revision + (m.is_new_request IS TRUE)::integer,
               catalog_version = :version, gated_at = clock_timestamp(),
               facts = coalesce(m.facts, e.facts), results = coalesce(m.results, e.results),
               verdict = coalesce(m.verdict, e.verdict),
               approvals = coalesce(m.approvals, e.approvals)""",
)


def write(db: Db, moves: list[Judged], actor: str, version: int) -> set[int]:
    return _JUDGE.apply(db, moves, actor, version=version)
