"""Metrics that are read from the database at each scrape. Every process gives the same values."""

import asyncio
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from oncebox.errors import OnceboxError
from oncebox.shared import transactions
from oncebox.shared.database import DATABASE_ERRORS, Database, connect, find_url, require_schema
from oncebox.shared.transactions import Transaction
from oncebox_core import failover, stats, tenants
from oncebox_core.stats import KindHealth, Need, Sums
from oncebox_core.tenants import TenantQueue
from oncebox_dispatcher.telemetry import log_outage
from oncebox_service.settings import Settings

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
    "errored": ("errored", "Guarded calls whose tool gave its caller an error."),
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
    transactions.limit_statements(tx, _PATIENCE_SECONDS)
    require_schema(tx)
    oldest = stats.oldest_transaction(tx)
    yield GaugeMetricFamily(
        "oncebox_oldest_transaction_seconds",
        "Age of the oldest open transaction in the database. Claims slow down as it grows.",
        oldest.seconds if oldest else 0,
    )
    yield GaugeMetricFamily(
        "oncebox_rewound",
        "Whether kinds hold because the database may have gone back in time.",
        failover.is_rewound(tx),
    )
    kinds = stats.kind_health(tx)
    queues = tenants.queues(tx)
    yield from _operations([_of_sound_tenants(kind, queues) for kind in kinds])
    yield from _needs(stats.needs(tx), kinds)
    yield _tenants(queues, tenants.succeeding(tx))
    yield from _agents(stats.all_time(tx), [kind.name for kind in kinds])


def _of_sound_tenants(kind: KindHealth, queues: list[TenantQueue]) -> KindHealth:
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


def _needs(needs: list[Need], kinds: list[KindHealth]) -> Iterator[Metric]:
    counts: Counter[tuple[str | None, str]] = Counter()
    for need in needs:
        counts[need.kind, need.cause] += need.count
    family = GaugeMetricFamily(
        "oncebox_needs_a_person", "What needs a person now.", labels=("kind", "cause")
    )
    for (name, cause), count in counts.items():
        if name:
            family.add_metric([name, cause], count)
    yield family
    for name, cause in (("failing", "failing"), ("stuck", "stuck"), ("flagged_reports", "flagged")):
        family = GaugeMetricFamily(f"oncebox_{name}", f"Those that are {cause}.", labels=["kind"])
        for kind in kinds:  # A tenant's failures are counted as that tenant's.
            is_tenants = cause == "failing" and kind.per_tenant
            family.add_metric([kind.name], 0 if is_tenants else counts[kind.name, cause])
        yield family


def _tenants(queues: list[TenantQueue], succeeding: dict[str, int]) -> Metric:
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
    for kind in kinds:
        for state, waiting in kind.backlog.items():
            backlog.add_metric([kind.name, state], waiting.count)
            age.add_metric([kind.name, state], waiting.oldest_seconds)
        due.add_metric([kind.name], kind.due)
        paused.add_metric([kind.name], kind.removed or kind.paused_by is not None)
        breaker.add_metric([kind.name], kind.is_breaker_open)
        if not kind.removed:
            lacking.add_metric([kind.name], kind.lacks_secret)
        if kind.needs_dispatcher and not kind.removed:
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


_STUCK_SECONDS = 10


@contextmanager
def serve_probes(
    is_ready: Callable[[], bool], settings: Settings, counted: Collector
) -> Iterator[None]:
    """/healthz asks only whether the event loop turns. A restart would not mend the database."""
    if settings.metrics_port is None:
        yield
        return
    loop = asyncio.get_running_loop()
    metrics = CollectorRegistry()
    metrics.register(counted)
    metrics.register(OutboxCollector(find_url(settings.database_url)))

    def is_alive() -> bool:
        turned = threading.Event()
        loop.call_soon_threadsafe(turned.set)
        return turned.wait(_STUCK_SECONDS)

    class Handler(MetricsHandler):
        registry = metrics

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            probe = {"/healthz": is_alive, "/readyz": is_ready}.get(path)
            if path == "/metrics":
                super().do_GET()
            else:
                self.send_response(404 if probe is None else 200 if probe() else 503)
                self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            """A scraper that has hung up is not worth a traceback."""
            if not isinstance(sys.exception(), ConnectionError):
                super().handle_error(request, client_address)

    try:
        server = Server((settings.host, settings.metrics_port), Handler)
    except OSError as error:
        raise cannot_listen(settings.host, settings.metrics_port, "--metrics-port", error) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def cannot_listen(host: str, port: int, flag: str, error: OSError) -> OnceboxError:
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return OnceboxError(f"Cannot listen on {host}:{port}: {cause}. Choose another with {flag}.")
