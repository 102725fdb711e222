"""Routes by which providers, or your own handlers, say how an effect ended."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from oncebox._postgres import settling
from oncebox._postgres.settling import Heard, ProviderReport
from oncebox._postgres.transactions import Transaction
from oncebox._tenants import checked_tenant
from oncebox_core.store import catalogs, kinds
from oncebox_core.store.effects import provider_reports
from oncebox_core.store.effects.search import MAX_PAGE
from oncebox_core.store.guards import guard_order
from oncebox_dispatcher.secrets import Secrets
from oncebox_service.api import requests, schemas
from oncebox_service.api.requests import Decider, Viewer, backend_of
from oncebox_service.api.responses import json_response
from oncebox_service.runtime.backend import Backend

router = APIRouter(prefix="/v1", tags=["Settle"])

MAX_WEBHOOK_KIB = 1024
_SIGNED: dict[str, Any] = {"response_model": schemas.HeardAnswer, "openapi_extra": {"security": []}}


@router.post(
    "/kinds/{kind}/settle",
    response_model=schemas.HeardAnswer,
    openapi_extra=schemas.takes(schemas.Settling),
)
async def settle(request: Request, caller: Decider, kind: str) -> Response:
    """Pass on a provider's report, which gives `reference` or `provider_key`."""
    caller.require_kind(kind)
    body = await requests.model_body(request, schemas.Settling)
    secrets = await backend_of(request).run(_secrets_of, kind)
    result, reason = secrets.scrub_json(body.result), secrets.scrub_json(body.reason)
    report = ProviderReport(
        kind,
        body.reference,
        body.outcome,
        result,
        body.provider_key,
        reason,
        None,
        body.occurred_at,
    )
    return await _store(backend_of(request), report, caller.actor)


@router.post("/webhooks/{name}", **_SIGNED)
async def webhook(request: Request, name: str) -> Response:
    """A provider's signed webhook, as the catalog describes it. It takes no token."""
    return await _receive(request, name, None)


@router.post("/webhooks/{name}/{tenant}", **_SIGNED)
async def tenants_webhook(request: Request, name: str, tenant: str) -> Response:
    """The same, signed by one tenant's own account."""
    return await _receive(request, name, checked_tenant(tenant))


@router.get("/reports", response_model=schemas.ReportsAnswer)
async def list_reports(request: Request, caller: Viewer) -> Response:
    """Up to 1,000 reports of the last seven days that settled nothing. Flagged ones come first."""
    found = await backend_of(request).run(provider_reports.unapplied, caller.kinds, MAX_PAGE)
    return json_response({"reports": found})


def _secrets_of(tx: Transaction, kind: str) -> Secrets:
    """Those of the kind's secrets that this process has."""
    return Secrets.of(catalogs.newest_kind(tx, kinds.require_kind(tx, kind)))


async def _receive(request: Request, name: str, tenant: str | None) -> Response:
    backend = requests.backend_for_signing_in(request)
    receiver = await backend.run(backend.webhooks.named, name)
    body = partial(requests.limited_body, request, MAX_WEBHOOK_KIB)
    if (report := await receiver.read(request.headers, body, tenant)) is None:
        return json_response({"outcome": "ignored", "id": None, "reason": "No rule matches it."})
    return await _store(backend, report, f"webhook:{name}")


async def _store(backend: Backend, report: ProviderReport, actor: str) -> Response:
    def store(tx: Transaction) -> Heard:
        guard_order(tx)
        return settling.settle(tx, report, actor)

    return json_response(await backend.run(store))
