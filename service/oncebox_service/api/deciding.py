"""Routes for what people decide."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from oncebox import Effect
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, InvalidInput
from oncebox_core.operations import approvals, interventions, pausing, undoing
from oncebox_core.operations.orders import Order
from oncebox_core.operations.undoing import Undone
from oncebox_core.store.access.callers import Caller, Role
from oncebox_service.api import schemas
from oncebox_service.api.requests import Approver, Decider, backend_of, model_body
from oncebox_service.api.responses import json_response
from oncebox_service.runtime.backend import visible_effect

router = APIRouter(prefix="/v1", tags=["Decide"])
Route = Callable[..., Awaitable[Response]]


def _on_effect(verb: str, body: type[schemas.Body]) -> Callable[[Route], Route]:
    path = f"/effects/{{effect_id}}/{verb}"
    return router.post(path, response_model=Effect, openapi_extra=schemas.takes(body))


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

    return json_response(await backend_of(request).run(rule))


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
    body = await model_body(request, schemas.Approving)
    if body.changes and body.on_behalf_of is not None:
        raise Forbidden("A delegate approves or rejects, and cannot correct. Leave `set` out.")
    operation = partial(approvals.approve, changes=body.changes)
    return await _rule(request, caller, effect_id, body, operation)


@_on_effect("reject", schemas.Deciding)
async def reject(request: Request, caller: Approver, effect_id: int) -> Response:
    """Reject an effect that awaits approval."""
    body = await model_body(request, schemas.Deciding)
    return await _rule(request, caller, effect_id, body, approvals.reject)


@_on_effect("retry", schemas.Correction)
async def retry(request: Request, caller: Decider, effect_id: int) -> Response:
    """Try a failed effect again, under a new provider key."""
    body = await model_body(request, schemas.Correction)
    operation = partial(interventions.retry, changes=body.changes)
    return await _rule(request, caller, effect_id, body, operation)


@_on_effect("dismiss", schemas.Ruling)
async def dismiss(request: Request, caller: Decider, effect_id: int) -> Response:
    """Say that a failure needs nothing more, so that no bulk retry takes it."""
    body = await model_body(request, schemas.Ruling)
    return await _rule(request, caller, effect_id, body, interventions.dismiss)


@_on_effect("cancel", schemas.Ruling)
async def cancel(request: Request, caller: Decider, effect_id: int) -> Response:
    """Stop an effect that is waiting. If it may have been sent, it ends up in doubt."""
    body = await model_body(request, schemas.Ruling)
    return await _rule(request, caller, effect_id, body, interventions.cancel)


@_on_effect("resolve", schemas.Resolving)
async def resolve(request: Request, caller: Decider, effect_id: int) -> Response:
    """Say what really happened to an effect in doubt."""
    body = await model_body(request, schemas.Resolving)
    operation = partial(interventions.resolve, as_=body.resolution, result=body.result)
    return await _rule(request, caller, effect_id, body, operation)


def _on_kind(verb: str) -> Callable[[Route], Route]:
    extra = schemas.takes(schemas.Reasoned)
    return router.post(
        f"/kinds/{{kind}}/{verb}", response_model=schemas.PauseAnswer, openapi_extra=extra
    )


async def _switch(request: Request, caller: Caller, kind: str, *, paused: bool) -> Response:
    caller.require_kind(kind)
    order = (await model_body(request, schemas.Reasoned)).order(caller.actor)
    changed = await backend_of(request).run(
        pausing.pause if paused else pausing.resume, kind, order
    )
    return json_response({"kind": kind, "paused": paused, "changed": changed})


@_on_kind("pause")
async def pause(request: Request, caller: Decider, kind: str) -> Response:
    """Stop sending a kind. Calls under way finish, and recording goes on."""
    return await _switch(request, caller, kind, paused=True)


@_on_kind("resume")
async def resume(request: Request, caller: Decider, kind: str) -> Response:
    """Send a paused kind again."""
    return await _switch(request, caller, kind, paused=False)


@router.post(
    "/events/{key:path}/undo", response_model=Undone, openapi_extra=schemas.takes(schemas.Reasoned)
)
async def undo(request: Request, caller: Decider, key: str) -> Response:
    """Cancel an event's unsent effects, and record the reversals of those that are done."""
    order = (await model_body(request, schemas.Reasoned)).order(caller.actor)

    def undo_if_allowed(tx: Transaction) -> Undone:
        for kind in undoing.kinds_of(tx, key):
            caller.require_kind(kind)
        return undoing.undo(tx, key, order)

    return json_response(await backend_of(request).run(undo_if_allowed))
