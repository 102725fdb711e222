"""The page that an approver's link opens. Only a form decides, since mail scanners open links."""

from typing import Any, Literal

from fastapi import Request, Response

from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, InvalidInput, Unavailable
from oncebox.models import HistoryEntry
from oncebox_core.operations import approval_links, orders
from oncebox_core.operations.approval_links import SECRET_VARIABLE, Terms
from oncebox_core.operations.orders import Order
from oncebox_core.store.access.callers import Caller, Role
from oncebox_core.store.effects import search
from oncebox_service.api.requests import backend_for_signing_in, backend_of
from oncebox_service.console import decisions
from oncebox_service.console.effect import after_a_refusal, read_effect
from oncebox_service.console.pages import Context, page_router, read_form, render, status_of

router = page_router()


async def _admit(request: Request, token: str) -> tuple[Terms, Caller]:
    if not (secret := request.app.state.settings.link_secret):
        raise Unavailable(
            f"Links cannot be checked here. Have {SECRET_VARIABLE} set where `oncebox serve` runs."
        )

    def read(tx: Transaction) -> tuple[Terms, str | None, set[str]]:
        terms = approval_links.genuine_terms(tx, token, secret.strip())
        effect = reading.get_effect(tx, terms.id)
        # Its approver cannot judge a doubtful call without seeing what it may repeat.
        kinds = {terms.kind, *(twin.kind for twin in search.by_ids(tx, effect.twins or []))}
        return terms, effect.tenant, kinds

    terms, tenant, kinds = await backend_for_signing_in(request).run(read)
    request.state.backend = backend_for_signing_in(request).scoped_to((tenant,) if tenant else None)
    return terms, Caller(terms.actor, frozenset({Role.APPROVER}), tuple(kinds))


async def _page(request: Request, token: str, status: int = 200, **more: Any) -> Response:
    terms, caller = await _admit(request, token)

    def read(tx: Transaction) -> Context:
        approval_links.require_open(tx, terms)
        return read_effect(tx, caller, terms.id, approver=caller, here=f"/approve/{token}", **more)

    return render(request, "by_link", await backend_of(request).run(read), status)


@router.get("/approve/{token}")
async def open_link(request: Request, token: str) -> Response:
    return await _page(request, token)


@router.post("/approve/{token}/{verb}")
async def decide_by_link(
    request: Request, token: str, verb: Literal["approve", "reject"]
) -> Response:
    (terms, caller), form = await _admit(request, token), await read_form(request)
    backend = backend_of(request)

    def decide(tx: Transaction) -> HistoryEntry:
        orders.lock(tx, terms.id, Order(caller.actor))
        approval_links.require_open(tx, terms)
        return decisions.decide(tx, caller, terms.id, verb, form)

    try:
        decided = await backend.run(decide)
    except (InvalidInput, Forbidden) as error:
        return await _page(request, token, status_of(error), **after_a_refusal(error, verb, form))
    await decisions.await_outcome(backend, terms.id)
    effect = await backend.run(reading.get_effect, terms.id)
    return render(request, "by_link_done", {"decided": decided, "effect": effect})
