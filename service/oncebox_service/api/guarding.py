"""Routes by which a caller in any language runs a tool itself: declare, claim, renew and settle."""

from fastapi import APIRouter, Request, Response

from oncebox import Intent
from oncebox.errors import Forbidden
from oncebox.shared import reading
from oncebox.shared.claims import ClaimTerms, Ending
from oncebox.shared.limits import checked_event_key, checked_json, checked_name, storable
from oncebox.shared.models import KindInfo
from oncebox.shared.replies import cut, plain
from oncebox.shared.transactions import run_bridged
from oncebox_service.api import requests, schemas
from oncebox_service.api.requests import Agent, backend_of, json_response

router = APIRouter(prefix="/v1", tags=["Guard"])
_ANY_OBJECT = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}


@router.get("/guards", response_model=schemas.GuardsAnswer)
async def list_guards(request: Request, caller: Agent) -> Response:
    """The token's kinds that run in place."""
    kinds = await backend_of(request).run(reading.kinds, in_place=True)
    return json_response({"tools": [kind for kind in kinds if caller.sees(kind.name)]})


@router.put("/guards/{kind}", response_model=KindInfo, openapi_extra=_ANY_OBJECT)
async def declare(request: Request, caller: Agent, kind: str) -> Response:
    """Register a kind that runs in place. The body has its keys, and perhaps the tool's `schema`."""
    caller.require_kind(kind)
    keys = checked_json("declaration", await requests.json_body(request, "body", when_empty=b"{}"))
    if "tool" in keys:
        raise Forbidden("Only a gateway can register an MCP server's tool. Leave `tool` out.")
    # A kind belongs to no tenant, so only the token's own limit counts here.
    backend = requests.backend_for_signing_in(request).scoped_to(caller.tenants)
    return json_response(await run_bridged(backend.outbox_for(caller).declare, kind, keys))


@router.post(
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


@router.post(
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


@router.post(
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
