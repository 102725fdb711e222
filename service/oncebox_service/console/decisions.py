"""Carry out what a person has decided in a form, and say truly what came of it."""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, cast, get_args

from fastapi import Query, Response

from oncebox.errors import InvalidInput, WrongState
from oncebox.shared import reading
from oncebox.shared.jsontext import loads_exact
from oncebox.shared.models import Effect, HistoryEntry
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import approvals, catalog, interventions, stats
from oncebox_core.access import Caller
from oncebox_core.effects import history, search
from oncebox_core.effects.search import Filter
from oncebox_core.interventions import Order, Resolution
from oncebox_service.api.requests import backend_of
from oncebox_service.backend import Backend, visible_effect
from oncebox_service.console.forms import Editor, label, result_fields
from oncebox_service.console.listings import Search, listed
from oncebox_service.console.pages import Form, PageValues, SignedIn, page_router

Verb = Literal["approve", "reject", "retry", "dismiss", "cancel", "resolve"]
_NEEDS = {
    "approve": State.AWAITING_APPROVAL,
    "reject": State.AWAITING_APPROVAL,
    "resolve": State.IN_DOUBT,
}
_EVENTS = {
    "approve": "approved",
    "reject": "declined",
    "retry": "retried",
    "dismiss": "dismissed",
    "cancel": "cancelled",
    "resolve": "resolved",
}
# After a decision, the page waits this many seconds for the effect to leave each of these states.
_PATIENCE = {State.PROPOSED: 3, State.READY: 1.5, State.RUNNING: 1.5}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,15})?")


def decide(
    tx: Transaction, caller: Caller, effect_id: int, verb: Verb, form: dict[str, str]
) -> HistoryEntry:
    """Returns the decision as the history has it. A second click on the same button gets the first's."""
    try:
        seen = int(form["revision"]), int(form["attempt"])
    except (KeyError, ValueError):
        raise InvalidInput("The form is incomplete. Reload the page and try again.") from None
    order = Order(caller.actor, form.get("reason", "").strip() or None, *seen)
    visible_effect(tx, caller, effect_id)
    job = interventions.lock_for_order(tx, effect_id, Order(caller.actor))
    effect, before = visible_effect(tx, caller, effect_id), _last_decision(tx, effect_id)
    try:
        order.require_as_seen(job)
        if verb in _NEEDS and effect.state != _NEEDS[verb]:
            raise WrongState("It no longer waits for that.")
        if verb in ("reject", "resolve") and not order.reason:
            raise InvalidInput(
                "Give a reason. It is kept in the history.", {"reason": "This is required."}
            )
        _operation(tx, effect, verb, form)(tx, effect_id, order)
        if (after := _last_decision(tx, effect_id)) and after != before:
            return after
        raise WrongState("That was decided already.")
    except WrongState as error:
        if before is None or before.revision < seen[0] or before.attempt < seen[1]:
            raise
        if _is_a_second_click(before, verb, order, form):
            return before
        raise WrongState(
            f"{error} Nothing of yours was saved. The last decision: {before.reason}"
        ) from None


def _last_decision(tx: Transaction, effect_id: int) -> HistoryEntry | None:
    return history.last_decisions(tx, [effect_id]).get(effect_id)


def _is_a_second_click(first: HistoryEntry, verb: Verb, order: Order, form: dict[str, str]) -> bool:
    """Whether this form repeats the last decision. One with a correction or a result never does."""
    is_plain = not any(
        value for name, value in form.items() if name.startswith(("field", "remove", "result."))
    )
    resolved_as = first.state if first.state in (State.DONE, State.FAILED) else "not-sent"
    is_same = (first.event, first.actor) == (_EVENTS[verb], order.actor)
    is_same &= verb != "resolve" or form.get("as") == resolved_as
    is_same &= order.says("") in (first.reason or "")
    return is_plain and is_same and not first.detail


async def await_outcome(backend: Backend, effect_id: int) -> None:
    """Wait briefly for the effect to move on, so that the next page usually shows the outcome."""
    began = time.monotonic()
    effect = await backend.run(reading.get_effect, effect_id)
    if effect.kind in await backend.run(stats.served_kinds):
        while time.monotonic() - began < _PATIENCE.get(effect.state, 0):
            await asyncio.sleep(0.05)
            effect = await backend.run(reading.get_effect, effect_id)


