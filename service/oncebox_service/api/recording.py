"""Routes for agents: tools, decisions and guards."""

from dataclasses import replace
from datetime import datetime

from fastapi import APIRouter, Request, Response
from pydantic import AwareDatetime

from oncebox import Decision, Effect, Forbidden, Intent, InvalidInput, NotFound
from oncebox.shared import reading, recording
from oncebox.shared.bindings import BoundKind
from oncebox.shared.claims import ClaimTerms, Ending
from oncebox.shared.limits import checked_event_key, checked_json, checked_name, storable
from oncebox.shared.models import DEFAULT_DECISION, KindInfo, StoppedIntent, as_dict
from oncebox.shared.reading import is_own
from oncebox.shared.recording import PlannedCall
from oncebox.shared.replies import cut, plain
from oncebox.shared.transactions import Transaction, run_bridged
from oncebox_core.access import Caller
from oncebox_core.effects import search
from oncebox_service.api import requests, schemas
from oncebox_service.api.requests import MAX_BODY_KIB, Agent, Reader, backend_of, json_response
from oncebox_service.backend import as_seen_by

router = APIRouter(prefix="/v1", tags=["Record"])
_HEADERS = {
    "Idempotency-Key": "The input event's id, quoted or not.",
    "Prefer": f"wait=N waits up to N seconds, at most {requests.MAX_WAIT_SECONDS}, for the result.",
    "X-Agent-Run": "The run's id.",
    "X-Agent-Step": "The step within the run.",
    "X-Agent-Conversation": "The conversation that the event belongs to.",
    "X-Agent-Execution": "A fresh id for each pass of the agent over the event.",
    "X-Agent-Call-Id": "The model's id for this call. Sending it again gives the same answer.",
    "X-Agent-Name": "The agent's name, where two agents answer one event.",
    "X-Agent-Claims": "Any other fields of `run`, as JSON.",
}
_RECORD_EXTRA = {
    "parameters": [
        {
            "name": name,
            "in": "header",
            "description": description,
            "required": name == "Idempotency-Key",
            "schema": {"type": "string"},
        }
        for name, description in _HEADERS.items()
    ],
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": {"type": "object"}}},
    },
}


@router.post(
    "/tools/{kind}",
    status_code=201,
    response_model=schemas.ReceiptAnswer,
    responses={200: {"model": schemas.ReceiptAnswer, "description": "A duplicate"}},
    openapi_extra=_RECORD_EXTRA,
)
async def record(
    request: Request, caller: Agent, kind: str, run_at: AwareDatetime | None = None
) -> Response:
    """Record an effect. The body is its payload."""
    caller.require_kind(kind)
    for name in request.query_params.keys() - {"run_at", "tenant"}:
        raise InvalidInput(
            f"There is no query parameter {name}. Only run_at and tenant are known.",
            {name: "is unknown"},
        )
    key = requests.idempotency_key(request)
    if key is None:
        raise InvalidInput(
            "Send the input event's id, such as its order id, in the Idempotency-Key header.",
            {"Idempotency-Key": "is required"},
        )
    payload = await requests.json_body(request, "payload")
    run = requests.within_kinds(requests.run_claims(request), caller.kinds)
    caller.require_recordable(kind, run)
    intent = Intent(kind, payload, key, run, run_at, request.state.tenant)
    outbox = backend_of(request).outbox_for(caller, request.is_disconnected)
    receipt = await run_bridged(outbox.commit_and_wait, intent, requests.preferred_wait(request))
    status = 200 if receipt.outcome == "duplicate" else 201
    return json_response(receipt.as_json(), status, Location=f"/v1/effects/{receipt.id}")


@router.get("/tools/{kind}/effect", response_model=Effect)
async def get_standing(request: Request, caller: Reader, kind: str, key: str) -> Response:
    """The effect that stands for a key. If the first was refused, that is the one that followed it."""
    outbox, effect = backend_of(request).outbox_for(None), None
    if caller.sees(kind):
        effect = await run_bridged(outbox.get, kind=kind, key=key, tenant=request.state.tenant)
    if effect is None or not await backend_of(request).run(is_own, caller.only_actor, effect.id):
        raise NotFound("No effect has that kind and key.")
    return json_response(as_seen_by(caller, effect))


