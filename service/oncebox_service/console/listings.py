"""Pages that list effects: the search, an event, a conversation, a run, and providers' reports."""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Annotated, Any, cast

from fastapi import Query, Response
from pydantic import BaseModel

from oncebox.errors import Forbidden, InvalidInput, NotFound
from oncebox.shared import reading
from oncebox.shared.limits import MAX_ID, checked_name
from oncebox.shared.models import Effect
from oncebox.shared.tenants import the_tenant
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import audit, catalog, failover, interventions, tenants
from oncebox_core.access import Caller
from oncebox_core.approvals import ApprovalState, approval_states, has_approved
from oncebox_core.catalog import Kind, person
from oncebox_core.effects import Event, follow_ups, history, search
from oncebox_core.effects.causes import CAUSES, CauseName
from oncebox_core.effects.search import Filter
from oncebox_core.gate import may_approve
from oncebox_core.reports import count_unapplied, ever_flagged, unapplied
from oncebox_core.times import moment, time_zone
from oncebox_dispatcher.senders.mail import message_token
from oncebox_service import presenting
from oncebox_service.api.requests import backend_of, csv_response
from oncebox_service.console import pages

router = pages.page_router()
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
    time: str = ""
    zone: str = ""
    need: str = ""

    def filter(self, caller: Caller) -> Filter:
        if self.state and self.state not in list(State):
            raise InvalidInput(f"There is no such state. Choose from: {', '.join(State)}.")
        if self.need and self.need not in CAUSES:
            raise InvalidInput("There is no such need. Choose one from the list.")
        zone = time_zone(self.zone.strip())
        until = _moment("Until", self.until, zone)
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
            need=cast(CauseName, self.need) or None,
            since=_moment("From", self.since, zone),
            until=until,
            by_done=self.time == "done",
        )


def _moment(what: str, text: str, zone: tzinfo | None) -> datetime | None:
    """Pages print their times with UTC at the end, and people copy them from there."""
    typed = re.sub(r"([T ][0-9:]+) UTC$", r"\1Z", text.strip())
    return moment(what, typed, -1, zone or UTC) if typed else None


def listed(tx: Transaction, effects: Iterable[Effect], caller: Caller) -> pages.PageValues:
    """The values that a list of effects needs: the effects, their kinds, and any reversals."""
    effects = list(effects)
    definitions = {
        name: catalog.newest_kind(tx, name) for name in {effect.kind for effect in effects}
    }
    undone = follow_ups.reversals(tx, [effect.id for effect in effects])
    seen = {
        each.id: each for each in search.by_ids(tx, list(undone.values())) if caller.sees(each.kind)
    }
    reversals = {
        original: seen[reversal] for original, reversal in undone.items() if reversal in seen
    }
    flagged = ever_flagged(tx, [effect.id for effect in effects])
    return {
        "effects": effects,
        "definitions": definitions,
        "reversals": reversals,
        "flagged": flagged,
    }


def reference_of(kind: Kind, effect: Effect) -> tuple[str, str] | None:
    """The name and value of the key that the request gave the provider, or None if it gave none."""
    key, keyed = effect.provider_key, kind.keyed
    if key is None or not (effect.attempt or effect.doubt_since):
        return None
    if kind.smtp:
        return "Message-ID contains", message_token(effect.kind, effect.idempotency_key, key)
    if keyed:
        return keyed.key_header or keyed.key_field or "Provider key", key
    is_carried = kind.python or kind.function or "provider_key" in str(kind.request_source)
    return ("Reference", key) if is_carried or (kind.http and kind.http.sign) else None


@router.get("/effects.csv")
async def export(visit: pages.SignedIn, query: Annotated[Search, Query()]) -> Response:
    wanted, zone = query.filter(visit.caller), time_zone(query.zone.strip())
    return await csv_response(backend_of(visit.request), wanted, zone, pages.HEADERS)


@router.get("/reports")
async def reports(visit: pages.SignedIn) -> Response:
    def read(tx: Transaction) -> pages.PageValues:
        return {
            "reports": unapplied(tx, visit.caller.kinds, _MOST_REPORTS),
            "total": count_unapplied(tx, visit.caller.kinds),
        }

    return await visit.page("reports", read)


