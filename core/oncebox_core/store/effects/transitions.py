"""How every change of state is written: guarded, and together with its history."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from oncebox._jsontext import dumps, loads
from oncebox._postgres.transactions import Db, id_array


class Move(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One effect's change. It applies only if the effect still stands where it was judged."""

    id: int
    from_state: str
    revision: int
    attempt: int
    to_state: str
    event: str
    reason: str | None = None
    detail: dict[str, Any] | None = None


class Transition:
    """A statement that moves effects `e` by the rows `m`, which have `Move`'s fields and `fields`.

    A row that another transaction has locked is passed over, so one row never stalls a batch.
    """

    def __init__(self, *, changes: str, fields: str = "", guard: str = "true") -> None:
        self._sql = _statement(changes, fields, guard)

    def apply(self, db: Db, moves: Sequence[Move], actor: str, **params: Any) -> set[int]:
        """The ids that moved."""
        if not moves:
            return set()
        ids = id_array(move.id for move in moves)
        moved, followed = loads(
            db.value(self._sql, moves=dumps(moves), ids=ids, actor=actor, **params)
        )
        if followed:
            from oncebox_core.operations.follow_ups import (
                follow_up,  # Which makes transitions of its own.
            )

            follow_up(db, followed)
        return set(moved or ())


@cache
def _statement(changes: str, fields: str, guard: str) -> str:
    return f"""
        WITH free AS MATERIALIZED (
            SELECT id FROM oncebox.effect WHERE id = ANY (CAST(:ids AS bigint[]))
            FOR NO KEY UPDATE SKIP LOCKED
        ), moved AS (
            UPDATE oncebox.effect e
            SET state = m.to_state,
                state_since = CASE WHEN e.state = m.to_state
                                   THEN e.state_since ELSE clock_timestamp() END,
                finished_at = CASE WHEN m.to_state IN ('done', 'failed', 'rejected', 'cancelled')
                                   THEN clock_timestamp() END,
                reason = m.reason,
                {changes}
            FROM jsonb_to_recordset(CAST(:moves AS jsonb)) AS m (
                id bigint, from_state text, revision integer, attempt integer, to_state text,
                event text, reason text, detail jsonb {fields and ", " + fields})
            WHERE e.id = m.id AND (m.id IN (SELECT id FROM free)) IS TRUE
              AND ((e.state, e.revision, e.attempt) = (m.from_state, m.revision, m.attempt)) IS TRUE
              AND {guard}
            RETURNING e.id, e.revision, e.attempt, e.state, m.event, m.reason, m.detail,
                      CASE WHEN e.revision > m.revision AND e.correction IS NOT NULL
                           THEN oncebox.digest(e.correction) END AS payload_digest,
                      e.kind, e.state <> m.from_state AS has_arrived
        ), noted AS (
            INSERT INTO oncebox.history
                (effect_id, revision, attempt, state, event, reason, detail, payload_digest, actor)
            SELECT id, revision, attempt, state, event, reason, detail, payload_digest, :actor
            FROM moved
        ), given_back AS (
            DELETE FROM oncebox.spending WHERE effect_id = ANY (ARRAY(
                SELECT id FROM moved WHERE state IN ('failed', 'rejected', 'cancelled')))
        )
        SELECT json_build_array(
            array_agg(id),
            array_agg(id) FILTER (WHERE has_arrived AND kind || ' ' || state = ANY (ARRAY(
                SELECT name || ' ' || unnest(followed_on) FROM oncebox.kind))))::text
        FROM moved"""


def note(
    db: Db,
    effect_id: int,
    event: str,
    actor: str,
    reason: str | None,
    detail: dict[str, Any] | None = None,
    attempt: int | None = None,
) -> None:
    """Add to an effect's history without moving it."""
    db.values(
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


def lock_row(db: Db, effect_id: int) -> bool:
    """Wait for an effect's row, so that a transition will not pass it over."""
    sql = "SELECT id FROM oncebox.effect WHERE id = :id FOR NO KEY UPDATE"
    return bool(db.values(sql, id=effect_id))
