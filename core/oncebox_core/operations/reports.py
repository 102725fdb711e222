"""The six measures by which to judge an agent."""

import time
from dataclasses import dataclass
from datetime import datetime

from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.access import confinement
from oncebox_core.store.kinds import require_kind
from oncebox_core.store.stats import tally
from oncebox_core.store.stats.measures import epoch_moment, epoch_now, sums_since

_MOST_LISTED = 50


@dataclass(frozen=True, slots=True)
class Rate:
    """`rate` is None while there is nothing to divide by."""

    rate: float | None
    count: int
    of: int


@dataclass(frozen=True, slots=True)
class Duplicates:
    """`reworded` are among the `absorbed`. The other two are not."""

    absorbed: int
    reworded: int
    conflicts: int
    possible_duplicates: int


@dataclass(frozen=True, slots=True)
class Cost:
    """What all runs cost, reruns and failures too, for each run that got its effects done."""

    workflow: str | None
    cost_per_complete_workflow: float | None
    cost: float
    complete: int
    runs: int


@dataclass(frozen=True, slots=True)
class BusinessOutcome:
    outcome: str
    count: int
    value: float


@dataclass(frozen=True, slots=True)
class Report:
    """Runs belong to no kind, so a report on some kinds has no cost and no outcomes."""

    since: datetime
    human_intervention: Rate
    rejection: Rate
    first_attempt_success: Rate
    duplicates: Duplicates
    cost: Cost | None
    workflows: list[Cost]
    business_outcomes: list[BusinessOutcome]
    is_up_to_date: bool
    business_outcome_count: int  # This also counts the rarest labels, which are not listed.


def report(
    tx: Transaction,
    since: datetime,
    kinds: tuple[str, ...] | None = None,
    *,
    is_up_to_date: bool = True,
) -> Report:
    """`since` is rounded down: to its minute if that is recent, else to its hour."""
    for kind in kinds or ():
        require_kind(tx, kind)
    is_recent = epoch_now(tx) - since.timestamp() <= tally.MINUTES_KEPT_SECONDS
    span = tally.MINUTE if is_recent else tally.HOUR
    since = epoch_moment(since.timestamp() // span * span)
    sums = sums_since(tx, span, since, kinds)

    def total(measure: str) -> int:
        return int(sum(sums[measure].values()))

    def rate(measure: str, of: str) -> Rate:
        return Rate(total(measure) / total(of) if total(of) else None, total(measure), total(of))

    def cost(workflow: str | None) -> Cost:
        spent, complete, runs = (
            sum(value for label, value in sums[measure].items() if workflow in (None, label))
            for measure in ("cost", "complete", "run")
        )
        each = float(spent / complete) if complete else None
        return Cost(workflow, each, float(spent), int(complete), int(runs))

    def commonest(measure: str) -> list[str]:
        counts = sums[measure]
        return sorted(filter(counts.get, counts), key=lambda at: (-counts[at], at))[:_MOST_LISTED]

    return Report(
        since,
        rate("needed_a_person", "recorded"),
        rate("ever_rejected", "recorded"),
        rate("first_attempt_confirmed", "first_attempt"),
        Duplicates(*map(total, ("duplicate", "reworded", "conflict", "possible_duplicate"))),
        cost(None) if kinds is None else None,
        [cost(workflow) for workflow in commonest("run")],
        [
            BusinessOutcome(name, int(sums["outcome"][name]), float(sums["outcome_value"][name]))
            for name in commonest("outcome")
        ],
        is_up_to_date,
        total("outcome"),
    )


def fresh_report(
    database: Database, since: datetime, kinds: tuple[str, ...] | None, patience_seconds: float
) -> Report:
    """Dispatchers keep the tally a few seconds behind. After an upgrade it may be far behind."""
    deadline = time.monotonic() + patience_seconds
    while (
        is_behind := confinement.unscoped(database).run(tally.count_batch, wait=True)
    ) and time.monotonic() < deadline:
        pass
    return database.run(report, since, kinds, is_up_to_date=not is_behind)
