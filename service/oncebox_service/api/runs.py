"""Routes for a run's notes, its audit trace and the report on all runs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from oncebox._postgres import recording
from oncebox_core.moments import moment
from oncebox_core.operations import traces
from oncebox_core.operations.reports import Report, fresh_report
from oncebox_service.api import schemas
from oncebox_service.api.requests import Agent, Viewer, backend_of, json_body
from oncebox_service.api.responses import json_response

router = APIRouter(prefix="/v1", tags=["Runs"])


@router.post(
    "/runs/{run_id:path}/notes", status_code=204, openapi_extra=schemas.takes(schemas.Note)
)
async def add_note(request: Request, caller: Agent, run_id: str) -> Response:
    """Add tools used, a cost or a business outcome, at any later time. A repeat is kept once."""
    note = await json_body(request, "note")
    await backend_of(request).run(recording.add_note, run_id, note, caller.actor)
    return Response(status_code=204)


@router.get("/runs/{run_id:path}")
async def get_run(request: Request, caller: Viewer, run_id: str) -> Response:
    """What the run intended, what ruled on it, and what came of it."""
    return json_response(await backend_of(request).run(traces.trace, run_id, caller))


class Period(schemas.Query):
    since: str = Field("7d", description="A duration such as 24h, a date, or a moment.")
    kind: list[str] = []


@router.get("/report", response_model=Report)
async def report(request: Request, caller: Viewer, query: Annotated[Period, Query()]) -> Response:
    """The six measures by which to judge an agent."""
    since, kinds = moment("since", query.since, direction=-1), caller.narrow(query.kind)
    found = await backend_of(request).with_database(fresh_report, since, kinds, patience_seconds=5)
    return json_response(found)
