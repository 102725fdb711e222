"""Pages that list effects: the search, an event, a conversation, a run, and providers' reports."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Annotated, Any

from fastapi import Query, Response
from pydantic import BaseModel

from oncebox._limits import checked_name
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, InvalidInput, NotFound
from oncebox.models import Effect
from oncebox.states import State
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.moments import moment
from oncebox_core.operations import bulk, traces
from oncebox_core.store import kinds
from oncebox_core.store.access.callers import Caller
from oncebox_core.store.access.confinement import the_tenant
from oncebox_core.store.audit import history
from oncebox_core.store.effects import links, provider_reports, search, stopped_calls
from oncebox_core.store.effects.events import Event
from oncebox_core.store.effects.search import Filter
from oncebox_core.store.stats import tenants
from oncebox_service.api.requests import backend_of
from oncebox_service.api.responses import csv_response
from oncebox_service.console.dossier import readable_kind
from oncebox_service.console.pages import HEADERS, Context, SignedIn, go_to, page_router, status_of
from oncebox_service.console.templating import MOST_COUNTED
from oncebox_service.presenting import timeline

router = page_router()
PAGE_SIZE = 50
_MOST_REPORTS = 200


class Search(BaseModel):
    """A search as it was typed into the form. A field that is left empty does not count."""

    key: str = ""
    run: str = ""
    conversation: str = ""
    about: str = ""
    value: str = ""
    kind: str = ""
    state: str = ""
    since: str = ""
    until: str = ""
    ended: str = ""
    duplicates: str = ""
    open: str = ""

    def filter(self, caller: Caller) -> Filter:
        if self.state and self.state not in list(State):
            raise InvalidInput(f"There is no such state. Choose from: {', '.join(State)}.")
        until = _moment("Until", self.until)
        if until and until.year < 9999 and re.fullmatch(r"[0-9-]+", self.until.strip()):
            until += timedelta(days=1)  # A date means the whole of that day.
        return Filter(
            kinds=caller.narrow([self.kind] if self.kind else None),
            states=(State(self.state),) if self.state else None,
            key=self.key.strip() or None,
            run_id=self.run.strip() or None,
            conversation=self.conversation.strip() or None,
            value=self.value.strip() or None,
            about=self.about.strip() or None,
            is_dismissed=False if self.open else None,
            possible_duplicate=bool(self.duplicates),
            since=_moment("From", self.since),
            until=until,
            ended_since=_moment("Ended", self.ended),
        )


def _moment(what: str, text: str) -> datetime | None:
    """The form says that times are in UTC, and pages print them so."""
    zoned = re.sub(r"([T ][0-9:]+)( UTC)?$", r"\1Z", text.strip()) if ":" in text else text.strip()
    return moment(what, zoned, direction=-1) if zoned else None


def listed(tx: Transaction, effects: Iterable[Effect], caller: Caller) -> Context:
    """What the list of effects needs: them, their kinds, and the reversals of those that were undone."""
    effects = list(effects)
    definitions = {name: readable_kind(tx, name) for name in {effect.kind for effect in effects}}
    undone = links.reversals(tx, [effect.id for effect in effects])
    seen = {
        each.id: each for each in search.by_ids(tx, list(undone.values())) if caller.sees(each.kind)
    }
    reversals = {
        original: seen[reversal] for original, reversal in undone.items() if reversal in seen
    }
    return {"effects": effects, "definitions": definitions, "reversals": reversals}


@router.get("/effects.csv")
async def export(visit: SignedIn, query: Annotated[Search, Query()]) -> Response:
    return await csv_response(backend_of(visit.request), query.filter(visit.caller), HEADERS)


@router.get("/reports")
async def reports(visit: SignedIn) -> Response:
    def read(tx: Transaction) -> Context:
        return {
            "reports": provider_reports.unapplied(tx, visit.caller.kinds, _MOST_REPORTS),
            "most": _MOST_REPORTS,
        }

    return await visit.page("reports", read)


class _Page(Search):
    cursor: str = ""


@router.get("/effects")
async def find(visit: SignedIn, query: Annotated[_Page, Query()]) -> Response:
    def form(tx: Transaction) -> Context:
        names = sorted(filter(visit.caller.sees, kinds.read(tx)))
        return {"query": query.model_dump(exclude={"cursor"}), "kinds": names, "effects": None}

    def results(tx: Transaction) -> Context:
        page = search.search(tx, query.filter(visit.caller), PAGE_SIZE, query.cursor or None)
        states = {effect.state for effect in page.effects}
        verbs = [
            verb for verb in ("retry", "dismiss", "cancel") if states & set(bulk.ELIGIBLE[verb])
        ]
        return form(tx) | listed(tx, page.effects, visit.caller) | {"page": page, "verbs": verbs}

    try:
        return await visit.page("search", results)
    except (InvalidInput, Forbidden) as error:
        message = str(error)
        return await visit.page(
            "search", lambda tx: form(tx) | {"error": message}, status_of(error)
        )


@router.get("/find")
async def find_anything(visit: SignedIn, q: str = "") -> Response:
    """One box for a key, a run, a conversation, an effect's number, or a value such as a customer's id."""
    text, seen = q.strip(), visit.caller.kinds

    def named(tx: Transaction, text: str) -> tuple[str, dict[str, str]] | None:
        if search.count(tx, Filter(seen, key=text), 1):
            return "/effects", {"key": text}
        if search.count(tx, Filter(seen, run_id=text), 1):
            return "/run", {"id": text}
        if search.count(tx, Filter(seen, conversation=text), 1):
            return "/conversation", {"id": text}
        return None

    def place(tx: Transaction) -> Response:
        if len(tx.tenants or ()) <= 1 and (found := named(tx, text)):
            return visit.go_to(found[0], **found[1])
        # Lists show a tenant's key as TENANT:KEY, and people copy it from there.
        tenant, _, key = text.partition(":")
        is_reachable = tx.tenants is None or tenant in tx.tenants
        if key and is_reachable and tenants.exists(tx, checked_name("tenant", tenant)):
            return go_to("/effects", tenant=tenant, key=key)
        if number := re.fullmatch(r"#([0-9]{1,18})", text):
            return visit.go_to(f"/effects/{number[1]}")
        if search.count(tx, Filter(seen, about=text), 1):
            return visit.go_to("/effects", about=text)
        return visit.go_to("/effects", value=text)

    return await backend_of(visit.request).run(place) if text else visit.go_to("/effects")


@router.get("/event")
async def event(visit: SignedIn, key: str) -> Response:
    def read(tx: Transaction) -> Context:
        found = reading.for_event(tx, checked_name("key", key), the_tenant(tx))
        effects = [effect for effect in found if visit.caller.sees(effect.kind)]
        stopped = stopped_calls.of_event(tx, Event.named(tx, key))
        stops = [each for each in stopped if visit.caller.sees(each.kind)]
        if not (effects or stops):
            raise NotFound(f"Nothing is recorded for the event {key}. Check its key.")
        context = listed(tx, effects, visit.caller)
        earlier = _predecessors(effects, context["definitions"])
        return {"key": key, "earlier": earlier, "stops": stops, **context}

    return await visit.page("event", read)


def _predecessors(
    effects: list[Effect], kinds: dict[str, Kind | None]
) -> dict[tuple[int, str], list[Effect]]:
    """For each effect and each kind that it comes after, those that share its `one_per` values."""

    def values(effect: Effect) -> dict[str, str]:
        kind = kinds[effect.kind]
        key = (
            re.sub(r"#[0-9]+\Z", "", effect.idempotency_key)
            if kind and (kind.several or kind.each_call)
            else effect.idempotency_key
        )
        names = kind.one_per if kind else []
        return dict(zip(names[::-1], key.split("/")[::-1], strict=False))

    known = {effect.id: values(effect) for effect in effects}
    return {
        (effect.id, name): [
            other
            for other in effects
            if other.kind == name
            and all(
                known[effect.id].get(field, value) == value
                for field, value in known[other.id].items()
            )
        ]
        for effect in effects
        if (kind := kinds[effect.kind])
        for name in kind.after
    }


@router.get("/conversation")
async def conversation(visit: SignedIn, id: str) -> Response:
    def read(tx: Transaction) -> Context:
        if not (effects := timeline.read_conversation(tx, id, visit.caller.kinds)):
            raise NotFound(f"Nothing is recorded for the conversation {id}. Check its id.")
        corrections = {
            effect.id: [entry for entry in history.read(tx, effect.id) if entry.event == "replaced"]
            for effect in effects
            if effect.revision > 1
        }
        total = search.count(tx, Filter(visit.caller.kinds, conversation=id), MOST_COUNTED)
        return {
            "id": id,
            "total": total,
            "corrections": corrections,
            **listed(tx, effects, visit.caller),
        }

    return await visit.page("conversation", read)


@router.get("/run")
async def run(visit: SignedIn, id: str) -> Response:
    def read(tx: Transaction) -> Context:
        trace: dict[str, Any] = traces.trace(tx, id, visit.caller)
        names = {step["decision"]["action"] for step in trace["effects"]}
        return {"trace": trace, "definitions": {name: readable_kind(tx, name) for name in names}}

    return await visit.page("run", read)
