"""Carry out what a person has decided in a form, and say truly what came of it."""

import asyncio
import hashlib
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, cast, get_args

from fastapi import Query, Response

from oncebox.errors import InvalidInput, WrongState
from oncebox.shared import reading
from oncebox.shared.jsontext import encode, loads_exact
from oncebox.shared.limits import MAX_ID
from oncebox.shared.models import Effect, HistoryEntry
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import approvals, catalog, interventions, stats
from oncebox_core.access import Caller
from oncebox_core.effects import history, search
from oncebox_core.effects.search import Filter
from oncebox_core.interventions import Order, Resolution
from oncebox_core.prospects import outlook
from oncebox_service.api.requests import backend_of
from oncebox_service.backend import Backend, visible_effect
from oncebox_service.console.forms import Editor, label, result_fields
from oncebox_service.console.listings import Search, listed, reference_of
from oncebox_service.console.pages import Form, PageValues, SignedIn, page_router, shown_at

Verb = Literal["approve", "reject", "retry", "dismiss", "cancel", "resolve"]
QUEUES = {
    "approve": State.AWAITING_APPROVAL,
    "reject": State.AWAITING_APPROVAL,
    "resolve": State.IN_DOUBT,
}
# After a decision, the page waits this many seconds for the effect to leave each of these states.
_PATIENCE = {State.PROPOSED: 3, State.READY: 1.5, State.RUNNING: 1.5}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,15})?")


def _order(caller: Caller, verb: str, form: dict[str, str]) -> Order:
    """A form is known by its sender, its values and the moment when its page was shown."""
    values = sorted(each for each in form.items() if each[0] != "proof")
    name = hashlib.sha256(encode([caller.actor, verb, values])).hexdigest()[:24]
    order = Order(caller.actor, form.get("reason", "").strip() or None, form=name)
    if verb in ("reject", "resolve") and not order.reason:
        raise InvalidInput(
            "Give a reason. It is kept in the history.", {"reason": "This is required."}
        )
    return order


def decide(
    tx: Transaction,
    caller: Caller,
    effect_id: int,
    verb: Verb,
    form: dict[str, str],
    admit: Callable[[Transaction], None] | None = None,
) -> HistoryEntry:
    """Returns the decision as the history has it. A form that is sent again gets the first one's.

    `admit` may refuse a form that is new.
    """
    try:
        seen = int(form["revision"]), int(form["attempt"])
    except (KeyError, ValueError):
        raise InvalidInput("The form is incomplete. Reload the page and try again.") from None
    order = replace(_order(caller, verb, form), revision=seen[0], attempt=seen[1])
    visible_effect(tx, caller, effect_id)
    job = interventions.lock_for_order(tx, effect_id, Order(caller.actor))
    if first := _made_by(tx, effect_id, order):
        return first
    if admit:
        admit(tx)
    effect, before = visible_effect(tx, caller, effect_id), _last_decision(tx, effect_id)
    try:
        order.require_as_seen(job)
        if verb in QUEUES and effect.state != QUEUES[verb]:
            raise WrongState("It no longer waits for that.")
        _operation(tx, effect, verb, form)(tx, effect_id, order)
        if made := _made_by(tx, effect_id, order):
            return made
        raise WrongState("That was decided already.")
    except WrongState as error:
        if before is None or before.revision < seen[0] or before.attempt < seen[1]:
            raise
        what = (
            "This form changed nothing."
            if before.actor == caller.actor
            else "Nothing of yours was saved."
        )
        is_void = any(
            e.event == "sent_back" and e.id > before.id for e in history.read(tx, effect_id)
        )
        since = " That was taken back." if is_void else ""
        raise WrongState(f"{error} {what} The last decision: {before.reason}{since}") from None


def _made_by(tx: Transaction, effect_id: int, order: Order) -> HistoryEntry | None:
    return history.made_by_form(tx, [effect_id], order.form or "").get(effect_id)


