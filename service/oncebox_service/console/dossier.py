"""What a person needs to know to judge one effect."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from urllib.parse import quote

from oncebox._postgres.transactions import Transaction
from oncebox.models import Effect, HistoryEntry
from oncebox.states import State
from oncebox_core.catalog.expressions.errors import ExpressionError, UnfitValue
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations import budgets
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store import catalogs
from oncebox_core.store.access.callers import Caller
from oncebox_core.store.audit import history
from oncebox_core.store.effects import holds, jobs, search
from oncebox_core.store.effects.stopped_calls import StoppedCall
from oncebox_core.store.stats import dispatchers
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders.mail import message_token
from oncebox_service.presenting import timeline

_MOST_BEHIND = 20


@dataclass(slots=True)
class Dossier:
    """`kind` is None if only a newer release can read it."""

    effect: Effect
    kind: Kind | None
    history: list[HistoryEntry]
    destination: str | None = None
    request: Any = None
    reference: tuple[str, str] | None = None
    budgets: list[dict[str, Any]] = field(default_factory=list)

    judged_at: datetime | None = None
    # It has a lease, but its dispatcher shows no sign of life.
    is_abandoned: bool = False
    blocker: Effect | None = None
    behind: list[Effect] = field(default_factory=list)
    # These are the effects that it may repeat, less any that the reader may not see.
    twins: list[Effect] = field(default_factory=list)
    stops: list[StoppedCall] = field(default_factory=list)

    def entries(self, *events: str) -> list[HistoryEntry]:
        return [entry for entry in self.history if entry.event in events]


def readable_kind(tx: Transaction, name: str, version: int | None = None) -> Kind | None:
    with suppress(catalogs.UnreadableKind):
        return (
            catalogs.stored_kind(tx, name, version) if version else catalogs.newest_kind(tx, name)
        )
    return None


def compile_dossier(tx: Transaction, effect: Effect, caller: Caller) -> Dossier:
    kind = readable_kind(tx, effect.kind, effect.catalog_version)
    dossier = Dossier(effect, kind, history.read(tx, effect.id))
    job = jobs.read_job(tx, effect.id)
    dossier.judged_at = job.gated_at
    twins = search.by_ids(tx, effect.twins)[::-1] if effect.twins else []
    dossier.twins = [each for each in twins if caller.sees(each.kind)]
    dossier.stops = timeline.stops_around(tx, effect, caller.kinds)
    if effect.state == State.RUNNING:
        dossier.is_abandoned = not dispatchers.is_answering(
            tx, dossier.entries("claimed")[-1].actor
        )
    is_stuck = job.state == State.WAITING and job.hold_type == "success"
    awaited = int(job.hold_key) if is_stuck and job.hold_key else None
    behind = holds.waiting_for(tx, effect.id, _MOST_BEHIND)
    for other in filter(
        lambda each: caller.sees(each.kind), search.by_ids(tx, [*behind, awaited or 0])
    ):
        if other.id == awaited:
            dossier.blocker = other
        else:
            dossier.behind.insert(0, other)
    if kind and not effect.erased:
        scope = job_scope(job, kind).plus(provider_key=effect.provider_key or "")
        with suppress(ExpressionError, UnfitValue):  # A new effect may not render yet.
            dossier.reference = _reference(kind, effect)
            dossier.destination, dossier.request = _request(kind, scope)
        if effect.state == State.AWAITING_APPROVAL:
            dossier.budgets = _budgets(tx, readable_kind(tx, effect.kind) or kind, scope, effect)
    return dossier


def _request(kind: Kind, scope: Scope) -> tuple[str, Any]:
    """Where it goes, and its fields. Secrets stay unexpanded."""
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
    return f"The function {kind.python or kind.function}", scope.values["payload"]


def _reference(kind: Kind, effect: Effect) -> tuple[str, str] | None:
    """What the provider calls it, and its value. None if the request carried none."""
    key, keyed = effect.provider_key, kind.keyed
    if key is None or not effect.attempt:
        return None
    if kind.smtp:
        return "Message-ID contains", message_token(effect.kind, effect.idempotency_key, key)
    if keyed:
        return keyed.key_header or keyed.key_field or "Provider key", key
    is_carried = kind.python or kind.function or "provider_key" in str(kind.request_source)
    return ("Reference", key) if is_carried or (kind.http and kind.http.sign) else None


def _budgets(tx: Transaction, kind: Kind, scope: Scope, effect: Effect) -> list[dict[str, Any]]:
    """Budgets are read afresh, since others may have spent from them while this effect waited."""
    try:
        shares = budgets.shares(kind, scope)
    except ExpressionError:
        return []
    ledger = budgets.read_ledger(tx, shares, [effect.id], lock=False)
    return [
        ledger.standing(share) | {"budget": share.budget, "limit": share.limit} for share in shares
    ]


def result_fields(tx: Transaction, name: str) -> dict[str, bool]:
    """What a person may give as the result of doubt, and whether something else will read it."""
    written = catalogs.newest_definitions(tx)
    own = written.get(name, {})
    read = re.findall(rf"\bresults\.{re.escape(name)}\.(\w+)", str(written))
    read += re.findall(r"\bresult\.(\w+)", str([own.get("undo"), own.get("notify")]))
    declared = own["result"] if isinstance(own.get("result"), dict) else []
    return dict.fromkeys(declared, False) | dict.fromkeys(read, True) or {"reference": False}
