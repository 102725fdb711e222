"""An effect's page, and what people decide on it."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, Literal
from urllib.parse import quote

from fastapi import Request, Response

from oncebox.errors import Forbidden, InvalidInput, OnceboxError, Unavailable, WrongState
from oncebox.shared import reading
from oncebox.shared.models import Effect, HistoryEntry
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import approvals, catalog, failover, gate, interventions, reports, stats
from oncebox_core.access import Caller, Role
from oncebox_core.approvals import SECRET_VARIABLE, LinkTerms
from oncebox_core.catalog import ExpressionError, Kind, Scope, UnfitValue, render
from oncebox_core.effects import history, holds, job_scope, jobs, search
from oncebox_core.effects.history import DECISIONS
from oncebox_core.effects.search import StoppedCall
from oncebox_core.prospects import prospects
from oncebox_core.stats import epoch_now
from oncebox_dispatcher.secrets import Secrets
from oncebox_service import presenting
from oncebox_service.api.requests import backend_for_signing_in, backend_of
from oncebox_service.backend import visible_effect
from oncebox_service.console import decisions, listings, pages
from oncebox_service.console.decisions import Verb
from oncebox_service.console.forms import Editor, result_fields
from oncebox_service.console.listings import listed
from oncebox_service.console.pages import Form, PageValues, SignedIn

router = pages.page_router()
_NEWS_SECONDS = 60


def read_effect(tx: Transaction, caller: Caller, effect_id: int, **more: object) -> PageValues:
    details = read_details(tx, effect := visible_effect(tx, caller, effect_id), caller)
    is_correctable = effect.state in (State.AWAITING_APPROVAL, State.FAILED) and not effect.erased
    kind = (
        catalog.newest_kind(tx, effect.kind)
        if is_correctable and not jobs.read_job(tx, effect_id).ask
        else None
    )
    return {
        **listed(tx, [effect], caller),
        "details": details,
        "effect": effect,
        "editor": Editor(effect.payload, kind) if kind else None,
        "result_fields": result_fields(tx, effect.kind) if effect.state == State.IN_DOUBT else {},
        "is_served": presenting.is_served(tx, effect),
        "prospects": [
            each
            for each in prospects(tx, effect_id, caller.actor)
            if caller.may(each.action, effect.tenant)
        ],
        "has_approved": approvals.has_approved(caller.actor, effect.approvals),
        "is_rewound": failover.is_rewound(tx, effect_id),
        "following": None,
        "flags": reports.flags_of(tx, [effect_id]).get(effect_id, []),
        "decided": None,
        "tried": None,
        "typed": {},
        "faults": {},
        **more,
    }


def after_a_refusal(error: OnceboxError, verb: Verb, form: dict[str, str]) -> PageValues:
    # What was typed over an older payload must not hide the new one.
    typed = {"reason": form.get("reason", "")} if isinstance(error, WrongState) else form
    return {
        "error": str(error),
        "tried": verb,
        "typed": typed,
        "faults": getattr(error, "fields", {}),
    }


@router.get("/effects/{effect_id}")
async def show(visit: SignedIn, effect_id: int, did: Verb | None = None) -> Response:
    def read(tx: Transaction) -> PageValues:
        context = read_effect(tx, visit.caller, effect_id)
        # Anyone can write `did` in an address, so the notice says only what the history shows.
        own = [
            e
            for e in context["details"].entries(*DECISIONS)
            if did and e.actor == visit.caller.actor
        ]
        if own and epoch_now(tx) - own[-1].at.timestamp() < _NEWS_SECONDS:
            context["decided"] = own[-1]
        queue = decisions.QUEUES.get(did or "", context["effect"].state)
        return context | {"following": listings.following(tx, visit.caller, queue, effect_id)}

    return await visit.page("effect", read)


@router.post("/effects/{effect_id}/{verb}")
async def decide(visit: SignedIn, form: Form, effect_id: int, verb: Verb) -> Response:
    caller, backend = visit.caller, backend_of(visit.request)
    caller.require_right(verb)
    try:
        await backend.run(decisions.decide, caller, effect_id, verb, form)
    except (InvalidInput, WrongState, Forbidden) as error:
        refusal, queue = after_a_refusal(error, verb, form), decisions.QUEUES.get(verb)

        def read(tx: Transaction) -> PageValues:
            following = listings.following(tx, caller, queue, effect_id)
            return read_effect(tx, caller, effect_id, following=following, **refusal)

        return await visit.page("effect", read, pages.status_of(error))
    await decisions.await_outcome(backend, effect_id)
    return visit.go_to(f"/effects/{effect_id}", did=verb)


_MOST_BEHIND = 20


@dataclass(slots=True)
class EffectDetails:
    """What an effect's page shows."""

    effect: Effect
    kind: Kind
    history: list[HistoryEntry]
    destination: str | None = None
    request: Any = None
    reference: tuple[str, str] | None = None
    budgets: list[dict[str, Any]] = field(default_factory=list)

    judged_at: datetime | None = None
    # It has a lease, but its dispatcher shows no sign of life.
    is_abandoned: bool = False
    blocker: Effect | None = None
    may_retry_blocker: bool = False
    # It may have happened twice, and nobody has dismissed that.
    is_unchecked: bool = False
    behind: list[Effect] = field(default_factory=list)
    # These are the effects that it may repeat, less any that the reader may not see.
    twins: list[Effect] = field(default_factory=list)
    stops: list[StoppedCall] = field(default_factory=list)

    def entries(self, *events: str) -> list[HistoryEntry]:
        return [entry for entry in self.history if entry.event in events]

    @property
    def corrections(self) -> list[tuple[HistoryEntry, bool]]:
        """People's corrections, each with whether it stands. Of those that do not, only a last one is told."""
        found: list[tuple[HistoryEntry, bool]] = []
        for entry in self.entries("approved", "retried", "sent_back", "replaced", "voided"):
            found = [each for each in found if each[1]]
            if entry.event == "sent_back":
                found[-1:] = [(each, False) for each, _ in found[-1:]]
            elif "set" in (entry.detail or {}):
                found.append((entry, True))
        return [
            (entry, stands)
            for entry, stands in found
            if not stands or entry.detail["previous_payload"] != self.effect.payload
        ]


