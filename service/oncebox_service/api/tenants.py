"""Routes for tenants as a whole."""

from typing import Any

from fastapi import APIRouter, Request, Response

from oncebox_core.operations import pausing
from oncebox_core.store.access.callers import Caller
from oncebox_core.store.stats import tenants
from oncebox_service.api import schemas
from oncebox_service.api.requests import Decider, Viewer, backend_of, model_body
from oncebox_service.api.responses import json_response

router = APIRouter(prefix="/v1/tenants", tags=["Tenants"])
_SWITCH: dict[str, Any] = {
    "response_model": schemas.TenantPauseAnswer,
    "openapi_extra": schemas.takes(schemas.Reasoned),
}


@router.get("", response_model=schemas.TenantsAnswer)
async def list_tenants(request: Request, caller: Viewer) -> Response:
    """Each tenant's backlog, doubts and breakers, with those in trouble first."""
    return json_response(
        {"tenants": await backend_of(request).run(tenants.standings, caller.kinds)}
    )


@router.post("/{tenant}/pause", name="pause", operation_id="pause_tenant", **_SWITCH)
async def pause_tenant(request: Request, caller: Decider, tenant: str) -> Response:
    """Stop sending all of a tenant's kinds."""
    return await _switch(request, caller, tenant, paused=True)


@router.post("/{tenant}/resume", name="resume", operation_id="resume_tenant", **_SWITCH)
async def resume_tenant(request: Request, caller: Decider, tenant: str) -> Response:
    """Send all of a tenant's kinds again."""
    return await _switch(request, caller, tenant, paused=False)


async def _switch(request: Request, caller: Caller, tenant: str, *, paused: bool) -> Response:
    caller.require_every_kind()
    order = (await model_body(request, schemas.Reasoned)).order(caller.actor)
    changed = await backend_of(request).run(
        pausing.pause if paused else pausing.resume, None, order
    )
    return json_response({"tenant": tenant, "paused": paused, "changed": changed})
