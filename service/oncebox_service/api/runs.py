"""Routes for a run's notes and its audit trace."""

from fastapi import APIRouter, Request, Response

from oncebox.store import runs
from oncebox_service.api import schemas
from oncebox_service.api.requests import Agent, Reader, backend_of, json_body
from oncebox_service.api.responses import json_response

router = APIRouter(prefix="/v1", tags=["Runs"])


@router.post(
    "/runs/{run_id:path}/notes", status_code=204, openapi_extra=schemas.takes(schemas.Note)
)
async def add_note(request: Request, caller: Agent, run_id: str) -> Response:
    """Add tools used, a cost or a business outcome, at any later time. A repeat is kept once."""
    note = await json_body(request, "note")
    await backend_of(request).run(runs.add_note, run_id, note, caller.actor)
    return Response(status_code=204)


@router.get("/runs/{run_id:path}")
async def get_run(request: Request, caller: Reader, run_id: str) -> Response:
    """What the run intended, what ruled on it, and what came of it."""
    return json_response(await backend_of(request).run(runs.trace, run_id, caller.sees))
