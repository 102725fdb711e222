"""Count new history and notes into the tally, well behind the dispatch path.

Every history row is counted once, also one that commits after rows with higher ids.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal

from msgspec import Struct

from oncebox.shared import transactions
from oncebox.shared.jsontext import dumps
from oncebox.shared.tenants import scoped
from oncebox.shared.transactions import Transaction, decode, id_array
from oncebox.states import ENDED
from oncebox_core.effects import history
from oncebox_core.effects.history import Horizon
from oncebox_core.effects.search import Filter

MINUTE, HOUR, ALL_TIME = 60, 3600, 0
MINUTES_KEPT_SECONDS = 6 * HOUR
# Agents choose the labels of outcomes, and the all-time counts become metrics.
MOST_OUTCOMES, OTHER_OUTCOMES = 30, "(other)"
_FROZEN_SECONDS = 10


def count_batch(tx: Transaction, *, wait: bool = False) -> bool:
    """Count one batch, and return whether more is left. Without `wait`, it skips if another is counting."""
    transactions.guard_transaction(tx, _FROZEN_SECONDS)
    lock = "FOR UPDATE" if wait else "FOR UPDATE SKIP LOCKED"
    awaited = tx.object(
        Horizon,
        f"SELECT horizon AS upto, writers FROM oncebox.tally_cursor {lock}",
    )
    if awaited is None:
        return False
    has_passed = history.has_passed(tx, awaited)  # This must be asked before the rows are read.
    batch, notes = tx.objects(Batch, _NEXT_BATCH)[0], uncounted_notes(tx)
    if not (batch.rows or notes):
        return False
    counts = [count for group in batch.groups for count in group.counts()]
    counts += count_notes(tx, notes)
    counts += count_runs(tx, {*batch.runs, *((note.tenant, note.run_id) for note in notes)})
    _raise_peaks(tx, batch.rises)
    _add(tx, counts)
    _add_for_tenants(tx, counts)
    is_full = batch.rows == BATCH
    read_upto = (batch.last_id or 0) if is_full else awaited.upto
    closed = min(awaited.upto, read_upto) if has_passed else 0
    upcoming = history.horizon(tx) if has_passed else awaited
    tx.values(
        """UPDATE oncebox.tally_cursor
           SET uncounted = uncounted - CAST(:ids AS int8multirange)
                                     - int8multirange(int8range(0, CAST(:closed AS bigint), '[]')),
               horizon = :upto, writers = CAST(:writers AS text[])""",
        ids=batch.ids,
        closed=closed,
        upto=upcoming.upto,
        writers=list(upcoming.writers),
    )
    return is_full or len(notes) == BATCH


def _raise_peaks(tx: Transaction, rises: list[tuple[int, int]]) -> None:
    """The highest backlog of all kinds together. This must come before the batch is added."""
    tx.values(
        f"""INSERT INTO oncebox.tally AS t
            SELECT span, to_timestamp((rise ->> 0)::bigint * {MINUTE} / span * span), 'peak', '',
                   max((rise ->> 1)::numeric) + (
                       SELECT coalesce(sum(CASE measure WHEN 'opened' THEN value ELSE -value END), 0)
                       FROM oncebox.tally WHERE span = {ALL_TIME} AND measure IN ('opened', 'closed'))
            FROM jsonb_array_elements(CAST(:rises AS jsonb)) rise, unnest(ARRAY[{MINUTE}, {HOUR}]) span
            GROUP BY 1, 2
            ON CONFLICT (span, at, measure, label) DO UPDATE SET value = greatest(t.value, excluded.value)""",
        rises=dumps(rises),
    )


# These are the tenant, the minute, the measure, the label and the amount.
Count = tuple[str, int, str, str, int | Decimal]


def _add(tx: Transaction, counts: list[Count]) -> None:
    named = set(tx.values("SELECT label FROM oncebox.tally WHERE span = 0 AND measure = 'outcome'"))
    sums: dict[tuple[int, int, str, str], int | Decimal] = defaultdict(int)
    for _, minute, measure, label, amount in counts:
        for span in (MINUTE, HOUR):
            sums[span, minute * MINUTE // span * span, measure, label] += amount
        if measure in ("run", "complete", "cost"):
            label = ""
        elif measure.startswith("outcome") and label not in named:
            label = label if len(named) < MOST_OUTCOMES else OTHER_OUTCOMES
            named.add(label)
        sums[ALL_TIME, 0, measure, label] += amount
    tx.values(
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


def _add_for_tenants(tx: Transaction, counts: list[Count]) -> None:
    rows: dict[tuple[str, int, int], dict[str, int | Decimal]] = defaultdict(
        lambda: defaultdict(int)
    )
    for tenant, minute, measure, label, amount in counts:
        for span in (MINUTE, HOUR) if tenant else ():
            rows[tenant, span, minute * MINUTE // span * span][f"{measure} {label}"] += amount
    if not rows:
        return
    tx.values(
        f"""WITH old AS (
                DELETE FROM oncebox.tenant_tally WHERE span = {MINUTE} AND at < now() - :kept * interval '1s')
            INSERT INTO oncebox.tenant_tally AS t
            SELECT * FROM (
                SELECT sum ->> 0, (sum ->> 1)::integer AS span, to_timestamp((sum ->> 2)::bigint) AS at,
                       sum -> 3
                FROM jsonb_array_elements(CAST(:sums AS jsonb)) sum) sums
            WHERE span <> {MINUTE} OR at >= now() - :kept * interval '1s'
            ON CONFLICT (tenant, span, at) DO UPDATE SET counts = t.counts || (
                SELECT jsonb_object_agg(key, value::numeric + coalesce((t.counts -> key)::numeric, 0))
                FROM jsonb_each(excluded.counts))""",
        sums=dumps([[*key, sums] for key, sums in rows.items()]),
        kept=MINUTES_KEPT_SECONDS + HOUR,
    )


BATCH = 5000
# A doubt needs a person unless its kind has a lookup, which may settle it.
_NEEDS_A_PERSON = """({0}.event IN ('sent_to_review', 'resolved', 'retried', 'cancelled')
    OR {0}.state = 'in_doubt' AND (
        SELECT v.definition ->> 'lookup' IS NULL FROM oncebox.kind k JOIN oncebox.kind_version v
        ON (v.kind, v.version) = (k.name, k.version) WHERE k.name = i.kind))"""
_OUTCOMES = frozenset(
    {"confirmed", "accepted", "not_sent", "refused", "errored", "unknown", "lease_lost"}
)
_EARLIER = "FROM oncebox.history e WHERE e.effect_id = h.effect_id AND e.id < h.id"


class _Group(Struct, frozen=True):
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
    # This is the minute of an earlier ending that the row takes back, and whether that was `done`.
    takes_back: tuple[int, bool] | None
    stopped_kind: str | None
    rows: int

    def counts(self) -> Iterator[Count]:
        """Both parts of a rate count in the minute when the effect was recorded, so that they match."""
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
        if self.takes_back:
            minute, was_done = self.takes_back
            yield self.tenant, minute, _change_of(was_done), self.kind, -self.rows
            now += (
                [_change_of(self.state == "done")] if self.had_ended and self.state in ENDED else []
            )
        if self.stopped_kind:
            yield self.tenant, self.minute, "stopped", self.stopped_kind, self.rows
        for minute, measures in ((self.minute, now), (self.recorded_in, then)):
            yield from (
                (self.tenant, minute, measure, self.kind, self.rows) for measure in measures
            )


def _change_of(is_done: bool) -> str:
    return "done_change" if is_done else "not_done_change"


class Batch(Struct, frozen=True):
    rows: int
    last_id: int | None
    ids: str
    groups: list[_Group]
    # Each is a minute, and how far the backlog rose in it above the batch's start.
    rises: list[tuple[int, int]]
    runs: list[tuple[str, str]]  # Each is a tenant and a run's id.


# This reads the history rows in `taken`.
_MARKED = f"""marked AS (
        SELECT floor(date_part('epoch', h.at) / 60)::bigint AS minute,
               floor(date_part('epoch', i.created_at) / 60)::bigint AS recorded_in,
               h.id, i.kind, i.tenant, h.event, h.state, h.attempt = 1 AS is_first_attempt,
               coalesce(h.run_id, i.run ->> 'id') AS run_id,
               CASE WHEN h.event IN ('recorded', 'confirmed') THEN NULL
                    WHEN jsonb_typeof(h.detail -> 'differs') = 'object' AND h.event = 'duplicate'
                        THEN 'reworded'
                    WHEN h.detail ? 'possible_duplicate' THEN 'possible_duplicate'
                    WHEN {_NEEDS_A_PERSON.format("h")}
                         AND NOT EXISTS (SELECT {_EARLIER} AND {_NEEDS_A_PERSON.format("e")})
                        THEN 'needed_a_person'
                    WHEN h.state = 'rejected' AND NOT EXISTS (SELECT {_EARLIER} AND e.state = 'rejected')
                        THEN 'ever_rejected'
               END AS mark,
               h.event IN ('late_confirmed', 'reported') AND oncebox.has_ended((
                   SELECT e.state {_EARLIER} AND e.state IS NOT NULL ORDER BY e.id + 0 DESC LIMIT 1
               )) AS had_ended,
               CASE WHEN h.event IN ('retried', 'replaced', 'late_confirmed', 'reported')
                         AND h.state IS NOT NULL THEN (
                   SELECT CASE WHEN oncebox.has_ended(e.state)
                       THEN jsonb_build_array(floor(date_part('epoch', e.at) / 60)::bigint, e.state = 'done')
                   END
                   {_EARLIER} AND e.state IS NOT NULL ORDER BY e.id + 0 DESC LIMIT 1) END AS takes_back,
               CASE h.event WHEN 'conflict'
                   THEN (SELECT kind FROM oncebox.stopped_call WHERE id = h.id) END AS stopped_kind
        FROM taken h JOIN oncebox.intent i ON i.id = h.effect_id
        WHERE h.event NOT IN ('claimed', 'allowed', 'held') AND (h.detail ? 'was_expected') IS NOT TRUE)"""
_GROUPS = """SELECT minute, recorded_in, kind, tenant, event, state, is_first_attempt, mark,
                    had_ended, takes_back, stopped_kind, count(*) AS rows
             FROM marked GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11"""


def count_afresh(tx: Transaction, wanted: Filter, since: datetime) -> Iterator[Count]:
    """The tally has no callers, so for one of those the history itself is read."""
    where, params = wanted.where(tx)
    taken = f"""SELECT h.* FROM oncebox.history h JOIN oncebox.effect e ON e.id = h.effect_id
                JOIN oncebox.intent i ON i.id = e.id WHERE h.at >= :from_time AND {where}"""
    for group in tx.objects(
        _Group, f"WITH taken AS ({taken}), {_MARKED} {_GROUPS}", from_time=since, **params
    ):
        yield from (count for count in group.counts() if count[1] * MINUTE >= since.timestamp())


# These are the oldest rows that have not been counted.
_NEXT_BATCH = f"""
    WITH taken AS MATERIALIZED (
        SELECT h.* FROM oncebox.tally_cursor, unnest(uncounted) gap, LATERAL (
            SELECT id, effect_id, at, event, state, attempt, run_id, detail
            FROM oncebox.history WHERE id >= lower(gap) AND id < upper(gap)
            ORDER BY id LIMIT {BATCH}) h
        LIMIT {BATCH}
    ), {_MARKED}
    SELECT count(*) AS rows, max(id) AS last_id,
           coalesce(CASE WHEN max(id) - min(id) + 1 = count(*)
                         THEN int8multirange(int8range(min(id), max(id) + 1))
                         ELSE (SELECT range_agg(int8range(id, id + 1)) FROM taken) END, '{{}}')::text AS ids,
           (SELECT coalesce(json_agg(alike), '[]') FROM ({_GROUPS}) alike) AS groups,
           ARRAY(SELECT ARRAY[minute, max(rise)] FROM (
                     SELECT minute, sum(CASE
                         WHEN event IN ('recorded', 'retried', 'replaced') THEN 1
                         WHEN oncebox.has_ended(state) AND had_ended IS NOT TRUE
                         THEN -1 ELSE 0 END) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS rise
                     FROM marked) running GROUP BY minute) AS rises,
           ARRAY(SELECT DISTINCT ARRAY[tenant, run_id] FROM marked WHERE run_id IS NOT NULL) AS runs
    FROM taken"""


class Note(Struct, frozen=True):
    id: int
    tenant: str
    run_id: str
    minute: int
    outcome: str | None
    value: Decimal


def uncounted_notes(tx: Transaction) -> list[Note]:
    return tx.objects(
        Note,
        f"""SELECT id, tenant, run_id, floor(date_part('epoch', at) / 60)::bigint AS minute,
                   note ->> 'outcome' AS outcome, coalesce(note ->> 'value', '0') AS value
            FROM oncebox.run_note WHERE NOT is_counted ORDER BY id LIMIT {BATCH}""",
    )


def count_notes(tx: Transaction, notes: list[Note]) -> Iterator[Count]:
    if notes:
        tx.values(
            "UPDATE oncebox.run_note SET is_counted = true WHERE id = ANY (CAST(:ids AS bigint[]))",
            ids=id_array(note.id for note in notes),
        )
    for note in notes:
        if note.outcome:
            yield note.tenant, note.minute, "outcome", note.outcome, 1
            yield note.tenant, note.minute, "outcome_value", note.outcome, note.value


class _RunShare(Struct, frozen=True):
    run_id: str
    minute: int
    workflow: str
    cost: Decimal
    is_complete: bool
    sign: int


def count_runs(tx: Transaction, changed: set[tuple[str, str]]) -> Iterator[Count]:
    """A run can change at any time, so what it had added is taken back and added afresh."""
    named = {scoped(tenant, run_id): {"tenant": tenant, "id": run_id} for tenant, run_id in changed}
    shares = named and tx.values(
        f"""WITH before AS (
                SELECT * FROM oncebox.run_tally WHERE run_id = ANY (CAST(:ids AS text[]))
            ), after AS (
                INSERT INTO oncebox.run_tally AS old
                SELECT named.key, floor(date_part('epoch', began) / 60),
                       left(coalesce(workflow, ''), 100), cost, is_complete
                FROM jsonb_each(CAST(:runs AS jsonb)) named,
                     jsonb_to_record(named.value) AS run (tenant text, id text),
                     LATERAL ({history.STANDING}) standing
                WHERE began IS NOT NULL
                -- An erasure drops what repeats claimed to cost, but that was spent all the same.
                ON CONFLICT (run_id) DO UPDATE SET cost = greatest(old.cost, excluded.cost),
                    workflow = coalesce(nullif(excluded.workflow, ''), old.workflow),
                    is_complete = excluded.is_complete
                RETURNING *)
            SELECT to_json(share)::text FROM (
                SELECT run_id, minute, workflow, cost::text, is_complete, -1 AS sign FROM before
                UNION ALL SELECT run_id, minute, workflow, cost::text, is_complete, 1
                FROM after) share""",
        ids=list(named),
        runs=dumps(named),
    )
    for share in (decode(_RunShare, each) for each in shares):
        tenant = named[share.run_id]["tenant"]
        for measure, amount in (("run", 1), ("complete", share.is_complete), ("cost", share.cost)):
            yield tenant, share.minute, measure, share.workflow, share.sign * amount
