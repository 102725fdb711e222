"""The routes by which effects are read, decided and reported on."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, Field

from oncebox import Effect, State
from oncebox.errors import Forbidden, InvalidInput
from oncebox.shared import reading, recording
from oncebox.shared.recording import Heard, ProviderReport
from oncebox.shared.tenants import checked_tenant
from oncebox.shared.transactions import Transaction, guard_order
from oncebox_core import approvals, audit, catalog, interventions, reports, tenants
from oncebox_core.access import Caller, Role
from oncebox_core.effects import search
from oncebox_core.effects.causes import CauseName
from oncebox_core.effects.search import MAX_PAGE, Filter, Page
from oncebox_core.interventions import Order
from oncebox_core.stats import Measures, measure_afresh
from oncebox_core.times import moment, time_zone
from oncebox_core.undo import Undone, kinds_of, undo_event
from oncebox_dispatcher.secrets import Secrets
from oncebox_service import presenting
from oncebox_service.api import requests, schemas
from oncebox_service.api.requests import Agent, Approver, Decider, Reader, Viewer
from oncebox_service.backend import Backend, as_seen_by, visible_effect

reading_router = APIRouter(prefix="/v1", tags=["Read"])


class Filters(schemas.Query):
    """The filters of a search. A misspelt one is refused, since ignoring it would match everything."""

    kind: list[str] = []
    state: list[State] = []
    key: str | None = None
    run_id: str | None = None
    conversation: str | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    about: str | None = Field(
        None, description="A provider's id, or the value of a bound or subject field."
    )
    need: CauseName | None = Field(None, description="Those that need a person for this cause.")
    time: Literal["recorded", "done"] = Field(
        "recorded", description="What `since` and `until` are of."
    )

    def filter(self, caller: Caller) -> Filter:
        return Filter(
            kinds=caller.narrow(self.kind),
            states=tuple(self.state) or None,
            key=self.key,
            run_id=self.run_id,
            conversation=self.conversation,
            since=self.since,
            until=self.until,
            about=self.about,
            need=self.need,
            by_done=self.time == "done",
            asked_by=caller.only_actor,
        )


class Download(Filters):
    zone: str | None = Field(None, description="The time zone of the times, such as Europe/Berlin.")


class Search(Filters):
    limit: int = Field(50, ge=1, le=MAX_PAGE)
    cursor: str | None = None


@reading_router.get("/effects", response_model=Page)
async def search_effects(
    request: Request, caller: Reader, query: Annotated[Search, Query()]
) -> Response:
    """Newest first. The last page's cursor goes on to whatever commits later."""
    wanted = query.filter(caller)

    def find(tx: Transaction) -> Page:
        if len(query.kind) == 1 and (query.key or query.conversation):
            reading.whose(tx, query.kind[0], request.state.tenant)  # This refuses a missing tenant.
        page = search.search(tx, wanted, query.limit, query.cursor)
        return replace(page, effects=[as_seen_by(caller, each) for each in page.effects])

    return await requests.answer(request, find)


@reading_router.get(
    "/effects.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}}
)
async def export_effects(
    request: Request, caller: Reader, query: Annotated[Download, Query()]
) -> Response:
    """Every effect that matches, oldest first, streamed as CSV."""
    return await requests.csv_response(
        requests.backend_of(request), query.filter(caller), time_zone(query.zone)
    )


@reading_router.get("/effects/{effect_id}", response_model=schemas.StoryAnswer)
async def get_effect(request: Request, caller: Reader, effect_id: int) -> Response:
    """One effect, with its history."""
    story = await requests.backend_of(request).run(
        lambda tx: presenting.read_story(
            tx, visible_effect(tx, caller, effect_id), caller.actor, caller.kinds
        )
    )
    own = [each for each in story.actions if caller.may(each.action, story.effect.tenant)]
    story = replace(story, actions=own)
    if caller.only_actor:  # The details of its history hold facts, and what lookups found.
        own_stops = [each for each in story.stopped_calls if each.actor == caller.actor]
        entries = [replace(each, detail=None) for each in story.history]
        story = replace(story, history=entries, stopped_calls=own_stops)
    return requests.json_response(story.as_json())


