"""The overview, with pause and resume."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from fastapi import Query, Response
from msgspec import Struct

from oncebox.errors import WrongState
from oncebox.shared.transactions import Transaction
from oncebox_core import observations, reports, stats, tenants
from oncebox_core.interventions import Order
from oncebox_core.stats import Step, measure_afresh
from oncebox_service import presenting
from oncebox_service.api.requests import backend_of
from oncebox_service.console import pages
from oncebox_service.console.pages import Form, PageValues, SignedIn

router = pages.page_router()


class Period(Struct, frozen=True):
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
    report = await backend_of(visit.request).with_database(measure_afresh, since, seen, 0)

    def read(tx: Transaction) -> PageValues:
        flow = stats.flow(tx, chosen.steps, chosen.step_seconds, seen)
        standings = tenants.standings(tx, seen) if len(tx.tenants or ()) == 1 else []
        return {
            "own": standings[0] if standings else None,
            "may_pause": len(tx.tenants or ()) <= 1,
            "period": period,
            "periods": PERIODS,
            "report": report,
            "scores": presenting.scores(report),
            "unapplied": reports.count_unapplied(tx, seen),
            "throughput": throughput(flow),
            "backlog": backlog(flow),
            "kinds": [
                kind
                for kind in stats.kind_health(tx, pages.MOST_COUNTED)
                if visit.caller.sees(kind.name) and (kind.unfinished or not kind.removed)
            ],
        }

    return await visit.page("overview", read)


def switch_or_say_why(
    tx: Transaction, verb: str, kind: str | None, actor: str, form: dict[str, str]
) -> None:
    """Pause or resume. A second click succeeds, but it never undoes what someone has done since."""
    order, last = (
        Order(actor, form.get("reason", "").strip() or None),
        tenants.last_switch(tx, kind),
    )
    shown = pages.shown_at(form)
    if last and shown and last.at.timestamp() > shown and not last.event.startswith(verb):
        since = Order(last.actor, last.reason).says(
            f"Since that page was shown, it was {last.event}"
        )
        raise WrongState(f"{since} It stays so. Look again before you {verb} it.")
    if (tenants.pause if verb == "pause" else tenants.resume)(tx, kind, order):
        return
    last = tenants.last_switch(tx, kind)
    if last and (last.actor, last.reason) != (order.actor, order.reason):
        first = Order(last.actor, last.reason).says(f"It was already {last.event}")
        raise WrongState(f"{first} Nothing of yours was saved.")


@router.post("/kinds/{kind}/{verb}")
async def switch(
    visit: SignedIn, form: Form, kind: str, verb: Literal["pause", "resume"]
) -> Response:
    visit.caller.require_right(verb)
    visit.caller.require_kind(kind)
    await backend_of(visit.request).run(switch_or_say_why, verb, kind, visit.caller.actor, form)
    return visit.go_to("/#kinds")


class Bar(Struct, frozen=True):
    """`parts` stack from the bottom, each with its style and its count."""

    start: datetime
    parts: list[tuple[str, int]]
    told: str


class Chart(Struct, frozen=True):
    bars: list[Bar]
    told: str

    @property
    def top(self) -> int:
        """A round number that no bar exceeds, and whose half is whole."""
        highest = max(sum(count for _, count in bar.parts) for bar in self.bars)
        rounds = (lead * 10**power for power in range(20) for lead in (2, 4, 6, 10))
        return int(next(each for each in rounds if each >= highest))


def throughput(flow: list[Step]) -> Chart:
    def told(done: int, not_done: int) -> str:
        return f"{done:,} done, {not_done:,} failed, errored, rejected or cancelled"

    bars = [
        Bar(
            step.start,
            [("done", step.done), ("failed", step.not_done)],
            told(step.done, step.not_done),
        )
        for step in flow
    ]
    return Chart(bars, told(sum(step.done for step in flow), sum(step.not_done for step in flow)))


def backlog(flow: list[Step]) -> Chart:
    def bar(step: Step) -> Bar:
        if step.peak is None:
            return Bar(
                step.start, [("open", step.backlog)], f"{step.backlog:,} unfinished at its end"
            )
        return Bar(step.start, [("open", step.peak)], f"at most {step.peak:,} unfinished")

    peaks = [step.peak for step in flow if step.peak is not None]
    most = f", at most {max(peaks):,}" if peaks else ". Each bar is as it stood at its end"
    return Chart([bar(step) for step in flow], f"{flow[-1].backlog:,} unfinished now{most}")


@router.get("/observed")
async def observed(visit: SignedIn, days: Annotated[int, Query(ge=1, le=3650)] = 7) -> Response:
    since = datetime.now(UTC) - timedelta(days=days)

    def read(tx: Transaction) -> PageValues:
        found = observations.report(tx, since, visit.caller.kinds)
        return {"observed": found, "days": days, "tell_observed": presenting.tell_observed}

    return await visit.page("observed", read)


_PAGE_SIZE = 100


@router.get("/tenants")
async def list_tenants(visit: SignedIn, page: Annotated[int, Query(ge=1)] = 1) -> Response:
    def read(tx: Transaction) -> PageValues:
        found, first = tenants.standings(tx, visit.caller.kinds), (page - 1) * _PAGE_SIZE
        return {
            "tenants": found[first : first + _PAGE_SIZE],
            "total": len(found),
            "next_page": page + 1 if found[first + _PAGE_SIZE :] else None,
        }

    return await visit.page("tenants", read)


@router.post("/tenants/{tenant}/{verb}")
async def switch_tenant(visit: SignedIn, form: Form, verb: Literal["pause", "resume"]) -> Response:
    visit.caller.require_right(verb)
    visit.caller.require_every_kind()
    await backend_of(visit.request).run(switch_or_say_why, verb, None, visit.caller.actor, form)
    return pages.go_to("/tenants")