def _last_decision(tx: Transaction, effect_id: int) -> HistoryEntry | None:
    return history.last_decisions(tx, [effect_id]).get(effect_id)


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
        kind = None if effect.erased or "as_shown" in form else catalog.newest_kind(tx, effect.kind)
        changes = Editor(effect.payload, kind).changes(form) if kind else None
        return partial(
            approvals.approve if verb == "approve" else interventions.retry, changes=changes
        )
    if verb == "dismiss" and (shown := shown_at(form)):
        # A report changes neither the revision nor the attempt.
        news = (e for e in history.read(tx, effect.id) if e.event.startswith(("reported", "late_")))
        if any(entry.at.timestamp() > shown for entry in news):
            raise WrongState(
                f"Effect {effect.id} has been reported on since you saw it. Look at it again."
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
BulkVerb = Literal["retry", "dismiss", "cancel", "resolve"]
_DID = {"retry": "retried", "dismiss": "dismissed", "cancel": "cancelled", "resolve": "resolved"}
# Each doubt is listed, since a person must compare it with the provider's records.
MOST_AT_ONCE, _MOST_DOUBTS = 2000, 200
_SAMPLE = 10


@router.get("/bulk/{verb}")
async def confirm(visit: SignedIn, verb: BulkVerb, query: Annotated[Search, Query()]) -> Response:
    visit.caller.require_right(verb)
    wanted, most = query.filter(visit.caller), _MOST_DOUBTS if verb == "resolve" else MOST_AT_ONCE

    def read(tx: Transaction) -> PageValues:
        ids = interventions.select_for(tx, verb, wanted, most)
        for effect_id in ids[:1]:
            interventions.require_recovered(tx, effect_id)
        total = search.count(tx, interventions.eligible_among(verb, wanted), MAX_ID)
        shown = search.by_ids(tx, ids if verb == "resolve" else ids[:_SAMPLE])
        return listed(tx, reversed(shown), visit.caller) | {
            "groups": search.groups(tx, ids),
            "verb": verb,
            "outlook": outlook(tx, ids[:_MOST_DOUBTS], visit.caller.actor, verb),
            "asked": len(ids[:_MOST_DOUBTS]),
            "references": {
                each.id: reference_of(
                    catalog.stored_kind(tx, each.kind, each.catalog_version), each
                )
                for each in shown
            },
            "attempts": search.attempts(tx, ids, None),
            "rest": total - len(ids),
            "spared": search.count_spared(tx, wanted) if verb == "retry" else {},
            "query": query.model_dump(),
        }

    return await visit.page("bulk", read)


@router.post("/bulk/{verb}")
async def apply(visit: SignedIn, form: Form, verb: BulkVerb) -> Response:
    caller, backend = visit.caller, backend_of(visit.request)
    caller.require_right(verb)
    picked = " ".join(value for name, value in form.items() if name.startswith("effects"))
    pairs = re.findall("([0-9]{1,18}):([0-9]{1,9})", picked)
    attempts = {int(effect_id): int(attempt) for effect_id, attempt in pairs}
    if not 0 < len(attempts) <= MOST_AT_ONCE:
        raise InvalidInput(
            "No effect was chosen. Use your browser's Back button, and tick at least one."
        )
    if verb == "resolve" and form.get("as") not in get_args(Resolution):
        raise InvalidInput("Choose what happened.")
    order, ids = (
        _order(caller, verb, form),
        sorted(await backend.run(search.attempts, list(attempts), caller.kinds)),
    )
    fresh: set[int] = set()

    def act(tx: Transaction, effect_id: int) -> None:
        interventions.lock_for_order(tx, effect_id, Order(caller.actor))
        if not _made_by(tx, effect_id, order):
            # An effect that has been tried since is not the one that the page showed.
            own = order if verb == "cancel" else replace(order, attempt=attempts[effect_id])
            _operation(tx, reading.get_effect(tx, effect_id), verb, form | {"as_shown": ""})(
                tx, effect_id, own
            )
            fresh.add(effect_id)

    result = await backend.with_database(interventions.apply_to_all, ids, act)

    def read(tx: Transaction) -> PageValues:
        """The history says what was done and by whom, also if an earlier click did it."""
        own = history.made_by_form(tx, ids, order.form or "")
        last = history.last_decisions(tx, [at for at in ids if at not in own])
        last = {at: entry for at, entry in last.items() if entry.attempt >= attempts[at]}
        in_doubt = sorted(at for at in own if verb == "cancel" and own[at].state != State.CANCELLED)
        earlier = [entry.at for at, entry in own.items() if at not in fresh]
        standing: Counter[str] = Counter()
        for group in search.groups(tx, list(own)):
            standing[group.state] += group.count
        return {
            "did": _DID[verb],
            "count": len(own) - len(in_doubt),
            "sent_before": min(earlier, default=None),
            "is_all_old": bool(own) and len(earlier) == len(own),
            "standing": standing,
            "in_doubt": in_doubt,
            "left": {
                at: last[at].reason if at in last else result.skipped.get(at)
                for at in ids
                if at not in own
            },
        }

    return await visit.page("bulk_done", read)


@router.post("/reports/{report_id}/{verb}")
async def dismiss_report(
    visit: SignedIn, form: Form, report_id: str, verb: Literal["dismiss"]
) -> Response:
    visit.caller.require_right(verb)
    order = _order(visit.caller, verb, form)
    await backend_of(visit.request).run(
        interventions.dismiss_report, report_id, order, visit.caller.kinds
    )
    return visit.go_to("/reports")
