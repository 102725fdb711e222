"""What each row of the history counts as."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from oncebox._postgres.transactions import Transaction
from oncebox.states import ENDED

BATCH = 5000
_BY_A_PERSON = "('sent_to_review', 'resolved', 'retried', 'cancelled')"
_OUTCOMES = frozenset({"confirmed", "accepted", "not_sent", "refused", "unknown", "lease_lost"})
_EARLIER = "FROM oncebox.history e WHERE e.effect_id = h.effect_id AND e.id < h.id"

# These are the tenant, the minute, the measure, the label and the amount.
Count = tuple[str, int, str, str, int | Decimal]


@dataclass(frozen=True, slots=True)
class _Group:
    """History rows that count alike."""

    minute: int
    recorded_in: int
    kind: str
    tenant: str
    event: str
    state: str | None
    is_first_attempt: bool
    mark: str | None
    had_ended: bool | None
    stopped_kind: str | None
    rows: int

    def counts(self) -> Iterator[Count]:
        """A rate's two sides both count in the minute when the effect was recorded."""
        now, then = [], []
        if self.event in ("recorded", "retried", "replaced"):
            now.append("opened")
        if self.state in ENDED and not self.had_ended:
            now += ["closed", str(self.state)]
        if self.event in ("duplicate", "conflict"):
            now.append(self.event)
        if self.mark in ("reworded", "possible_duplicate"):
            now.append(self.mark)
        if self.event == "recorded":
            then.append("recorded")
        if self.mark in ("needed_a_person", "ever_rejected"):
            then.append(self.mark)
        if self.is_first_attempt and self.event in _OUTCOMES:
            then.append("first_attempt")
        if self.is_first_attempt and self.event in ("confirmed", "accepted"):
            then.append("first_attempt_confirmed")
        if self.stopped_kind:
            yield self.tenant, self.minute, "stopped", self.stopped_kind, self.rows
        for minute, measures in ((self.minute, now), (self.recorded_in, then)):
            yield from (
                (self.tenant, minute, measure, self.kind, self.rows) for measure in measures
            )


@dataclass(frozen=True, slots=True)
class Batch:
    rows: int
    last_id: int | None
    ids: str
    groups: list[_Group]
    rises: list[
        tuple[int, int]
    ]  # Each is a minute, and how far the backlog rose in it above the batch's start.
    runs: list[tuple[str, str]]  # Each is a tenant and a run's id.


_NEXT_BATCH = f"""
    WITH taken AS MATERIALIZED (
        SELECT h.* FROM oncebox.tally_cursor, unnest(uncounted) gap, LATERAL (
            SELECT id, effect_id, at, event, state, attempt, run_id, detail
            FROM oncebox.history WHERE id >= lower(gap) AND id < upper(gap)
            ORDER BY id LIMIT {BATCH}) h
        LIMIT {BATCH}
    ), marked AS (
        SELECT floor(date_part('epoch', h.at) / 60)::bigint AS minute,
               floor(date_part('epoch', i.created_at) / 60)::bigint AS recorded_in,
               h.id, i.kind, i.tenant, h.event, h.state, h.attempt = 1 AS is_first_attempt,
               coalesce(h.run_id, i.run ->> 'id') AS run_id,
               CASE WHEN h.event IN ('recorded', 'confirmed') THEN NULL
                    WHEN jsonb_typeof(h.detail -> 'differs') = 'object' AND h.event = 'duplicate'
                        THEN 'reworded'
                    WHEN h.detail ? 'possible_duplicate' THEN 'possible_duplicate'
                    WHEN h.event IN {_BY_A_PERSON}
                         AND NOT EXISTS (SELECT {_EARLIER} AND e.event IN {_BY_A_PERSON})
                        THEN 'needed_a_person'
                    WHEN h.state = 'rejected' AND NOT EXISTS (SELECT {_EARLIER} AND e.state = 'rejected')
                        THEN 'ever_rejected'
               END AS mark,
               h.event IN ('late_confirmed', 'reported') AND oncebox.has_ended((
                   SELECT e.state {_EARLIER} AND e.state IS NOT NULL ORDER BY e.id + 0 DESC LIMIT 1
               )) AS had_ended,
               CASE h.event WHEN 'conflict'
                   THEN (SELECT kind FROM oncebox.stopped_call WHERE id = h.id) END AS stopped_kind
        FROM taken h JOIN oncebox.intent i ON i.id = h.effect_id
        WHERE h.event NOT IN ('claimed', 'allowed', 'held')
    )
    SELECT count(*) AS rows, max(id) AS last_id,
           coalesce(CASE WHEN max(id) - min(id) + 1 = count(*)
                         THEN int8multirange(int8range(min(id), max(id) + 1))
                         ELSE (SELECT range_agg(int8range(id, id + 1)) FROM taken) END, '{{}}')::text AS ids,
           (SELECT coalesce(json_agg(alike), '[]') FROM (
                SELECT minute, recorded_in, kind, tenant, event, state, is_first_attempt, mark,
                       had_ended, stopped_kind, count(*) AS rows
                FROM marked GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10) alike) AS groups,
           ARRAY(SELECT ARRAY[minute, max(rise)] FROM (
                     SELECT minute, sum(CASE
                         WHEN event IN ('recorded', 'retried', 'replaced') THEN 1
                         WHEN oncebox.has_ended(state) AND had_ended IS NOT TRUE
                         THEN -1 ELSE 0 END) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS rise
                     FROM marked) running GROUP BY minute) AS rises,
           ARRAY(SELECT DISTINCT ARRAY[tenant, run_id] FROM marked WHERE run_id IS NOT NULL) AS runs
    FROM taken"""


def next_batch(tx: Transaction) -> Batch:
    """The oldest rows that have not been counted."""
    (batch,) = tx.objects(Batch, _NEXT_BATCH)
    return batch
