"""Routes that read effects."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, Field

from oncebox import State
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.access.callers import Caller
from oncebox_core.store.effects import search
from oncebox_core.store.effects.search import MAX_PAGE, Filter, Page
from oncebox_service.api import schemas
from oncebox_service.api.requests import Reader, backend_of
from oncebox_service.api.responses import csv_response, json_response
from oncebox_service.presenting import timeline
from oncebox_service.runtime.backend import as_seen_by, visible_effect

router = APIRouter(prefix="/v1", tags=["Read"])


class Filters(schemas.Query):
    """A misspelt filter is refused, since ignoring it would match everything."""

    kind: list[str] = []
    state: list[State] = []
    key: str | None = None
    run_id: str | None = None
    conversation: str | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    about: str | None = Field(None, description="The value of a bound or subject field.")

    def filter(self, caller: Caller) -> Filter:
        return Filter(
            kinds=caller.narrow(self.kind),
            states=tuple(self.state) or None,
            key=self.key,
            run_id=self.run_id,
            conversation=self.conversation,
            since=self.since,
            until=self.until,
            about=self.about,
            asked_by=caller.only_actor,
        )


class Search(Filters):
    limit: int = Field(50, ge=1, le=MAX_PAGE)
    cursor: str | None = None


@router.get("/effects", response_model=Page)
async def search_effects(
    request: Request, caller: Reader, query: Annotated[Search, Query()]
) -> Response:
    """Newest first. The last page's cursor goes on to whatever commits later."""
    wanted = query.filter(caller)

    def find(tx: Transaction) -> Page:
        if len(query.kind) == 1 and (query.key or query.conversation):
            reading.whose(tx, query.kind[0], request.state.tenant)  # This refuses a missing tenant.
        page = search.search(tx, wanted, query.limit, query.cursor)
        return replace(page, effects=[as_seen_by(caller, each) for each in page.effects])

    return json_response(await backend_of(request).run(find))


@router.get("/effects.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
async def export_effects(
    request: Request, caller: Reader, query: Annotated[Filters, Query()]
) -> Response:
    """Every effect that matches, oldest first, streamed as CSV."""
    return await csv_response(backend_of(request), query.filter(caller))


@router.get("/effects/{effect_id}", response_model=schemas.StoryAnswer)
async def get_effect(request: Request, caller: Reader, effect_id: int) -> Response:
    """One effect, with its history."""
    story = await backend_of(request).run(
        lambda tx: timeline.read_story(tx, visible_effect(tx, caller, effect_id), caller.kinds)
    )
    if caller.only_actor:  # The details of its history hold facts, and what lookups found.
        own_stops = [each for each in story.stopped_calls if each.actor == caller.actor]
        entries = [replace(each, detail=None) for each in story.history]
        story = replace(story, history=entries, stopped_calls=own_stops)
    return json_response(story.as_json())