@router.post("/tools/{kind}/plan", openapi_extra=schemas.takes(schemas.Planning))
async def judge_planned(request: Request, caller: Agent, kind: str) -> Response:
    """For a client's plan: how a call stands to the plan's earlier calls. It records nothing."""
    caller.require_kind(kind)
    body = await requests.model_body(request, schemas.Planning)
    earlier = [
        PlannedCall(
            checked_json("payload", each.payload),
            each.names and checked_json("names", each.names, MAX_BODY_KIB),
            each.action,
        )
        for each in body.earlier
    ]
    verdict = await backend_of(request).run(
        recording.judge_planned,
        checked_name("kind", kind),
        checked_json("payload", body.payload),
        earlier,
        checked_json("run", body.run),
    )
    return json_response(verdict)


@router.post(
    "/tools/{kind}/cancel",
    response_model=schemas.AmendmentAnswer,
    openapi_extra=schemas.takes(schemas.OfEvent),
)
async def cancel_event(request: Request, caller: Agent, kind: str) -> Response:
    """Stop an event's unsent effects of this kind."""
    body = await requests.model_body(request, schemas.OfEvent)
    return await _amend(request, caller, kind, body, None)


@router.post(
    "/tools/{kind}/reschedule",
    response_model=schemas.AmendmentAnswer,
    openapi_extra=schemas.takes(schemas.Rescheduling),
)
async def reschedule_event(request: Request, caller: Agent, kind: str) -> Response:
    """Give an event's unsent effects of this kind a new time."""
    body = await requests.model_body(request, schemas.Rescheduling)
    return await _amend(request, caller, kind, body, body.run_at)


async def _amend(
    request: Request, caller: Caller, kind: str, body: schemas.OfEvent, run_at: datetime | None
) -> Response:
    caller.require_kind(kind)
    outbox = backend_of(request).outbox_for(caller, request.is_disconnected)
    key = checked_event_key(str(body.key))

    def has_anothers(tx: Transaction) -> bool:
        wanted = search.Filter((kind,), key=key)
        own = replace(wanted, asked_by=caller.only_actor)
        return search.matching_ids(tx, wanted) != search.matching_ids(tx, own)

    if caller.only_actor is not None and await backend_of(request).run(has_anothers):
        return json_response({"outcome": "not_found"})
    outcome = await run_bridged(outbox.commit_amendment, kind, key, run_at, request.state.tenant)
    return json_response({"outcome": outcome})


@router.get("/tools", response_model=schemas.ToolsAnswer)
async def list_tools(request: Request, caller: Reader) -> Response:
    """The token's kinds. `parameters` is the schema without its bound fields, for a model."""
    tools = [
        as_dict(kind)
        | {"parameters": BoundKind(kind, {}).parameters}
        | {"is_follow_up": kind.name in caller.follow_up_kinds}
        for kind in await backend_of(request).run(reading.kinds)
        if caller.sees(kind.name)
    ]
    return json_response({"tools": tools})


@router.post(
    "/decisions",
    status_code=201,
    response_model=schemas.DecisionAnswer,
    responses={200: {"model": schemas.DecisionAnswer, "description": "The first run's decision"}},
    openapi_extra=schemas.takes(schemas.DecisionRequest),
)
async def decide(request: Request, caller: Agent) -> Response:
    """Record an event's effects once, all or none."""
    body = await requests.model_body(request, schemas.DecisionRequest)
    run = {**(requests.run_claims(request) or {}), **(body.run or {})}
    for effect in body.effects:
        caller.require_recordable(effect.kind, run)
    # A tenant's decision may hold kinds that have no tenants, if its caller may use those.
    backend = backend_of(request) if caller.tenants else requests.backend_for_signing_in(request)
    decision = await run_bridged(
        backend.outbox_for(caller, request.is_disconnected).commit_decision,
        checked_event_key(str(body.key)),
        [
            (StoppedIntent if each.stopped else Intent)(each.kind, each.payload, run_at=each.run_at)
            for each in body.effects
        ],
        body.name,
        requests.within_kinds(run or None, caller.kinds),
        request.state.tenant,
    )
    if not all(caller.sees(receipt.kind) for receipt in decision.effects):
        raise Forbidden(
            "Another agent has a decision of that key and name. Give yours its own `name`."
        )
    if caller.only_actor and not decision.created:
        decision = await backend.run(_own_part, decision, caller)
    return _decision_response(decision, caller)


@router.get("/decisions", response_model=schemas.DecisionAnswer)
async def get_decision(
    request: Request, caller: Reader, key: str, name: str = DEFAULT_DECISION
) -> Response:
    """An event's decision, so that a rerun can skip the model."""
    decision = await run_bridged(backend_of(request).outbox_for(None).decision, key, name)
    if decision is None:
        raise NotFound("No decision has that key and name yet.")
    decision = await backend_of(request).run(_own_part, decision, caller)
    return _decision_response(decision, caller)