def read_details(tx: Transaction, effect: Effect, caller: Caller) -> EffectDetails:
    kind = catalog.stored_kind(tx, effect.kind, effect.catalog_version)
    details = EffectDetails(effect, kind, history.read(tx, effect.id))
    job = jobs.read_job(tx, effect.id)
    details.judged_at = job.gated_at
    details.is_unchecked = effect.possible_duplicate and "duplicate" in interventions.dismissible(
        tx, job
    )
    twins = search.by_ids(tx, effect.twins)[::-1] if effect.twins else []
    details.twins = [each for each in twins if caller.sees(each.kind)]
    details.stops = presenting.stops_around(tx, effect, caller.kinds)
    if effect.state == State.RUNNING:
        claimer = details.entries("claimed")[-1].actor
        details.is_abandoned = not (
            effect.due_at if kind.in_place else stats.is_answering(tx, claimer)
        )
    is_stuck = job.state == State.WAITING and job.hold_type == "success"
    awaited = int(job.hold_key) if is_stuck and job.hold_key else None
    behind = holds.waiting_for(tx, effect.id, _MOST_BEHIND)
    for other in filter(
        lambda each: caller.sees(each.kind), search.by_ids(tx, [*behind, awaited or 0])
    ):
        if other.id == awaited:
            details.blocker = other
            details.may_retry_blocker = any(
                each.action == "retry" and each.is_possible
                for each in prospects(tx, other.id, caller.actor)
            )
        else:
            details.behind.insert(0, other)
    if not effect.erased:
        scope = job_scope(job, kind).plus(provider_key=effect.provider_key or "")
        with suppress(ExpressionError, UnfitValue):  # A new effect may not render yet.
            details.reference = listings.reference_of(kind, effect)
            details.destination, details.request = _request(kind, scope)
        if effect.state == State.AWAITING_APPROVAL:
            details.budgets = _budgets(tx, catalog.newest_kind(tx, effect.kind), scope, effect)
    return details