runs_router = APIRouter(prefix="/v1", tags=["Runs"])


@runs_router.post(
    "/runs/{run_id:path}/notes", status_code=204, openapi_extra=schemas.takes(schemas.Note)
)
async def add_note(request: Request, caller: Agent, run_id: str) -> Response:
    """Add tools used, a cost or a business outcome, at any later time. A repeat is kept once."""
    note = await requests.json_body(request, "note")
    await requests.backend_of(request).run(recording.add_note, run_id, note, caller.actor)
    return Response(status_code=204)


@runs_router.get("/runs/{run_id:path}")
async def get_run(request: Request, caller: Viewer, run_id: str) -> Response:
    """What the run intended, what ruled on it, and what came of it."""
    return await requests.answer(request, audit.trace, run_id, caller)


class Period(schemas.Query):
    since: str = Field("7d", description="A duration such as 24h, a date, or a moment.")
    kind: list[str] = []


@runs_router.get("/report", response_model=Measures)
async def report(request: Request, caller: Viewer, query: Annotated[Period, Query()]) -> Response:
    """The six measures by which to judge an agent."""
    since, kinds = moment("since", query.since, direction=-1), caller.narrow(query.kind)
    found = await requests.backend_of(request).with_database(
        measure_afresh, since, kinds, patience_seconds=5
    )
    return requests.json_response(found)


tenants_router = APIRouter(prefix="/v1/tenants", tags=["Tenants"])
_SWITCH: dict[str, Any] = {
    "response_model": schemas.TenantPauseAnswer,
    "openapi_extra": schemas.takes(schemas.Reasoned),
}


@tenants_router.get("", response_model=schemas.TenantsAnswer)
async def list_tenants(request: Request, caller: Viewer) -> Response:
    """Each tenant's backlog, doubts and breakers, with those in trouble first."""
    return requests.json_response(
        {"tenants": await requests.backend_of(request).run(tenants.standings, caller.kinds)}
    )


@tenants_router.post("/{tenant}/pause", name="pause", operation_id="pause_tenant", **_SWITCH)
async def pause_tenant(request: Request, caller: Decider, tenant: str) -> Response:
    """Stop sending all of a tenant's kinds."""
    return await _switch_tenant(request, caller, tenant, paused=True)


@tenants_router.post("/{tenant}/resume", name="resume", operation_id="resume_tenant", **_SWITCH)
async def resume_tenant(request: Request, caller: Decider, tenant: str) -> Response:
    """Send all of a tenant's kinds again."""
    return await _switch_tenant(request, caller, tenant, paused=False)


async def _switch_tenant(
    request: Request, caller: Caller, tenant: str, *, paused: bool
) -> Response:
    caller.require_every_kind()
    order = (await requests.model_body(request, schemas.Reasoned)).order(caller.actor)
    changed = await requests.backend_of(request).run(
        tenants.pause if paused else tenants.resume, None, order
    )
    return requests.json_response({"tenant": tenant, "paused": paused, "changed": changed})


deciding_router = APIRouter(prefix="/v1", tags=["Decide"])
Route = Callable[..., Awaitable[Response]]


def _on_effect(verb: str, body: type[schemas.Body]) -> Callable[[Route], Route]:
    path = f"/effects/{{effect_id}}/{verb}"
    return deciding_router.post(path, response_model=Effect, openapi_extra=schemas.takes(body))


async def _rule(
    request: Request,
    caller: Caller,
    effect_id: int,
    body: schemas.Ruling,
    operation: Callable[[Transaction, int, Order], Effect],
) -> Response:
    order = body.order(caller.actor)
    if isinstance(body, schemas.Deciding):
        order = _for_whom(caller, order, body.on_behalf_of)

    def rule(tx: Transaction) -> Effect:
        visible_effect(tx, caller, effect_id)
        return operation(tx, effect_id, order)

    return await requests.answer(request, rule)


