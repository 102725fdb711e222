"""The list of tenants, with pause and resume."""

from typing import Annotated, Literal

from fastapi import Query, Response

from oncebox._postgres.transactions import Transaction
from oncebox_core.operations.orders import Order
from oncebox_core.store.stats import tenants
from oncebox_service.api.requests import backend_of
from oncebox_service.console.overview import switch_or_say_why
from oncebox_service.console.pages import Context, Form, SignedIn, go_to, page_router

router = page_router()
_PAGE_SIZE = 100


@router.get("/tenants")
async def list_tenants(visit: SignedIn, page: Annotated[int, Query(ge=1)] = 1) -> Response:
    def read(tx: Transaction) -> Context:
        found, first = tenants.standings(tx, visit.caller.kinds), (page - 1) * _PAGE_SIZE
        return {
            "tenants": found[first : first + _PAGE_SIZE],
            "total": len(found),
            "next_page": page + 1 if found[first + _PAGE_SIZE :] else None,
        }

    return await visit.page("tenants", read)


@router.post("/tenants/{tenant}/{verb}")
async def switch(visit: SignedIn, form: Form, verb: Literal["pause", "resume"]) -> Response:
    visit.caller.require_right(verb)
    visit.caller.require_every_kind()
    order = Order(visit.caller.actor, form.get("reason", "").strip() or None)
    await backend_of(visit.request).run(switch_or_say_why, verb, None, order)
    return go_to("/tenants")
