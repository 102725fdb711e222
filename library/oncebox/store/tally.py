"""Count new history and notes into the tally, well behind the dispatch path.

Every history row is counted once, also one that commits after rows with higher ids.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from oncebox.jsontext import dumps
from oncebox.states import ENDED
from oncebox.store import claims, horizons, runs
from oncebox.store.db import Db, decode, id_array
from oncebox.store.horizons import Horizon
from oncebox.store.settlements import POSSIBLE_DUPLICATE

MINUTE, HOUR, ALL_TIME = 60, 3600, 0
MINUTES_KEPT_SECONDS = 6 * HOUR
# Agents choose the labels of outcomes, and the all-time counts become metrics.
MOST_OUTCOMES, OTHER_OUTCOMES = 30, "(other)"
_BATCH = 10_000
_FROZEN_SECONDS = 10
_BY_A_PERSON = "('sent_to_review', 'resolved', 'retried', 'cancelled')"
_OUTCOMES = frozenset({"confirmed", "not_sent", "refused", "unknown", "lease_lost"})
_EARLIER = "FROM oncebox.history e WHERE e.effect_id = h.effect_id AND e.id < h.id"

Count = tuple[int, str, str, int | Decimal]  # The minute, the measure, the label, how many.


@dataclass(frozen=True, slots=True)
class _Group:
    """History rows that count alike."""

    minute: int
    recorded_in: int
    kind: str
    event: str
    state: str | None
    is_first_attempt: bool
    mark: str | None
    had_ended: bool | None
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
            then += ["first_attempt", *["first_attempt_confirmed"] * (self.event == "confirmed")]
        for minute, measures in ((self.minute, now), (self.recorded_in, then)):
            yield from ((minute, measure, self.kind, self.rows) for measure in measures)


@dataclass(frozen=True, slots=True)
class _Batch:
    rows: int
    last_id: int | None
    ids: str
    groups: list[_Group]
    run_ids: list[str]


_NEXT_BATCH = f"""
    WITH taken AS MATERIALIZED (
        SELECT h.* FROM oncebox.tally_cursor, unnest(uncounted) gap, LATERAL (
            SELECT id, effect_id, at, event, state, attempt, run_id, reason, detail
            FROM oncebox.history WHERE id >= lower(gap) AND id < upper(gap)
            ORDER BY id LIMIT {_BATCH}) h
        LIMIT {_BATCH}
    ), marked AS (
        SELECT floor(date_part('epoch', h.at) / 60)::bigint AS minute,
               floor(date_part('epoch', i.created_at) / 60)::bigint AS recorded_in,
               i.kind, h.event, h.state, h.attempt = 1 AS is_first_attempt,
               coalesce(h.run_id, i.run ->> 'id') AS run_id,
               CASE WHEN h.event IN ('recorded', 'confirmed') THEN NULL
                    WHEN jsonb_typeof(h.detail -> 'differs') = 'object' AND h.event = 'duplicate'
                        THEN 'reworded'
                    WHEN h.event LIKE 'late%' AND strpos(h.reason, :possible_duplicate) > 0
                        THEN 'possible_duplicate'
                    WHEN h.event IN {_BY_A_PERSON}
                         AND NOT EXISTS (SELECT {_EARLIER} AND e.event IN {_BY_A_PERSON})
                        THEN 'needed_a_person'
                    WHEN h.state = 'rejected' AND NOT EXISTS (SELECT {_EARLIER} AND e.state = 'rejected')
                        THEN 'ever_rejected'
               END AS mark,
               h.event = 'late_confirmed' AND (
                   SELECT e.state {_EARLIER} AND e.state IS NOT NULL ORDER BY e.id DESC LIMIT 1
               ) IN ('failed', 'rejected', 'cancelled') AS had_ended
        FROM taken h JOIN oncebox.intent i ON i.id = h.effect_id
        WHERE h.event NOT IN ('claimed', 'allowed', 'held')
    )
    SELECT count(*) AS rows, max(id) AS last_id,
           coalesce(CASE WHEN max(id) - min(id) + 1 = count(*)
                         THEN int8multirange(int8range(min(id), max(id) + 1))
                         ELSE (SELECT range_agg(int8range(id, id + 1)) FROM taken) END, '{{}}')::text AS ids,
           (SELECT coalesce(json_agg(alike), '[]') FROM (
                SELECT minute, recorded_in, kind, event, state, is_first_attempt, mark, had_ended,
                       count(*) AS rows
                FROM marked GROUP BY 1, 2, 3, 4, 5, 6, 7, 8) alike) AS groups,
           ARRAY(SELECT DISTINCT run_id FROM marked WHERE run_id IS NOT NULL) AS run_ids
    FROM taken"""


def count_batch(db: Db, *, wait: bool = False) -> bool:
    """True if there is more to count. Without `wait`, it leaves the work to whoever is at it."""
    claims.guard_transaction(db, _FROZEN_SECONDS)
    awaited = db.object(
        Horizon,
        "SELECT horizon AS upto, writers FROM oncebox.tally_cursor FOR UPDATE"
        + " SKIP LOCKED" * (not wait),
    )
    if awaited is None:
        return False
    has_passed = horizons.has_passed(db, awaited)  # Asked before the rows are read.
    (batch,) = db.objects(_Batch, _NEXT_BATCH, possible_duplicate=POSSIBLE_DUPLICATE)
    notes = db.objects(
        _Note,
        f"""SELECT id, run_id, floor(date_part('epoch', at) / 60)::bigint AS minute,
                   note ->> 'outcome' AS outcome, coalesce(note ->> 'value', '0') AS value
            FROM oncebox.run_note WHERE NOT is_counted ORDER BY id LIMIT {_BATCH}""",
    )
    if not (batch.rows or notes):
        return False
    counts = [count for group in batch.groups for count in group.counts()]
    counts += _count_notes(db, notes)
    counts += _count_runs(db, list({*batch.run_ids, *(note.run_id for note in notes)}))
    _add(db, counts)
    is_full = batch.rows == _BATCH
    closed = min(awaited.upto, (batch.last_id or 0) if is_full else awaited.upto) * has_passed
    upcoming = horizons.horizon(db) if has_passed else awaited
    db.values(
        """UPDATE oncebox.tally_cursor
           SET uncounted = uncounted - CAST(:ids AS int8multirange)
                                     - int8multirange(int8range(0, CAST(:closed AS bigint), '[]')),
               horizon = :upto, writers = CAST(:writers AS text[])""",
        ids=batch.ids,
        closed=closed,
        upto=upcoming.upto,
        writers=list(upcoming.writers),
    )
    return is_full or len(notes) == _BATCH


@dataclass(frozen=True, slots=True)
class _Note:
    id: int
    run_id: str
    minute: int
    outcome: str | None
    value: Decimal


def _count_notes(db: Db, notes: list[_Note]) -> Iterator[Count]:
    if notes:
        db.values(
            "UPDATE oncebox.run_note SET is_counted = true WHERE id = ANY (CAST(:ids AS bigint[]))",
            ids=id_array(note.id for note in notes),
        )
    for note in notes:
        if note.outcome:
            yield note.minute, "outcome", note.outcome, 1
            yield note.minute, "outcome_value", note.outcome, note.value


@dataclass(frozen=True, slots=True)
class _RunShare:
    minute: int
    workflow: str
    cost: Decimal
    is_complete: bool
    sign: int


def _count_runs(db: Db, run_ids: list[str]) -> Iterator[Count]:
    """A run can change at any time, so what it had added is taken back and added afresh."""
    shares = run_ids and db.values(
        f"""WITH before AS (
                SELECT * FROM oncebox.run_tally WHERE run_id = ANY (CAST(:ids AS text[]))
            ), after AS (
                INSERT INTO oncebox.run_tally AS old
                SELECT run.id, floor(date_part('epoch', began) / 60), left(coalesce(workflow, ''), 100),
                       cost, is_complete
                FROM unnest(CAST(:ids AS text[])) AS run (id), LATERAL ({runs.STANDING}) standing
                WHERE began IS NOT NULL
                -- An erasure drops what repeats claimed to cost, but that was spent all the same.
                ON CONFLICT (run_id) DO UPDATE SET cost = greatest(old.cost, excluded.cost),
                    workflow = coalesce(nullif(excluded.workflow, ''), old.workflow),
                    is_complete = excluded.is_complete
                RETURNING *)
            SELECT to_json(share)::text FROM (
                SELECT minute, workflow, cost::text, is_complete, -1 AS sign FROM before
                UNION ALL SELECT minute, workflow, cost::text, is_complete, 1 FROM after) share""",
        ids=run_ids,
    )
    for share in (decode(_RunShare, each) for each in shares):
        for measure, amount in (("run", 1), ("complete", share.is_complete), ("cost", share.cost)):
            yield share.minute, measure, share.workflow, share.sign * amount


def _add(db: Db, counts: list[Count]) -> None:
    named = set(db.values("SELECT label FROM oncebox.tally WHERE span = 0 AND measure = 'outcome'"))
    sums: dict[tuple[int, int, str, str], int | Decimal] = defaultdict(int)
    for minute, measure, label, amount in counts:
        for span in (MINUTE, HOUR):
            sums[span, minute * MINUTE // span * span, measure, label] += amount
        if measure in ("run", "complete", "cost"):
            label = ""
        elif measure.startswith("outcome") and label not in named:
            label = label if len(named) < MOST_OUTCOMES else OTHER_OUTCOMES
            named.add(label)
        sums[ALL_TIME, 0, measure, label] += amount
    db.values(
        f"""WITH old AS (
                DELETE FROM oncebox.tally WHERE span = {MINUTE} AND at < now() - :kept * interval '1s')
            INSERT INTO oncebox.tally AS t
            SELECT * FROM (
                SELECT (sum ->> 0)::integer AS span, to_timestamp((sum ->> 1)::bigint) AS at,
                       sum ->> 2, sum ->> 3, (sum ->> 4)::numeric
                FROM jsonb_array_elements(CAST(:sums AS jsonb)) sum) sums
            WHERE span <> {MINUTE} OR at >= now() - :kept * interval '1s'
            ON CONFLICT (span, at, measure, label) DO UPDATE SET value = t.value + excluded.value""",
        sums=dumps([[*key, amount] for key, amount in sums.items()]),
        kept=MINUTES_KEPT_SECONDS + HOUR,
    )