def _for_whom(caller: Caller, order: Order, on_behalf_of: str | None) -> Order:
    if on_behalf_of is not None:
        caller.require(Role.DELEGATE)
        return replace(order, actor=f"delegate:{on_behalf_of}", through=caller.actor)
    if Role.APPROVER not in caller.roles:
        raise InvalidInput(
            "A delegate must say who decided, in on_behalf_of.", {"on_behalf_of": "is required"}
        )
    return order


@_on_effect("approve", schemas.Approving)
async def approve(request: Request, caller: Approver, effect_id: int) -> Response:
    """Approve an effect. Its checks run again, on fresh facts, before it is sent."""
    body = await requests.model_body(request, schemas.Approving)
    if body.changes and body.on_behalf_of is not None:
        raise Forbidden("A delegate approves or rejects, and cannot correct. Leave `set` out.")
    operation = partial(approvals.approve, changes=body.changes)
    return await _rule(request, caller, effect_id, body, operation)


@_on_effect("reject", schemas.Deciding)
async def reject(request: Request, caller: Approver, effect_id: int) -> Response:
    """Reject an effect that awaits approval."""
    body = await requests.model_body(request, schemas.Deciding)
    return await _rule(request, caller, effect_id, body, approvals.reject)


@_on_effect("retry", schemas.Correction)
async def retry(request: Request, caller: Decider, effect_id: int) -> Response:
    """Try a failed effect again, under a new provider key."""
    body = await requests.model_body(request, schemas.Correction)
    operation = partial(interventions.retry, changes=body.changes)
    return await _rule(request, caller, effect_id, body, operation)


@_on_effect("dismiss", schemas.Ruling)
async def dismiss(request: Request, caller: Decider, effect_id: int) -> Response:
    """Say that a failure, a possible duplicate or a flagged report needs nothing more."""
    body = await requests.model_body(request, schemas.Ruling)
    return await _rule(request, caller, effect_id, body, interventions.dismiss)


@_on_effect("cancel", schemas.Ruling)
async def cancel(request: Request, caller: Decider, effect_id: int) -> Response:
    """Stop an effect that is waiting. If it may have been sent, it ends up in doubt."""
    body = await requests.model_body(request, schemas.Ruling)
    return await _rule(request, caller, effect_id, body, interventions.cancel)


@_on_effect("resolve", schemas.Resolving)
async def resolve(request: Request, caller: Decider, effect_id: int) -> Response:
    """Say what really happened to an effect in doubt."""
    body = await requests.model_body(request, schemas.Resolving)
    operation = partial(interventions.resolve, as_=body.resolution, result=body.result)
    return await _rule(request, caller, effect_id, body, operation)


def _on_kind(verb: str) -> Callable[[Route], Route]:
    extra = schemas.takes(schemas.Reasoned)
    return deciding_router.post(
        f"/kinds/{{kind}}/{verb}", response_model=schemas.PauseAnswer, openapi_extra=extra
    )


async def _switch(request: Request, caller: Caller, kind: str, *, paused: bool) -> Response:
    caller.require_kind(kind)
    order = (await requests.model_body(request, schemas.Reasoned)).order(caller.actor)
    changed = await requests.backend_of(request).run(
        tenants.pause if paused else tenants.resume, kind, order
    )
    return requests.json_response({"kind": kind, "paused": paused, "changed": changed})


@_on_kind("pause")
async def pause(request: Request, caller: Decider, kind: str) -> Response:
    """Stop sending a kind. Calls under way finish, and recording goes on."""
    return await _switch(request, caller, kind, paused=True)


@_on_kind("resume")
async def resume(request: Request, caller: Decider, kind: str) -> Response:
    """Send a paused kind again."""
    return await _switch(request, caller, kind, paused=False)