class _Page(Search):
    cursor: str = ""


@router.get("/effects")
async def find(visit: pages.SignedIn, query: Annotated[_Page, Query()]) -> Response:
    def form(tx: Transaction) -> pages.PageValues:
        names = sorted(filter(visit.caller.sees, catalog.read_kinds(tx)))
        return {
            "query": query.model_dump(exclude={"cursor"}),
            "kinds": names,
            "effects": None,
            "searched": {},
            "unsettled": 0,
        }

    def results(tx: Transaction) -> pages.PageValues:
        wanted = query.filter(visit.caller)
        page = search.search(tx, wanted, PAGE_SIZE, query.cursor or None)
        is_whole = not (page.has_more or query.cursor)
        verbs = [
            verb
            for verb in ("resolve", "retry", "dismiss", "cancel")
            if (tx.tenants or wanted != Filter(visit.caller.kinds)) and page.effects
            if not failover.is_rewound(tx, page.effects[0].id)
            if visit.caller.may(verb) and search.count(tx, _offered(verb, wanted), 1)
        ]
        fields = search.searched_fields(tx) if wanted.about else {}
        return (
            form(tx)
            | listed(tx, page.effects, visit.caller)
            | {
                "page": page,
                "verbs": verbs,
                "unsettled": _unsettled_beside(tx, wanted),
                "total": len(page.effects)
                if is_whole
                else search.count(tx, wanted, pages.MOST_COUNTED),
                "searched": {name: own for name, own in fields.items() if visit.caller.sees(name)},
                "named": wanted.value
                and not page.effects
                and _named(tx, visit.caller, wanted.value),
            }
        )

    try:
        return await visit.page("search", results)
    except (InvalidInput, Forbidden) as error:
        message = str(error)
        return await visit.page(
            "search", lambda tx: form(tx) | {"error": message}, pages.status_of(error)
        )


def _unsettled_beside(tx: Transaction, wanted: Filter) -> int:
    """Those that a search by the time done leaves out, though they may have happened by its end."""
    undecided = replace(wanted, states=(State.IN_DOUBT, State.ACCEPTED), since=None, by_done=False)
    return search.count(tx, undecided, pages.MOST_COUNTED) if wanted.by_done else 0


def _offered(verb: str, wanted: Filter) -> Filter:
    """A retry is offered for any failure, since its page says which it leaves out, and why."""
    return replace(interventions.eligible_among(verb, wanted), is_spared=None)


def _named(tx: Transaction, caller: Caller, text: str) -> tuple[str, dict[str, str]] | None:
    """The page of the key, run or conversation that has this name."""
    if len(tx.tenants or ()) > 1:
        return None
    if search.count(tx, Filter(caller.kinds, key=text), 1):
        return "/effects", {"key": text}
    if search.count(tx, Filter(caller.kinds, run_id=text), 1):
        return "/run", {"id": text}
    if search.count(tx, Filter(caller.kinds, conversation=text), 1):
        return "/conversation", {"id": text}
    return None


@router.get("/find")
async def find_anything(visit: pages.SignedIn, q: str = "") -> Response:
    """One box for a key, a run, a conversation, an effect's number, or a value such as a customer's id."""
    text, seen = q.strip(), visit.caller.kinds

    def place(tx: Transaction) -> Response:
        if found := _named(tx, visit.caller, text):
            return visit.go_to(found[0], **found[1])
        # Lists show a tenant's key as TENANT:KEY, and people copy it from there.
        tenant, _, key = text.partition(":")
        is_reachable = tx.tenants is None or tenant in tx.tenants
        if key and is_reachable and tenants.tenant_exists(tx, checked_name("tenant", tenant)):
            return pages.go_to("/effects", tenant=tenant, key=key)
        if number := re.fullmatch(r"#([0-9]{1,18})", text):
            return visit.go_to(f"/effects/{number[1]}")
        if search.count(tx, Filter(seen, about=text), 1):
            return visit.go_to("/effects", about=text)
        return visit.go_to("/effects", value=text)

    return await backend_of(visit.request).run(place) if text else visit.go_to("/effects")


