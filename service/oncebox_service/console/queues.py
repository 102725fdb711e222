"""The two queues that people work through: approvals, and effects in doubt."""

from typing import Annotated

from fastapi import Query, Response

from oncebox._limits import MAX_ID
from oncebox._postgres.transactions import Transaction
from oncebox.models import HistoryEntry
from oncebox.states import State
from oncebox_core.operations.approvals import has_approved
from oncebox_core.operations.rules import may_approve
from oncebox_core.people import person
from oncebox_core.store.access.callers import Caller
from oncebox_core.store.effects import given_approvals, search
from oncebox_core.store.effects.search import Filter
from oncebox_service.console.listings import PAGE_SIZE, listed
from oncebox_service.console.pages import Context, SignedIn, page_router

router = page_router()
# Of a longer queue, only this many are sorted by who can decide them.
_MOST_SORTED = 5000
Number = Annotated[int, Query(ge=1, le=10**6)]


@router.get("/approvals")
async def approvals(visit: SignedIn, page: Number = 1) -> Response:
    return await visit.page(
        "queue", lambda tx: _page(tx, visit.caller, State.AWAITING_APPROVAL, page)
    )


@router.get("/doubts")
async def doubts(visit: SignedIn, page: Number = 1) -> Response:
    return await visit.page("queue", lambda tx: _page(tx, visit.caller, State.IN_DOUBT, page))


def _page(tx: Transaction, caller: Caller, state: State, page: int) -> Context:
    wanted, end = Filter(caller.kinds, (state,)), page * PAGE_SIZE
    ids = search.matching_ids(tx, wanted, max(_MOST_SORTED, end))
    mine = _decidable(tx, caller, state, ids[:_MOST_SORTED])
    shown = list(dict.fromkeys([*mine, *ids]))[end - PAGE_SIZE : end]
    effects = sorted(search.by_ids(tx, shown), key=lambda effect: shown.index(effect.id))
    total = search.count(tx, wanted, MAX_ID)
    return listed(tx, effects, caller) | {
        "state": state,
        "mine": set(mine),
        "total": total,
        "page": page,
        "has_more": total > end,
    }


def following(tx: Transaction, caller: Caller, decision: HistoryEntry) -> int | None:
    """The next in the same queue that this person can decide. After the last, that is the first."""
    state = {
        "approved": State.AWAITING_APPROVAL,
        "declined": State.AWAITING_APPROVAL,
        "resolved": State.IN_DOUBT,
    }.get(decision.event)
    if state is None:
        return None
    ids = search.matching_ids(tx, Filter(caller.kinds, (state,)), _MOST_SORTED)
    others = [each for each in _decidable(tx, caller, state, ids) if each != decision.effect_id]
    return min(others, key=lambda each: (each < decision.effect_id, each), default=None)


def _decidable(tx: Transaction, caller: Caller, state: State, ids: list[int]) -> list[int]:
    return [
        each.id
        for each in given_approvals.standings(tx, ids)
        if (
            caller.may("resolve", each.tenant)
            if state == State.IN_DOUBT
            else _may_approve(caller, each)
        )
    ]


def _may_approve(caller: Caller, standing: given_approvals.Standing) -> bool:
    is_barred = has_approved(caller.actor, standing.approvals) or person(caller.actor) == person(
        standing.recorded_by
    )
    return (
        caller.may("approve", standing.tenant)
        and may_approve(caller.actor, standing.approvers)
        and not is_barred
    )
