"""The six measures by which to judge an agent."""

import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

from msgspec import Struct

from oncebox.shared import tenants
from oncebox.shared.database import Database
from oncebox.shared.transactions import Transaction
from oncebox_core.catalog import require_kind
from oncebox_core.effects.search import Filter
from oncebox_core.stats import tally
from oncebox_core.stats.health import Need, needs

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
class Measures:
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
    needs: list[Need]  # These are of now, whatever the period, and of every caller.


def measure(
    tx: Transaction,
    since: datetime,
    kinds: tuple[str, ...] | None = None,
    *,
    is_up_to_date: bool = True,
    caller: str | None = None,
) -> Measures:
    """`since` is rounded down: to its minute if that is recent, else to its hour."""
    for kind in kinds or ():
        require_kind(tx, kind)
    is_recent = epoch_now(tx) - since.timestamp() <= tally.MINUTES_KEPT_SECONDS
    span = tally.MINUTE if is_recent else tally.HOUR
    since = epoch_moment(since.timestamp() // span * span)
    sums: Sums = defaultdict(dict) if caller else sums_since(tx, span, since, kinds)
    for *_, name, kind, count in (
        tally.count_afresh(tx, Filter(kinds, caller=caller), since) if caller else ()
    ):
        sums[name][kind] = sums[name].get(kind, Decimal()) + count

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

    return Measures(
        since,
        rate("needed_a_person", "recorded"),
        rate("ever_rejected", "recorded"),
        rate("first_attempt_confirmed", "first_attempt"),
        Duplicates(*map(total, ("duplicate", "reworded", "conflict", "possible_duplicate"))),
        cost(None) if kinds is None and not caller else None,
        [cost(workflow) for workflow in commonest("run")],
        [
            BusinessOutcome(name, int(sums["outcome"][name]), float(sums["outcome_value"][name]))
            for name in commonest("outcome")
        ],
        is_up_to_date,
        total("outcome"),
        needs(tx, kinds),
    )


def measure_afresh(
    database: Database, since: datetime, kinds: tuple[str, ...] | None, patience_seconds: float
) -> Measures:
    """Bring the tally up to date first. It is usually seconds behind, but after an upgrade far more."""
    deadline = time.monotonic() + patience_seconds
    while (
        is_behind := tenants.unscoped(database).run(tally.count_batch, wait=True)
    ) and time.monotonic() < deadline:
        pass
    return database.run(measure, since, kinds, is_up_to_date=not is_behind)


_NOT_BY_KIND = "('run', 'complete', 'cost', 'outcome', 'outcome_value')"
_OF_KINDS = f"""(CAST(:kinds AS text[]) IS NULL
                 OR label = ANY (CAST(:kinds AS text[])) AND measure NOT IN {_NOT_BY_KIND})"""

Sums = dict[str, dict[str, Decimal]]  # The keys are the measure and then the label.


class _Sum(Struct, frozen=True):
    measure: str
    label: str
    value: Decimal


def _tally(tx: Transaction) -> str:
    return "oncebox.tally" if tx.tenants is None else "oncebox.scoped_tally"


def sums_since(tx: Transaction, span: int, since: datetime, kinds: tuple[str, ...] | None) -> Sums:
    sums: Sums = defaultdict(dict)
    for row in tx.objects(
        _Sum,
        f"""SELECT measure, label, sum(value)::text AS value FROM {_tally(tx)}
            WHERE span = :span AND at >= :since AND {_OF_KINDS} GROUP BY 1, 2""",
        span=span,
        since=since,
        kinds=None if kinds is None else list(kinds),
    ):
        sums[row.measure][row.label] = row.value
    return sums


def all_time(tx: Transaction) -> Sums:
    return sums_since(tx, tally.ALL_TIME, epoch_moment(0), None)


def epoch_moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(max(0, seconds), UTC)


def epoch_now(tx: Transaction) -> float:
    return float(tx.value("SELECT date_part('epoch', now())"))


class Step(Struct, frozen=True):
    """What ended within a step of time, and what was unfinished at its end.

    An effect counts once, by its last ending. `peak` is the most that was unfinished in the step, which
    is known only for all kinds and tenants together.
    """

    start: datetime
    done: int
    not_done: int
    backlog: int
    peak: int | None


def flow(tx: Transaction, steps: int, seconds: int, kinds: tuple[str, ...] | None) -> list[Step]:
    """Returns the steps, oldest first. The last is the one under way."""
    first = (int(epoch_now(tx)) // seconds - steps + 1) * seconds
    sums: Sums = defaultdict(lambda: defaultdict(Decimal))
    for row in tx.objects(
        _Sum,
        f"""SELECT measure, (CASE measure WHEN 'peak' THEN max(value) ELSE sum(value) END)::text AS value,
                   CASE WHEN span > 0 THEN floor((date_part('epoch', at) - :first) / :seconds)::text
                        ELSE 'ever' END AS label
            FROM {_tally(tx)}
            WHERE (span = :span AND at >= to_timestamp(:first) OR span = {tally.ALL_TIME})
              AND measure IN ('opened', 'closed', 'done', 'peak', 'done_change', 'not_done_change')
              AND {_OF_KINDS} GROUP BY 1, 3""",
        first=first,
        seconds=seconds,
        span=tally.MINUTE if seconds < tally.HOUR else tally.HOUR,
        kinds=None if kinds is None else list(kinds),
    ):
        sums[row.label][row.measure] = row.value
    backlog, found = sums["ever"]["opened"] - sums["ever"]["closed"], []
    for place in reversed(range(steps)):
        opened, closed, done = (sums[str(place)][name] for name in ("opened", "closed", "done"))
        before = backlog - opened + closed
        is_whole, own = kinds is None and tx.tenants is None, sums[str(place)]
        peak = int(max(before, backlog, own["peak"])) if is_whole else None
        ended = int(done + own["done_change"]), int(closed - done + own["not_done_change"])
        start = epoch_moment(first + place * seconds)
        found.append(Step(start, *ended, int(backlog), peak))
        backlog = before
    return found[::-1]
