"""Metrics that are read from the database at each scrape. Every process gives the same values."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from oncebox._postgres.database import DATABASE_ERRORS, Database, connect
from oncebox._postgres.revision import require_schema
from oncebox._postgres.transactions import Transaction
from oncebox.errors import OnceboxError
from oncebox_core.store import guards
from oncebox_core.store.effects import provider_reports
from oncebox_core.store.rewinds import gaps
from oncebox_core.store.stats import health, measures, server, tenants
from oncebox_core.store.stats.health import KindHealth
from oncebox_core.store.stats.measures import Sums
from oncebox_core.store.stats.tenants import Queue
from oncebox_dispatcher.telemetry.logs import log_outage

_PATIENCE_SECONDS = 5
_BY_KIND = {
    "recorded": ("recorded", "Effects recorded."),
    "needed_a_person": (
        "needed_a_person",
        "Effects sent to review, resolved, retried or cancelled.",
    ),
    "ever_rejected": ("rejected", "Effects rejected at least once, by the gate or a person."),
    "first_attempt": ("first_attempts", "First attempts that have ended."),
    "first_attempt_confirmed": ("first_attempts_confirmed", "First attempts that were confirmed."),
    "duplicate": ("duplicates_absorbed", "Repeats that were absorbed."),
    "reworded": ("reworded_repeats", "Absorbed repeats that differed in a may_differ field."),
    "conflict": ("conflicts", "Calls that were refused or stopped beside an effect of the kind."),
    "stopped": ("stopped_calls", "A model's calls that were stopped, since they may be repeats."),
    "possible_duplicate": ("possible_duplicates", "Late reports of what was declared not sent."),
}


class OutboxCollector(Collector):
    def __init__(self, database_url: str) -> None:
        self._database = Database(connect(database_url, 1), _PATIENCE_SECONDS + 1)

    def describe(self) -> list[Metric]:
        """Without this method, registering the collector would run a scrape."""
        return []

    def collect(self) -> list[Metric]:
        try:
            found = self._database.run(lambda tx: list(read_metrics(tx)))
        except (*DATABASE_ERRORS, OnceboxError) as error:
            log_outage("metrics", error)
            found = []
        return [
            GaugeMetricFamily("oncebox_database_up", "Whether this scrape read it.", bool(found)),
            *found,
        ]


def read_metrics(tx: Transaction) -> Iterator[Metric]:
    guards.limit_statements(tx, _PATIENCE_SECONDS)
    require_schema(tx)
    oldest = server.oldest_transaction(tx)
    yield GaugeMetricFamily(
        "oncebox_oldest_transaction_seconds",
        "Age of the oldest open transaction in the database. Claims slow down as it grows.",
        oldest.seconds if oldest else 0,
    )
    yield GaugeMetricFamily(
        "oncebox_rewound",
        "Whether kinds hold because the database may have gone back in time.",
        gaps.is_rewound(tx),
    )
    kinds = health.kinds(tx)
    queues = tenants.queues(tx)
    yield from _operations([_of_sound_tenants(kind, queues) for kind in kinds])
    yield _flagged(
        provider_reports.flagged_by_kind(tx, None, datetime.now(UTC) - timedelta(hours=1)), kinds
    )
    yield _tenants(queues, tenants.succeeding(tx))
    yield from _agents(measures.all_time(tx), [kind.name for kind in kinds])


def _of_sound_tenants(kind: KindHealth, queues: list[Queue]) -> KindHealth:
    """A paused or failing tenant's effects must not make its kind look stuck, or call for more workers."""
    if not kind.per_tenant:
        return kind
    own = [each for each in queues if each.kind == kind.name]
    failing = {each.tenant for each in own if each.is_failing}
    sound = [each for each in own if not (each.is_paused or each.tenant in failing)]
    backlog = dict(kind.backlog)
    for state in ("proposed", "ready"):
        oldest = max((each.oldest_seconds for each in sound if each.state == state), default=0)
        backlog[state] = replace(backlog[state], oldest_seconds=oldest)
    due = sum(each.due for each in sound if each.state in ("proposed", "ready"))
    return replace(kind, backlog=backlog, due=min(kind.due, due))