def _own_part(tx: Transaction, decision: Decision, caller: Caller) -> Decision:
    own = [each for each in decision.effects if is_own(tx, caller.only_actor, each.id)]
    return decision if own == decision.effects else replace(decision, effects=own, run=None)


def _decision_response(decision: Decision, caller: Caller) -> Response:
    visible = [receipt for receipt in decision.effects if caller.sees(receipt.kind)]
    if visible != decision.effects or not (visible or decision.created or caller.kinds is None):
        decision = replace(decision, effects=visible, run=None)
    return json_response(decision.as_json(), 201 if decision.created else 200)


# By these routes a caller in any language runs a tool itself: it declares, claims, renews and settles.
guard_router = APIRouter(prefix="/v1", tags=["Guard"])
_ANY_OBJECT = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}


@guard_router.get("/guards", response_model=schemas.GuardsAnswer)
async def list_guards(request: Request, caller: Agent) -> Response:
    """The token's kinds that run in place."""
    kinds = await backend_of(request).run(reading.kinds, in_place=True)
    return json_response({"tools": [kind for kind in kinds if caller.sees(kind.name)]})


@guard_router.put("/guards/{kind}", response_model=KindInfo, openapi_extra=_ANY_OBJECT)
async def declare(request: Request, caller: Agent, kind: str) -> Response:
    """Register a kind that runs in place. The body has its keys, and perhaps the tool's `schema`."""
    caller.require_kind(kind)
    keys = checked_json("declaration", await requests.json_body(request, "body", when_empty=b"{}"))
    if "tool" in keys:
        raise Forbidden("Only a gateway can register an MCP server's tool. Leave `tool` out.")
    # A kind belongs to no tenant, so only the token's own limit counts here.
    backend = requests.backend_for_signing_in(request).scoped_to(caller.tenants)
    return json_response(await run_bridged(backend.outbox_for(caller).declare, kind, keys))


@guard_router.post(
    "/guards/{kind}/claim",
    response_model=schemas.ClaimAnswer,
    openapi_extra=schemas.takes(schemas.Claiming),
)
async def claim(request: Request, caller: Agent, kind: str) -> Response:
    """Record a call, and win its attempt if it may run. Under the same lease, this is safe to repeat."""
    caller.require_kind(kind)
    body = await requests.model_body(request, schemas.Claiming)
    # Its policy trusts the gateway to say who is calling.
    if (
        (known := await backend_of(request).run(reading.find_kind, checked_name("kind", kind)))
        and known.server
        and known.in_place
    ):
        raise Forbidden(
            f"{kind} is a tool of the MCP server {known.server}. Call it through that gateway."
        )
    run = requests.within_kinds(
        {**(requests.run_claims(request) or {}), **(body.run or {})}, caller.kinds
    )
    intent = Intent(
        kind,
        body.payload,
        checked_event_key(str(body.key)),
        run or None,
        tenant=request.state.tenant,
    )
    earlier = body.earlier and checked_name("earlier lease", body.earlier)
    terms = ClaimTerms(checked_name("lease", body.lease), body.seconds, body.mode, earlier)
    outbox = backend_of(request).outbox_for(caller, request.is_disconnected)
    return json_response((await run_bridged(outbox.claim, intent, terms)).as_json())


@guard_router.post(
    "/attempts/renew",
    response_model=schemas.RenewalAnswer,
    openapi_extra=schemas.takes(schemas.Renewing),
)
async def renew(request: Request, caller: Agent) -> Response:
    """Keep the leases of calls that are still running. `held` has those that were not lost."""
    body = await requests.model_body(request, schemas.Renewing)
    leases = [checked_name("lease", each) for each in body.leases]
    outbox = backend_of(request).outbox_for(caller)
    return json_response({"held": await run_bridged(outbox.renew, leases, body.seconds)})


@guard_router.post(
    "/attempts/settle",
    response_model=schemas.EndingAnswer,
    openapi_extra=schemas.takes(schemas.Ending),
)
async def end_attempt(request: Request, caller: Agent) -> Response:
    """Say how the caller's own attempt ended. A result past 64 KiB is cut."""
    body = await requests.model_body(request, schemas.Ending)
    result, was_cut = cut(plain(body.result, storable))
    reply = {"truncated": True} if was_cut else body.reply and checked_json("reply", body.reply)
    call_id = body.call_id and checked_name("call id", body.call_id)
    ending = Ending(body.outcome, body.reason and storable(body.reason), reply, result, call_id)
    outbox = backend_of(request).outbox_for(caller)
    state = await run_bridged(outbox.end_attempt, checked_name("lease", body.lease), ending)
    return json_response({"state": state})