@router.get("/event")
async def event(visit: pages.SignedIn, key: str) -> Response:
    def read(tx: Transaction) -> pages.PageValues:
        found = reading.for_event(tx, checked_name("key", key), the_tenant(tx))
        effects = [effect for effect in found if visit.caller.sees(effect.kind)]
        stopped = search.stopped_calls(tx, Event.named(tx, key))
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
async def conversation(visit: pages.SignedIn, id: str) -> Response:
    def read(tx: Transaction) -> pages.PageValues:
        if not (effects := presenting.read_conversation(tx, id, visit.caller.kinds)):
            raise NotFound(f"Nothing is recorded for the conversation {id}. Check its id.")
        corrections = {
            effect.id: [entry for entry in history.read(tx, effect.id) if entry.event == "replaced"]
            for effect in effects
            if effect.revision > 1
        }
        total = search.count(tx, Filter(visit.caller.kinds, conversation=id), pages.MOST_COUNTED)
        return {
            "id": id,
            "total": total,
            "corrections": corrections,
            **listed(tx, effects, visit.caller),
        }

    return await visit.page("conversation", read)


@router.get("/run")
async def run(visit: pages.SignedIn, id: str) -> Response:
    def read(tx: Transaction) -> pages.PageValues:
        trace: dict[str, Any] = audit.trace(tx, id, visit.caller)
        names = {step["decision"]["action"] for step in trace["effects"]}
        return {
            "trace": trace,
            "definitions": {name: catalog.newest_kind(tx, name) for name in names},
        }

    return await visit.page("run", read)


# Of a longer queue, only this many are sorted by who can decide them.
_MOST_SORTED = 5000
Number = Annotated[int, Query(ge=1, le=10**6)]


@router.get("/approvals")
async def approvals(visit: pages.SignedIn, page: Number = 1) -> Response:
    return await visit.page(
        "queue", lambda tx: _page(tx, visit.caller, State.AWAITING_APPROVAL, page)
    )


@router.get("/doubts")
async def doubts(visit: pages.SignedIn, page: Number = 1) -> Response:
    return await visit.page("queue", lambda tx: _page(tx, visit.caller, State.IN_DOUBT, page))


def _page(tx: Transaction, caller: Caller, state: State, page: int) -> pages.PageValues:
    wanted, end = Filter(caller.kinds, (state,)), page * PAGE_SIZE
    ids = search.matching_ids(tx, wanted, max(_MOST_SORTED, end))
    mine = _decidable(tx, caller, state, ids[:_MOST_SORTED])
    shown = list(dict.fromkeys([*mine, *ids]))[end - PAGE_SIZE : end]
    effects = sorted(search.by_ids(tx, shown), key=lambda effect: shown.index(effect.id))
    total = search.count(tx, wanted, MAX_ID)
    return listed(tx, effects, caller) | {
        "state": state,
        "mine": set(mine),
        "is_rewound": failover.is_rewound(tx),
        "total": total,
        "page": page,
        "has_more": total > end,
    }


def following(tx: Transaction, caller: Caller, state: State | None, effect_id: int) -> int | None:
    """The next in this state's queue that this person can decide. After the last, that is the first."""
    if state is None or state not in (State.AWAITING_APPROVAL, State.IN_DOUBT):
        return None
    ids = search.matching_ids(tx, Filter(caller.kinds, (state,)), _MOST_SORTED)
    others = [each for each in _decidable(tx, caller, state, ids) if each != effect_id]
    return min(others, key=lambda each: (each < effect_id, each), default=None)


def _decidable(tx: Transaction, caller: Caller, state: State, ids: list[int]) -> list[int]:
    if failover.is_rewound(tx):
        ids = [each for each in ids if not failover.is_rewound(tx, each)]
    return [
        each.id
        for each in approval_states(tx, ids)
        if (
            caller.may("resolve", each.tenant)
            if state == State.IN_DOUBT
            else _may_approve(caller, each)
        )
    ]


def _may_approve(caller: Caller, standing: ApprovalState) -> bool:
    is_barred = has_approved(caller.actor, standing.approvals) or person(caller.actor) == person(
        standing.recorded_by
    )
    return (
        caller.may("approve", standing.tenant)
        and may_approve(caller.actor, standing.approvers)
        and not is_barred
    )
