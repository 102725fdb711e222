"""Retry, dismiss or cancel many effects. Only those that were counted on the page are touched."""

import re
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import Query, Response

from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput
from oncebox.states import State
from oncebox_core.operations import bulk, interventions
from oncebox_core.operations.orders import Order
from oncebox_core.store.audit import history
from oncebox_core.store.effects import search
from oncebox_service.api.requests import backend_of
from oncebox_service.console.listings import Search, listed
from oncebox_service.console.pages import Context, Form, SignedIn, page_router

router = page_router()
Verb = Literal["retry", "dismiss", "cancel"]
_EVENTS = {"retry": "retried", "dismiss": "dismissed", "cancel": "cancelled"}
MOST_AT_ONCE = 2000
_SAMPLE = 10


@router.get("/bulk/{verb}")
async def confirm(visit: SignedIn, verb: Verb, query: Annotated[Search, Query()]) -> Response:
    visit.caller.require_right(verb)

    def read(tx: Transaction) -> Context:
        ids = bulk.select(tx, verb, query.filter(visit.caller), MOST_AT_ONCE + 1)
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
async def apply(visit: SignedIn, form: Form, verb: Verb) -> Response:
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

    result = await backend.with_database(bulk.apply, sorted(seen), act)

    def read(tx: Transaction) -> Context:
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
