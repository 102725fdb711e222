"""The overview, with pause and resume."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from fastapi import Response

from oncebox._postgres.transactions import Transaction
from oncebox.errors import WrongState
from oncebox.states import State
from oncebox_core.operations import pausing
from oncebox_core.operations.orders import Order
from oncebox_core.operations.reports import fresh_report
from oncebox_core.store import kinds
from oncebox_core.store.access.confinement import the_tenant
from oncebox_core.store.effects import provider_reports, search
from oncebox_core.store.effects.search import Filter
from oncebox_core.store.stats import health, measures, tenants
from oncebox_service.api.requests import backend_of
from oncebox_service.console import charts
from oncebox_service.console.pages import Context, Form, SignedIn, page_router
from oncebox_service.console.templating import MOST_COUNTED
from oncebox_service.presenting import scorecard

router = page_router()


@dataclass(frozen=True, slots=True)
class Period:
    name: str
    steps: int
    step_seconds: int
    step_name: str


PERIODS = {
    "1h": Period("1 hour", 60, 60, "minute"),
    "24h": Period("24 hours", 24, 3600, "hour"),
    "7d": Period("7 days", 28, 6 * 3600, "6 hours"),
}


@router.get("/")
async def overview(visit: SignedIn, period: Literal["1h", "24h", "7d"] = "24h") -> Response:
    chosen, seen = PERIODS[period], visit.caller.kinds
    since = datetime.now(UTC) - timedelta(seconds=chosen.steps * chosen.step_seconds)
    report = await backend_of(visit.request).with_database(fresh_report, since, seen, 0)

    def read(tx: Transaction) -> Context:
        flow = measures.flow(tx, chosen.steps, chosen.step_seconds, seen)
        standings = tenants.standings(tx, seen) if tx.tenants else tenants.troubled(tx, seen)
        return {
            "troubled": [each for each in standings if each.held or each.failing],
            "own": standings[0] if len(tx.tenants or ()) == len(standings) == 1 else None,
            "may_pause": len(tx.tenants or ()) <= 1,
            "period": period,
            "periods": PERIODS,
            "report": report,
            "scores": scorecard.scores(report),
            "failed": search.count(
                tx,
                Filter(seen, (State.FAILED,), ended_since=since, is_dismissed=False),
                MOST_COUNTED,
            ),
            "flagged": sum(provider_reports.flagged_by_kind(tx, seen, since).values()),
            "throughput": charts.throughput(flow),
            "backlog": charts.backlog(flow),
            "kinds": [
                kind
                for kind in health.kinds(tx, MOST_COUNTED)
                if visit.caller.sees(kind.name) and (kind.unfinished or not kind.removed)
            ],
        }

    return await visit.page("overview", read)


def switch_or_say_why(tx: Transaction, verb: str, kind: str | None, order: Order) -> None:
    """A second click is let through. Someone else's earlier order is not passed off as this one."""
    if (pausing.pause if verb == "pause" else pausing.resume)(tx, kind, order):
        return
    last = kinds.last_switch(tx, kind, the_tenant(tx))
    if last and (last.actor, last.reason) != (order.actor, order.reason):
        first = Order(last.actor, last.reason).says(f"It was already {last.event}")
        raise WrongState(f"{first} Nothing of yours was saved.")


@router.post("/kinds/{kind}/{verb}")
async def switch(
    visit: SignedIn, form: Form, kind: str, verb: Literal["pause", "resume"]
) -> Response:
    visit.caller.require_right(verb)
    visit.caller.require_kind(kind)
    order = Order(visit.caller.actor, form.get("reason", "").strip() or None)
    await backend_of(visit.request).run(switch_or_say_why, verb, kind, order)
    return visit.go_to("/#kinds")
