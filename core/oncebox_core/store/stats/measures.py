"""Sums over the tally, and the flow of effects through time."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

from oncebox._postgres.transactions import Transaction
from oncebox_core.store.stats import tally

_NOT_BY_KIND = "('run', 'complete', 'cost', 'outcome', 'outcome_value')"
_OF_KINDS = f"""(CAST(:kinds AS text[]) IS NULL
                 OR label = ANY (CAST(:kinds AS text[])) AND measure NOT IN {_NOT_BY_KIND})"""

Sums = dict[str, dict[str, Decimal]]  # The keys are the measure and then the label.


@dataclass(frozen=True, slots=True)
class _Sum:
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


@dataclass(frozen=True, slots=True)
class Step:
    """What ended within a step of time, and what was unfinished at its end.

    `peak` is the most that was unfinished in it. For some kinds or tenants alone, it is an upper bound.
    """

    start: datetime
    done: int
    not_done: int
    backlog: int
    peak: int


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
              AND measure IN ('opened', 'closed', 'done', 'peak') AND {_OF_KINDS} GROUP BY 1, 3""",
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
        peak = max(before, backlog, sums[str(place)].get("peak", before + opened))
        start = epoch_moment(first + place * seconds)
        found.append(Step(start, int(done), int(closed - done), int(backlog), int(peak)))
        backlog = before
    return found[::-1]