@deciding_router.post(
    "/events/{key:path}/undo", response_model=Undone, openapi_extra=schemas.takes(schemas.Reasoned)
)
async def undo(request: Request, caller: Decider, key: str) -> Response:
    """Cancel an event's unsent effects, and record the reversals of those that are done."""
    order = (await requests.model_body(request, schemas.Reasoned)).order(caller.actor)

    def undo_if_allowed(tx: Transaction) -> Undone:
        for kind in kinds_of(tx, key):
            caller.require_kind(kind)
        return undo_event(tx, key, order)

    return await requests.answer(request, undo_if_allowed)


reporting_router = APIRouter(prefix="/v1", tags=["Settle"])

MAX_WEBHOOK_KIB = 1024
_SIGNED: dict[str, Any] = {"response_model": schemas.HeardAnswer, "openapi_extra": {"security": []}}


@reporting_router.post(
    "/kinds/{kind}/settle",
    response_model=schemas.HeardAnswer,
    openapi_extra=schemas.takes(schemas.Settling),
)
async def settle(request: Request, caller: Decider, kind: str) -> Response:
    """Pass on a provider's report, which gives `reference` or `provider_key`."""
    caller.require_kind(kind)
    body = await requests.model_body(request, schemas.Settling)
    secrets = await requests.backend_of(request).run(_secrets_of, kind)
    result, reason = secrets.scrub_json(body.result), secrets.scrub_json(body.reason)
    report = ProviderReport(kind, body.reference, body.outcome, result, body.provider_key, reason)
    report = replace(report, occurred_at=body.occurred_at)
    return await _store(requests.backend_of(request), report, caller.actor)


@reporting_router.post("/webhooks/{name}", **_SIGNED)
async def webhook(request: Request, name: str) -> Response:
    """A provider's signed webhook, as the catalog describes it. It takes no token."""
    return await _receive(request, name, None)


@reporting_router.post("/webhooks/{name}/{tenant}", **_SIGNED)
async def tenants_webhook(request: Request, name: str, tenant: str) -> Response:
    """The same, signed by one tenant's own account."""
    return await _receive(request, name, checked_tenant(tenant))


@reporting_router.get("/reports", response_model=schemas.ReportsAnswer)
async def list_reports(request: Request, caller: Viewer) -> Response:
    """Up to 1,000 reports that settled nothing. Flagged ones come first."""
    found = await requests.backend_of(request).run(reports.unapplied, caller.kinds, MAX_PAGE)
    total = await requests.backend_of(request).run(reports.count_unapplied, caller.kinds)
    return requests.json_response({"reports": found, "total": total})


@reporting_router.post(
    "/reports/{report_id}/dismiss",
    name="dismiss",
    operation_id="dismiss_report",
    response_model=schemas.DismissalAnswer,
    openapi_extra=schemas.takes(schemas.Reasoned),
)
async def dismiss_report(request: Request, caller: Decider, report_id: str) -> Response:
    """Say that a flagged report needs nothing more."""
    order = (await requests.model_body(request, schemas.Reasoned)).order(caller.actor)
    backend = requests.backend_of(request)
    changed = await backend.run(interventions.dismiss_report, report_id, order, caller.kinds)
    return requests.json_response({"changed": changed})


def _secrets_of(tx: Transaction, kind: str) -> Secrets:
    """Those of the kind's secrets that this process has."""
    return Secrets.of(catalog.newest_kind(tx, catalog.require_kind(tx, kind)))


async def _receive(request: Request, name: str, tenant: str | None) -> Response:
    backend = requests.backend_for_signing_in(request)
    receiver = await backend.run(backend.webhooks.named, name)
    body = partial(requests.limited_body, request, MAX_WEBHOOK_KIB)
    if (report := await receiver.read(request.headers, body, tenant)) is None:
        return requests.json_response(
            {"outcome": "ignored", "id": None, "reason": "No rule matches it."}
        )
    return await _store(backend, report, f"webhook:{name}")


async def _store(backend: Backend, report: ProviderReport, actor: str) -> Response:
    def store(tx: Transaction) -> Heard:
        guard_order(tx)
        return recording.settle(tx, report, actor)

    return requests.json_response(await backend.run(store))


ROUTERS = (reading_router, deciding_router, reporting_router, runs_router, tenants_router)
