"""What notes and runs count as: outcomes, costs and complete workflows."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, decode, id_array
from oncebox_core.scoping import scoped
from oncebox_core.store.audit import runs
from oncebox_core.store.stats.history_counts import BATCH, Count


@dataclass(frozen=True, slots=True)
class Note:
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


@dataclass(frozen=True, slots=True)
class _RunShare:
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
                     LATERAL ({runs.STANDING}) standing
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
        for measure, amount in (("run", 1), ("complete", share.is_complete), ("cost", share.cost)):
            yield (
                named[share.run_id]["tenant"],
                share.minute,
                measure,
                share.workflow,
                share.sign * amount,
            )
