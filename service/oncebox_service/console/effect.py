"""An effect's page, and what people decide on it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, cast, get_args

from fastapi import Response

from oncebox._postgres.bridge import run_bridged
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, InvalidInput, WaitTimeout, WrongState
from oncebox.models import Effect
from oncebox.states import CANCELLABLE, State
from oncebox_core.operations import approvals, interventions, orders
from oncebox_core.operations.interventions import Resolution
from oncebox_core.operations.orders import Order
from oncebox_core.operations.rules import may_approve
from oncebox_core.store.access.callers import Caller
from oncebox_core.store.stats import dispatchers
from oncebox_service.api.requests import backend_of
from oncebox_service.console import corrections
from oncebox_service.console.dossier import compile_dossier, readable_kind, result_fields
from oncebox_service.console.fields import label
from oncebox_service.console.pages import Context, Form, SignedIn, page_router, status_of
from oncebox_service.runtime.backend import visible_effect

router = page_router()
Verb = Literal["approve", "reject", "retry", "cancel", "resolve"]
_RESULT_SECONDS = 1.5


def _read(tx: Transaction, caller: Caller, effect_id: int, **more: object) -> Context:
    dossier = compile_dossier(tx, effect := visible_effect(tx, caller, effect_id))
    is_correctable = effect.state in (State.AWAITING_APPROVAL, State.FAILED) and not effect.erased
    kind = readable_kind(tx, effect.kind) if is_correctable else None
    return {
        "dossier": dossier,
        "effect": effect,
        "inputs": corrections.inputs(effect.payload, kind) if kind else [],
        "result_fields": result_fields(tx, effect.kind) if effect.state == State.IN_DOUBT else {},
        "is_cancellable": effect.state in CANCELLABLE,
        "is_served": effect.kind in dispatchers.served_kinds(tx),
        "is_named": may_approve(caller.actor, (effect.verdict or {}).get("approvers", [])),
        "did": None,
        "tried": None,
        "typed": {},
        **more,
    }


@router.get("/effects/{effect_id}")
async def show(visit: SignedIn, effect_id: int, did: Verb | None = None) -> Response:
    return await visit.page("effect", lambda tx: _read(tx, visit.caller, effect_id, did=did))


@router.post("/effects/{effect_id}/{verb}")
async def decide(visit: SignedIn, form: Form, effect_id: int, verb: Verb) -> Response:
    caller, backend = visit.caller, backend_of(visit.request)
    caller.require_right(verb)
    try:
        effect = await backend.run(_decide, caller, effect_id, verb, form)
    except (InvalidInput, WrongState, Forbidden) as error:
        # What was typed over an older payload must not hide the new one.
        typed = {"reason": form.get("reason", "")} if isinstance(error, WrongState) else form
        read = partial(_read, caller=caller, effect_id=effect_id, tried=verb, typed=typed)
        return await visit.page("effect", partial(read, error=str(error)), status_of(error))
    if effect.state == State.PROPOSED:
        with suppress(WaitTimeout):  # The next page then usually shows what came of it.
            await run_bridged(backend.outbox_for(None).wait, effect, _RESULT_SECONDS)
    return visit.go_to(f"/effects/{effect_id}", did=verb)


def _decide(
    tx: Transaction, caller: Caller, effect_id: int, verb: Verb, form: dict[str, str]
) -> Effect:
    try:
        seen = int(form["revision"]), int(form["attempt"])
    except (KeyError, ValueError):
        raise InvalidInput("The form is incomplete. Reload the page and try again.") from None
    order = Order(caller.actor, form.get("reason", "").strip() or None, *seen)
    visible_effect(tx, caller, effect_id)
    job = orders.lock(tx, effect_id, order)
    is_repeat = any(each["by"] == caller.actor for each in job.approvals or [])
    if verb == "approve" and job.state != State.AWAITING_APPROVAL and not is_repeat:
        raise WrongState("Someone else has decided this already, so nothing was changed.")
    if verb in ("reject", "resolve") and not order.reason:
        raise InvalidInput("Give a reason. It is kept in the history.")
    return _operation(tx, visible_effect(tx, caller, effect_id), verb, form)(tx, effect_id, order)


def _operation(
    tx: Transaction, effect: Effect, verb: Verb, form: dict[str, str]
) -> Callable[[Transaction, int, Order], Effect]:
    if verb in ("approve", "retry"):
        kind = None if effect.erased else readable_kind(tx, effect.kind)
        changes = corrections.changes(effect.payload, kind, form) if kind else None
        return partial(
            approvals.approve if verb == "approve" else interventions.retry, changes=changes
        )
    if verb != "resolve":
        return approvals.reject if verb == "reject" else interventions.cancel
    if form.get("as") not in get_args(Resolution):
        raise InvalidInput("Choose what happened.")
    result = _result(tx, effect, form) if form["as"] == "done" else None
    return partial(interventions.resolve, as_=cast(Resolution, form["as"]), result=result)


def _result(tx: Transaction, effect: Effect, form: dict[str, str]) -> dict[str, str] | None:
    result = {}
    for name, is_needed in result_fields(tx, effect.kind).items():
        if typed := form.get(f"result.{name}", "").strip():
            result[name] = typed
        elif is_needed:
            raise InvalidInput(f"Fill in the provider's {label(name)}. Other effects need it.")
    return result or None