def _operation(
    tx: Transaction, effect: Effect, verb: Verb, form: dict[str, str]
) -> Callable[[Transaction, int, Order], Effect]:
    if verb in ("approve", "retry"):
        kind = None if effect.erased else catalog.newest_kind(tx, effect.kind)
        changes = Editor(effect.payload, kind).changes(form) if kind else None
        return partial(
            approvals.approve if verb == "approve" else interventions.retry, changes=changes
        )
    if verb != "resolve":
        return {
            "reject": approvals.reject,
            "dismiss": interventions.dismiss,
            "cancel": interventions.cancel,
        }[verb]
    if form.get("as") not in get_args(Resolution):
        raise InvalidInput("Choose what happened.")
    result = _result(tx, effect, form) if form["as"] == "done" else None
    return partial(interventions.resolve, as_=cast(Resolution, form["as"]), result=result)


def _result(tx: Transaction, effect: Effect, form: dict[str, str]) -> dict[str, Any] | None:
    done = search.search(tx, Filter((effect.kind,), (State.DONE,), is_erased=False), 1).effects
    usual = done[0].result if done and isinstance(done[0].result, dict) else {}
    result = dict(effect.result) if isinstance(effect.result, dict) else {}
    for name, is_needed in result_fields(tx, effect.kind).items():
        if typed := form.get(f"result.{name}", "").strip():
            result[name] = _typed_value(typed, usual.get(name))
        elif is_needed and name not in result:
            raise InvalidInput(f"Fill in the provider's {label(name)}. Other effects need it.")
    return result or None


def _typed_value(typed: str, usual: Any) -> Any:
    """A typed value as JSON. It stays text if it is in quotes, or if the provider gives that field as text."""
    if quoted := re.fullmatch('"(.*)"', typed):
        return quoted[1]
    is_json = _NUMBER.fullmatch(typed) or typed in ("true", "false")
    return loads_exact(typed) if is_json and not isinstance(usual, str) else typed


router = page_router()
BulkVerb = Literal["retry", "dismiss", "cancel"]
MOST_AT_ONCE = 2000
_SAMPLE = 10


@router.get("/bulk/{verb}")
async def confirm(visit: SignedIn, verb: BulkVerb, query: Annotated[Search, Query()]) -> Response:
    visit.caller.require_right(verb)

    def read(tx: Transaction) -> PageValues:
        ids = interventions.select_for(tx, verb, query.filter(visit.caller), MOST_AT_ONCE + 1)
        attempts = search.attempts(tx, ids[:MOST_AT_ONCE], None)
        return listed(tx, reversed(search.by_ids(tx, ids[:_SAMPLE])), visit.caller) | {
            "groups": search.groups(tx, ids[:MOST_AT_ONCE]),
            "verb": verb,
            "chosen": [f"{effect_id}:{attempt}" for effect_id, attempt in attempts.items()],
            "has_more": len(ids) > MOST_AT_ONCE,
            "query": query.model_dump(),
        }

    return await visit.page("bulk", read)


@router.post("/bulk/{verb}")
async def apply(visit: SignedIn, form: Form, verb: BulkVerb) -> Response:
    caller, backend = visit.caller, backend_of(visit.request)
    caller.require_right(verb)
    pairs = re.findall("([0-9]{1,18}):([0-9]{1,9})", form.get("effects", ""))
    attempts = {int(effect_id): int(attempt) for effect_id, attempt in pairs}
    if not 0 < len(attempts) <= MOST_AT_ONCE:
        raise InvalidInput("The form is incomplete. Reload the page and try again.")
    order = Order(caller.actor, form.get("reason", "").strip() or None)
    seen = await backend.run(search.attempts, list(attempts), caller.kinds)

    def act(tx: Transaction, effect_id: int) -> object:
        if verb == "cancel":
            return interventions.cancel(tx, effect_id, order)
        # Without the attempt, sending this form twice would retry what has failed a second time.
        operation = interventions.retry if verb == "retry" else interventions.dismiss
        return operation(tx, effect_id, replace(order, attempt=attempts[effect_id]))

    result = await backend.with_database(interventions.apply_to_all, sorted(seen), act)

    def read(tx: Transaction) -> PageValues:
        """The history says what was done and by whom, also if an earlier click did it."""
        last = history.last_decisions(tx, sorted(seen))
        last = {at: entry for at, entry in last.items() if entry.attempt >= attempts[at]}
        own = {at for at, e in last.items() if (e.event, e.actor) == (_EVENTS[verb], caller.actor)}
        in_doubt = sorted(at for at in own if last[at].state == State.IN_DOUBT)
        left = {
            at: last[at].reason if at in last else result.skipped.get(at)
            for at in sorted(seen.keys() - own)
        }
        return {
            "did": _EVENTS[verb],
            "count": len(own) - len(in_doubt),
            "in_doubt": in_doubt,
            "left": left,
        }

    return await visit.page("bulk_done", read)
