"""What the history and the notes say of a run."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from oncebox._postgres.transactions import Transaction
from oncebox.models import HistoryEntry

MAX_TRACE_ROWS = 10_000
_OF_RUN = f"WHERE run_id = :run_id ORDER BY id LIMIT {MAX_TRACE_ROWS}"
# This sums up the run whose id is in the outer column `run.id`. An effect's `run.cost` is the
# run's cost so far, so the highest counts, while each note's cost is added.
# A run is complete if it has effects of its own, not only repeats, and all of those are done.
STANDING = f"""
    SELECT least(links.began, notes.began) AS began,
           coalesce(links.workflow, notes.workflow) AS workflow,
           coalesce(links.cost, 0) + coalesce(notes.cost, 0) AS cost,
           links.is_complete IS TRUE AS is_complete
    FROM (SELECT min(h.at) AS began, max((claims ->> 'cost')::numeric) AS cost,
                 (array_agg(claims ->> 'workflow' ORDER BY h.id)
                      FILTER (WHERE claims ->> 'workflow' <> ''))[1] AS workflow,
                 bool_and(e.state = 'done') FILTER (WHERE i.run ->> 'id' = run.id) AS is_complete
          FROM (SELECT * FROM oncebox.history WHERE run_id = run.id LIMIT {MAX_TRACE_ROWS}) h
          JOIN oncebox.intent i ON i.id = h.effect_id JOIN oncebox.effect e ON e.id = i.id,
          LATERAL (SELECT CASE WHEN h.detail -> 'run' ->> 'id' = run.id THEN h.detail -> 'run'
                               WHEN i.run ->> 'id' = run.id THEN i.run END AS claims) said) links,
         (SELECT min(at) AS began, sum((note ->> 'cost')::numeric) AS cost,
                 (array_agg(note ->> 'workflow' ORDER BY id)
                      FILTER (WHERE note ->> 'workflow' <> ''))[1] AS workflow
          FROM oncebox.run_note WHERE run_id = run.id) notes"""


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
    return tx.objects(HistoryEntry, f"SELECT * FROM oncebox.history {_OF_RUN}", run_id=run_id)


def notes_of(tx: Transaction, run_id: str) -> list[RunNote]:
    return tx.objects(RunNote, f"SELECT * FROM oncebox.run_note {_OF_RUN}", run_id=run_id)


def standing_of(tx: Transaction, run_id: str) -> RunStanding:
    (standing,) = tx.objects(
        RunStanding,
        f"""SELECT workflow, cost::text
            FROM (SELECT CAST(:run_id AS text) AS id) run, LATERAL ({STANDING}) standing""",
        run_id=run_id,
    )
    return standing
