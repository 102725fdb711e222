"""What the history and the notes say of a run."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from oncebox._postgres.transactions import Transaction
from oncebox.models import HistoryEntry
from oncebox_core.store.access.confinement import the_tenant

MAX_TRACE_ROWS = 10_000
_OF_RUN = f"WHERE run_id = :run_id AND {{}} = :tenant ORDER BY id LIMIT {MAX_TRACE_ROWS}"
# This sums up the run in the outer columns `run.id` and `run.tenant`. An effect's `run.cost` is the
# run's cost so far, so the highest counts, while each note's cost is added. A run is complete if it has
# effects of its own, not only repeats, and all of those are done or were refusals that it corrected.
STANDING = f"""
    SELECT least(links.began, notes.began) AS began,
           coalesce(links.workflow, notes.workflow) AS workflow,
           coalesce(links.cost, 0) + coalesce(notes.cost, 0) AS cost,
           links.is_complete IS TRUE AS is_complete
    FROM (SELECT min(h.at) AS began, max((claims ->> 'cost')::numeric) AS cost,
                 (array_agg(claims ->> 'workflow' ORDER BY h.id)
                      FILTER (WHERE claims ->> 'workflow' <> ''))[1] AS workflow,
                 bool_and(e.state = 'done')
                     FILTER (WHERE i.run ->> 'id' = run.id AND e.followed_by IS NULL) AS is_complete
          FROM (SELECT * FROM oncebox.history WHERE run_id = run.id AND run_tenant = run.tenant
                LIMIT {MAX_TRACE_ROWS}) h
          JOIN oncebox.intent i ON i.id = h.effect_id JOIN oncebox.effect e ON e.id = i.id,
          LATERAL (SELECT CASE WHEN h.detail -> 'run' ->> 'id' = run.id THEN h.detail -> 'run'
                               WHEN i.run ->> 'id' = run.id THEN i.run END AS claims) said) links,
         (SELECT min(at) AS began, sum((note ->> 'cost')::numeric) AS cost,
                 (array_agg(note ->> 'workflow' ORDER BY id)
                      FILTER (WHERE note ->> 'workflow' <> ''))[1] AS workflow
          FROM oncebox.run_note WHERE run_id = run.id AND tenant = run.tenant) notes"""


@dataclass(frozen=True, slots=True)
class RunNote:
    at: datetime
    actor: str
    note: dict[str, Any]


@dataclass(frozen=True, slots=True)
class RunStanding:
    workflow: str | None
    cost: Decimal


def history_of(tx: Transaction, run_id: str) -> list[HistoryEntry]:
    sql = f"SELECT * FROM oncebox.history {_OF_RUN.format('run_tenant')}"
    return tx.objects(HistoryEntry, sql, run_id=run_id, tenant=the_tenant(tx))


def notes_of(tx: Transaction, run_id: str) -> list[RunNote]:
    sql = f"SELECT * FROM oncebox.run_note {_OF_RUN.format('tenant')}"
    return tx.objects(RunNote, sql, run_id=run_id, tenant=the_tenant(tx))


def standing_of(tx: Transaction, run_id: str) -> RunStanding:
    (standing,) = tx.objects(
        RunStanding,
        f"""SELECT workflow, cost::text
            FROM (SELECT CAST(:run_id AS text) AS id, CAST(:tenant AS text) AS tenant) run,
            LATERAL ({STANDING}) standing""",
        tenant=the_tenant(tx),
        run_id=run_id,
    )
    return standing
