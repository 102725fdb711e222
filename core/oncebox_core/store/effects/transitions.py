"""The one statement that changes an effect's state. It is fenced, and it writes the history."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import msgspec

from oncebox._jsontext import dumps, loads
from oncebox._postgres.transactions import Hot, Transaction, id_array
from oncebox_core.store.effects.moves import HoldType, Move

_SQL_TYPES = {
    int: "bigint",
    float: "float8",
    bool: "boolean",
    str: "text",
    HoldType: "text",
    str | None: "text",
    int | None: "bigint",
}
# The fence. Judged on a row that has changed since, a move matches nothing and is dropped.
FENCE = "(e.state, e.revision, e.attempt) = (m.from_state, m.revision, m.attempt)"


@dataclass(frozen=True, slots=True)
class Written:
    """`followed` are those of `moved` whose new state sets something off, such as a notification."""

    moved: set[int]
    followed: list[int]


def write(tx: Transaction, moves: Sequence[Move], actor: str) -> Written:
    """The moves must be of one class. A locked row is passed over, so that none stalls its batch."""
    ids = id_array(move.id for move in moves)
    answer = tx.value(_statement(type(moves[0])), moves=dumps(moves), ids=ids, actor=actor)
    moved, followed = loads(answer)
    return Written(set(moved or ()), followed or [])


@cache
def _statement(shape: type[Move]) -> str:
    columns = ", ".join(
        f"{field.name} {_SQL_TYPES.get(field.type, 'jsonb')}"
        for field in msgspec.structs.fields(shape)
    )
    # IS TRUE hides a condition from the planner. It then finds each row by its id, and cannot
    # choose to scan the queue's index for the state.
    # The ids are a subquery, so that one plan serves batches of any size and can be kept.
    return Hot(f"""
        WITH free AS MATERIALIZED (
            SELECT id FROM oncebox.effect WHERE id = ANY ((SELECT CAST(:ids AS bigint[]))::bigint[])
            FOR NO KEY UPDATE SKIP LOCKED
        ), moved AS (
            UPDATE oncebox.effect e
            SET state = m.to_state,
                state_since = CASE WHEN e.state = m.to_state
                                   THEN e.state_since ELSE clock_timestamp() END,
                finished_at = CASE WHEN oncebox.has_ended(m.to_state) THEN clock_timestamp() END,
                reason = m.reason,
                {shape.CHANGES}
            FROM jsonb_to_recordset(CAST(:moves AS jsonb)) AS m ({columns})
            WHERE e.id = m.id AND (m.id IN (SELECT id FROM free)) IS TRUE
              AND ({FENCE}) IS TRUE AND {shape.GUARD}
            RETURNING e.id, e.revision, e.attempt, e.state, m.from_state, m.event, m.reason, m.detail,
                      CASE WHEN e.revision > m.revision AND e.correction IS NOT NULL
                           THEN oncebox.digest(e.correction) END AS payload_digest,
                      (SELECT is_needed FROM oncebox.follow_up_rule(e, m.from_state)) AS is_followed
        ), noted AS (
            INSERT INTO oncebox.history
                (effect_id, revision, attempt, state, event, reason, detail, payload_digest, actor)
            SELECT id, revision, attempt, state, event, reason, detail, payload_digest, :actor
            FROM moved
        ), given_back AS (
            UPDATE oncebox.spending SET amount = 0, returned = amount + returned WHERE effect_id = ANY (ARRAY(
                SELECT id FROM moved WHERE oncebox.did_not_happen(state)))
        ), taken_again AS (
            UPDATE oncebox.spending SET amount = amount + returned, returned = 0 WHERE effect_id = ANY (ARRAY(
                SELECT id FROM moved WHERE oncebox.did_not_happen(from_state) AND state <> 'proposed'))
        )
        SELECT json_build_array(array_agg(id), array_agg(id) FILTER (WHERE is_followed))::text
        FROM moved WHERE (SELECT bool_and(oncebox.require_transition(from_state, event, state))
                          FROM (SELECT DISTINCT from_state, event, state FROM moved) made)""")
