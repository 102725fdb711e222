"""Count new history and notes into the tally, well behind the dispatch path.

Every history row is counted once, also one that commits after rows with higher ids.
"""

from collections import defaultdict
from decimal import Decimal

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox_core.store import guards
from oncebox_core.store.audit import horizons
from oncebox_core.store.audit.horizons import Horizon
from oncebox_core.store.stats.history_counts import BATCH, Count, next_batch
from oncebox_core.store.stats.run_counts import count_notes, count_runs, uncounted_notes

MINUTE, HOUR, ALL_TIME = 60, 3600, 0
MINUTES_KEPT_SECONDS = 6 * HOUR
# Agents choose the labels of outcomes, and the all-time counts become metrics.
MOST_OUTCOMES, OTHER_OUTCOMES = 30, "(other)"
_FROZEN_SECONDS = 10


def count_batch(tx: Transaction, *, wait: bool = False) -> bool:
    """Returns whether there is more. Without `wait`, it leaves the work to whoever is at it."""
    guards.guard_transaction(tx, _FROZEN_SECONDS)
    lock = "FOR UPDATE" if wait else "FOR UPDATE SKIP LOCKED"
    awaited = tx.object(
        Horizon,
        f"SELECT horizon AS upto, writers FROM oncebox.tally_cursor {lock}",
    )
    if awaited is None:
        return False
    has_passed = horizons.has_passed(tx, awaited)  # This must be asked before the rows are read.
    batch, notes = next_batch(tx), uncounted_notes(tx)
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
    upcoming = horizons.horizon(tx) if has_passed else awaited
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