def _request(kind: Kind, scope: Scope) -> tuple[str, Any]:
    """The request's destination and its fields, with `${...}` left unexpanded."""
    if http := kind.http:
        credentials = Secrets()
        credentials.hide(http.url.source)  # A URL that is written out may hold a credential.
        place = "".join(
            quote(text, safe="") if by and not by.is_of_account else text
            for text, by in http.url.pieces(scope)
        )
        place = place if http.url.source.startswith("${") else credentials.scrub(place)
        body = render(http.json_body if http.form is None else http.form, scope)
        if http.query is not None:
            body = {"query": render(http.query, scope)} | ({} if body is None else {"body": body})
        if http.json_body is http.form is None and http.method not in ("GET", "DELETE"):
            body = {**body, "body": scope.values["payload"]} if body else scope.values["payload"]
        return f"{http.method} {place}", body
    if mail := kind.smtp:
        parts = {"from": mail.sender, "to": mail.to, "cc": mail.cc, "bcc": mail.bcc}
        parts |= {"subject": mail.subject, "text": mail.text or mail.html}
        return "Email", {name: render(part, scope) for name, part in parts.items() if part}
    if mcp := kind.mcp:
        given = scope.values["payload"] if mcp.arguments is None else render(mcp.arguments, scope)
        return f"The tool {mcp.tool} of {mcp.server}", given
    if kind.sql:
        return f"The table {kind.sql.table}", render(kind.sql.columns, scope)
    if kind.in_place:
        return "The agent's own tool", scope.values["payload"]
    return f"The function {kind.python or kind.function}", scope.values["payload"]


def _budgets(tx: Transaction, kind: Kind, scope: Scope, effect: Effect) -> list[dict[str, Any]]:
    """Budgets are read afresh, since others may have spent from them while this effect waited."""
    try:
        shares = gate.shares(kind, scope)
    except ExpressionError:
        return []
    ledger = gate.read_ledger(tx, shares, [effect.id], lock=False)
    return [
        ledger.standing(share) | {"budget": share.budget, "limit": share.limit} for share in shares
    ]


async def _admit(request: Request, token: str) -> tuple[LinkTerms, Caller]:
    if not (secret := request.app.state.settings.link_secret):
        raise Unavailable(
            f"Links cannot be checked here. Have {SECRET_VARIABLE} set where `oncebox serve` runs."
        )

    def read(tx: Transaction) -> tuple[LinkTerms, str | None, set[str]]:
        terms = approvals.verify_link(tx, token, secret.strip())
        effect = reading.get_effect(tx, terms.id)
        # Its approver cannot judge a doubtful call without seeing what it may repeat.
        kinds = {terms.kind, *(twin.kind for twin in search.by_ids(tx, effect.twins or []))}
        return terms, effect.tenant, kinds

    terms, tenant, kinds = await backend_for_signing_in(request).run(read)
    request.state.backend = backend_for_signing_in(request).scoped_to((tenant,) if tenant else None)
    return terms, Caller(terms.actor, frozenset({Role.APPROVER}), tuple(kinds))


async def _page(request: Request, token: str, status: int = 200, **more: Any) -> Response:
    terms, caller = await _admit(request, token)

    def read(tx: Transaction) -> PageValues:
        approvals.require_open_link(tx, terms)
        return read_effect(tx, caller, terms.id, approver=caller, here=f"/approve/{token}", **more)

    return pages.render_page(request, "by_link", await backend_of(request).run(read), status)


@router.get("/approve/{token}")
async def open_link(request: Request, token: str) -> Response:
    return await _page(request, token)


@router.post("/approve/{token}/{verb}")
async def decide_by_link(
    request: Request, token: str, verb: Literal["approve", "reject"]
) -> Response:
    (terms, caller), form = await _admit(request, token), await pages.read_form(request)
    backend = backend_of(request)

    def decide(tx: Transaction) -> HistoryEntry:
        admit = partial(approvals.require_open_link, terms=terms)
        return decisions.decide(tx, caller, terms.id, verb, form, admit)

    try:
        decided = await backend.run(decide)
    except (InvalidInput, Forbidden) as error:
        return await _page(
            request, token, pages.status_of(error), **after_a_refusal(error, verb, form)
        )
    await decisions.await_outcome(backend, terms.id)
    effect = await backend.run(reading.get_effect, terms.id)
    return pages.render_page(request, "by_link_done", {"decided": decided, "effect": effect})
