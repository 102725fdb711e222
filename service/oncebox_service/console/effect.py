"""An effect's page, and what people decide on it."""

from functools import partial

from fastapi import Response

from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, InvalidInput, OnceboxError, WrongState
from oncebox.states import CANCELLABLE, State
from oncebox_core.operations import approvals
from oncebox_core.operations.rules import may_approve
from oncebox_core.store.access.callers import Caller
from oncebox_core.store.audit.history import DECISIONS
from oncebox_core.store.effects import jobs
from oncebox_core.store.stats import dispatchers
from oncebox_core.store.stats.measures import epoch_now
from oncebox_service.api.requests import backend_of
from oncebox_service.console import decisions, queues
from oncebox_service.console.corrections import Editor
from oncebox_service.console.decisions import Verb
from oncebox_service.console.dossier import compile_dossier, readable_kind, result_fields
from oncebox_service.console.listings import listed
from oncebox_service.console.pages import Context, Form, SignedIn, page_router, status_of
from oncebox_service.runtime.backend import visible_effect

router = page_router()
_NEWS_SECONDS = 60


def read_effect(tx: Transaction, caller: Caller, effect_id: int, **more: object) -> Context:
    dossier = compile_dossier(tx, effect := visible_effect(tx, caller, effect_id), caller)
    is_correctable = effect.state in (State.AWAITING_APPROVAL, State.FAILED) and not effect.erased
    kind = (
        readable_kind(tx, effect.kind)
        if is_correctable and not jobs.read_job(tx, effect_id).ask
        else None
    )
    return {
        **listed(tx, [effect], caller),
        "dossier": dossier,
        "effect": effect,
        "editor": Editor(effect.payload, kind) if kind else None,
        "result_fields": result_fields(tx, effect.kind) if effect.state == State.IN_DOUBT else {},
        "is_cancellable": effect.state in CANCELLABLE,
        "is_served": effect.kind in dispatchers.served_kinds(tx),
        "is_named": may_approve(caller.actor, (effect.verdict or {}).get("approvers", [])),
        "has_approved": approvals.has_approved(caller.actor, effect.approvals),
        "is_recorder": approvals.is_recorder(tx, effect_id, caller.actor),
        "decided": None,
        "tried": None,
        "typed": {},
        "faults": {},
        **more,
    }


def after_a_refusal(error: OnceboxError, verb: Verb, form: dict[str, str]) -> Context:
    # What was typed over an older payload must not hide the new one.
    typed = {"reason": form.get("reason", "")} if isinstance(error, WrongState) else form
    return {
        "error": str(error),
        "tried": verb,
        "typed": typed,
        "faults": getattr(error, "fields", {}),
    }


@router.get("/effects/{effect_id}")
async def show(visit: SignedIn, effect_id: int, did: Verb | None = None) -> Response:
    def read(tx: Transaction) -> Context:
        context = read_effect(tx, visit.caller, effect_id)
        # Anyone can write `did` in an address, so the notice says only what the history shows.
        own = [
            e
            for e in context["dossier"].entries(*DECISIONS)
            if did and e.actor == visit.caller.actor
        ]
        if own and epoch_now(tx) - own[-1].at.timestamp() < _NEWS_SECONDS:
            context |= {
                "decided": own[-1],
                "following": queues.following(tx, visit.caller, own[-1]),
            }
        return context

    return await visit.page("effect", read)


@router.post("/effects/{effect_id}/{verb}")
async def decide(visit: SignedIn, form: Form, effect_id: int, verb: Verb) -> Response:
    caller, backend = visit.caller, backend_of(visit.request)
    caller.require_right(verb)
    try:
        await backend.run(decisions.decide, caller, effect_id, verb, form)
    except (InvalidInput, WrongState, Forbidden) as error:
        read = partial(
            read_effect, caller=caller, effect_id=effect_id, **after_a_refusal(error, verb, form)
        )
        return await visit.page("effect", read, status_of(error))
    await decisions.await_outcome(backend, effect_id)
    return visit.go_to(f"/effects/{effect_id}", did=verb)
