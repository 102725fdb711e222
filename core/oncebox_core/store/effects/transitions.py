"""The one statement that changes an effect's state. It is fenced, and it writes the history."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import msgspec

from oncebox._jsontext import dumps, loads
from oncebox._postgres.transactions import Hot, Transaction, id_array
from oncebox_core import lifecycle
from oncebox_core.store.effects.moves import Move

_SQL_TYPES = {
    int: "bigint",
    float: "float8",
    bool: "boolean",
    str: "text",
    str | None: "text",
    int | None: "bigint",
}
# The fence. Judged on a row that has changed since, a move matches nothing and is dropped.
FENCE = "(e.state, e.revision, e.attempt) = (m.from_state, m.revision, m.attempt)"

# Its kind notifies or orders, another effect waits for it, or its event is undone.
_IS_FOLLOWED = """e.state <> 'running' AND (
    (SELECT e.state = ANY (followed_on) FROM oncebox.kind WHERE name = e.kind)
    OR e.follows_key IS NOT NULL AND e.finished_at IS NOT NULL
    OR e.line IS NOT NULL AND e.state NOT IN ('proposed', 'ready') AND (
        SELECT true FROM oncebox.effect WHERE line = e.line AND id > e.id AND finished_at IS NULL LIMIT 1)
    OR (e.gated_at IS NOT NULL OR m.from_state = 'waiting')
       AND e.state NOT IN ('proposed', 'waiting', 'ready') AND (
        SELECT true FROM oncebox.effect WHERE state = 'waiting' AND held_by = 'end ' || e.id LIMIT 1)
    OR (m.from_state IN ('running', 'accepted', 'in_doubt') OR e.state = 'done')
       AND (SELECT EXISTS (SELECT FROM oncebox.undo_request))
       AND (SELECT true FROM oncebox.intent JOIN oncebox.undo_request USING (event_key, tenant)
            WHERE id = e.id))"""


@dataclass(frozen=True, slots=True)
class Written:
    """`followed` are those of `moved` whose new state sets something off, such as a notification."""

    moved: set[int]
    followed: list[int]


def write(tx: Transaction, moves: Sequence[Move], actor: str) -> Written:
    """The moves must be of one class. A locked row is passed over, so that none stalls its batch."""
    for move in moves:
        lifecycle.require_legal(move.from_state, move.event, move.to_state)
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
                finished_at = CASE WHEN m.to_state IN ('done', 'failed', 'rejected', 'cancelled')
                                   THEN clock_timestamp() END,
                reason = m.reason,
                {shape.CHANGES}
            FROM jsonb_to_recordset(CAST(:moves AS jsonb)) AS m ({columns})
            WHERE e.id = m.id AND (m.id IN (SELECT id FROM free)) IS TRUE
              AND ({FENCE}) IS TRUE AND {shape.GUARD}
            RETURNING e.id, e.revision, e.attempt, e.state, m.event, m.reason, m.detail,
                      CASE WHEN e.revision > m.revision AND e.correction IS NOT NULL
                           THEN oncebox.digest(e.correction) END AS payload_digest,
                      e.state <> m.from_state AND ({_IS_FOLLOWED}) AS is_followed
        ), noted AS (
            INSERT INTO oncebox.history
                (effect_id, revision, attempt, state, event, reason, detail, payload_digest, actor)
            SELECT id, revision, attempt, state, event, reason, detail, payload_digest, :actor
            FROM moved
        ), given_back AS (
            UPDATE oncebox.spending SET amount = 0, returned = amount + returned WHERE effect_id = ANY (ARRAY(
                SELECT id FROM moved WHERE state IN ('failed', 'rejected', 'cancelled')))
        ), taken_again AS (
            UPDATE oncebox.spending SET amount = amount + returned, returned = 0 WHERE effect_id = ANY (ARRAY(
                SELECT id FROM moved WHERE event IN ('late_confirmed', 'late_accepted', 'rewound')))
        )
        SELECT json_build_array(array_agg(id), array_agg(id) FILTER (WHERE is_followed))::text
        FROM moved""")