def _flagged(counts: dict[str, int], kinds: list[KindHealth]) -> Metric:
    family = GaugeMetricFamily(
        "oncebox_flagged_reports",
        "Providers' reports that were flagged in the last hour.",
        labels=["kind"],
    )
    for kind in kinds:
        family.add_metric([kind.name], counts.get(kind.name, 0))
    return family


def _tenants(queues: list[Queue], succeeding: dict[str, int]) -> Metric:
    """Tenants are counted and never named, so the number of series does not grow with theirs."""
    family = GaugeMetricFamily(
        "oncebox_tenants", "Tenants of the kind, by how they stand.", labels=("kind", "condition")
    )
    for kind, count in succeeding.items():
        own = [each for each in queues if each.kind == kind]
        family.add_metric([kind, "succeeding"], count)
        family.add_metric(
            [kind, "failing"], len({q.tenant for q in own if q.is_failing and not q.is_paused})
        )
        family.add_metric(
            [kind, "held"], len({q.tenant for q in own if q.held and not q.is_paused})
        )
        family.add_metric([kind, "paused"], len({q.tenant for q in own if q.is_paused}))
    return family


def _operations(kinds: list[KindHealth]) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        families.append(GaugeMetricFamily(f"oncebox_{name}", meaning, labels=("kind", *labels)))
        return families[-1]

    families: list[GaugeMetricFamily] = []
    backlog = gauge("backlog", "Unfinished effects.", "state")
    age = gauge("oldest_age_seconds", "How long the oldest has waited.", "state")
    due = gauge("due", "Effects that a dispatcher could take now.")
    paused = gauge("paused", "Whether the kind is paused or removed.")
    breaker = gauge("breaker_open", "Whether the kind's breaker is open.")
    dispatchers = gauge("dispatchers", "Live dispatcher processes that serve the kind.")
    lacking = gauge(
        "secret_missing", "Whether a live dispatcher lacks a secret that the kind needs."
    )
    window = gauge("key_window_seconds", "The least time left to repeat an unknown outcome safely.")
    failing = gauge("failing", "Unfinished effects that have been tried three times or more.")
    stuck = gauge(
        "stuck", "Effects that wait for one which has failed, or was rejected or cancelled."
    )
    for kind in kinds:
        failing.add_metric([kind.name], kind.failing)
        stuck.add_metric([kind.name], kind.stuck)
        for state, waiting in kind.backlog.items():
            backlog.add_metric([kind.name, state], waiting.count)
            age.add_metric([kind.name, state], waiting.oldest_seconds)
        due.add_metric([kind.name], kind.due)
        paused.add_metric([kind.name], kind.removed or kind.paused_by is not None)
        breaker.add_metric([kind.name], kind.is_breaker_open)
        if not kind.removed:
            lacking.add_metric([kind.name], kind.lacks_secret)
            dispatchers.add_metric([kind.name], kind.dispatchers)
        if kind.window_seconds is not None:
            window.add_metric([kind.name], kind.window_seconds)
    yield from families


def _agents(sums: Sums, kinds: list[str]) -> Iterator[Metric]:
    for measure, (name, meaning) in _BY_KIND.items():
        counter = CounterMetricFamily(f"oncebox_{name}", meaning, labels=["kind"])
        for kind in kinds:
            counter.add_metric([kind], float(sums[measure].get(kind, 0)))
        yield counter
    # These are gauges, since they can fall: a run may record more, and an amount may be negative.
    for name, measure, meaning in (
        ("run_cost", "cost", "What all runs have cost."),
        ("complete_workflows", "complete", "Runs whose effects are all done."),
    ):
        yield GaugeMetricFamily(f"oncebox_{name}", meaning, float(sums[measure].get("", 0)))
    outcomes = CounterMetricFamily(
        "oncebox_business_outcomes", "Outcomes reported in notes.", labels=["outcome"]
    )
    values = GaugeMetricFamily("oncebox_business_value", "What they are worth.", labels=["outcome"])
    for outcome, count in sums["outcome"].items():
        outcomes.add_metric([outcome], float(count))
        values.add_metric([outcome], float(sums["outcome_value"][outcome]))
    yield from (outcomes, values)
