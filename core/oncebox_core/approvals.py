"""Approvals: who may decide, their decisions, the links that ask them, and voiding a stolen token's."""

import base64
import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Raw, Struct, structs

from oncebox.errors import Forbidden, InvalidInput, WrongState
from oncebox.shared import reading
from oncebox.shared.database import Database
from oncebox.shared.jsontext import dumps, encode
from oncebox.shared.limits import storable
from oncebox.shared.models import Effect, HistoryEntry
from oncebox.shared.transactions import Transaction, id_array
from oncebox.states import CANCELLABLE, State
from oncebox_core import catalog, gate, retention
from oncebox_core.catalog import Asking, ExpressionError, Kind, bare_name, person
from oncebox_core.effects import Job, Move, follow_ups, history, job_scope, jobs, move
from oncebox_core.effects.follow_ups import record_or_hold
from oncebox_core.effects.jobs import read_by_ids, set_columns
from oncebox_core.effects.moves import CORRECT, DUE_NOW, Held
from oncebox_core.effects.scopes import request_digest
from oncebox_core.gate import may_approve, may_delegate
from oncebox_core.interventions import Order, corrected, lock_for_order, wrong_state


def approve(
    tx: Transaction, effect_id: int, order: Order, changes: Mapping[str, Any] | None = None
) -> Effect:
    """Once it has its approvals, it goes through the gate again, on fresh facts.

    A repeat reports the saved decision. A correction voids the approvals given before it, and goes
    through the gate at once, so that the next approver sees the facts of the corrected request.
    """
    job = lock_for_order(tx, effect_id, Order(order.actor))
    approvals = [] if corrected(tx, job, changes)[0] else job.approvals or []
    is_repeat = has_approved(order.actor, approvals) or (approvals and not _awaits_approval(job))
    if not is_repeat or _was_rejected(tx, job):
        move(tx, [plan_approval(tx, job, order, changes)], order.actor)
    return reading.get_effect(tx, effect_id)


def _awaits_approval(job: Job) -> bool:
    """A corrected request that is at the gate may still lack approvals."""
    needed = (job.verdict or {}).get("approvals", 1)
    is_at_the_gate = job.state == State.PROPOSED and 0 < len(job.approvals or []) < needed
    return job.state == State.AWAITING_APPROVAL or is_at_the_gate


def plan_approval(
    tx: Transaction, job: Job, order: Order, changes: Mapping[str, Any] | None = None
) -> Move:
    correction, detail = corrected(tx, job, changes)
    approvals = [] if correction else job.approvals or []
    is_at_the_gate = job.state == State.PROPOSED
    if not _awaits_approval(job) or job.verdict is None:
        raise wrong_state(job, "Only an effect that awaits approval can be approved")
    if has_approved(order.actor, approvals):
        raise WrongState("You have approved this. It needs someone else too.")
    order.require_as_seen(job)
    if order.revision is None and _was_shown_otherwise(tx, job):
        raise WrongState(
            f"Effect {job.id} has changed since it was first sent to review. Look at it again, and give "
            f"the revision that you saw, which is now {job.revision}: --revision, or `revision` in the API."
        )
    if is_recorder(tx, job.id, order.actor):
        raise Forbidden(f"{order.actor} recorded effect {job.id}, so someone else must approve it.")
    _require_named(job, order)
    verdict = _as_corrected(tx, job, correction) if correction else job.verdict
    given = {"by": order.actor, "at": job.now, "reason": order.reason}
    approvals = [*approvals, given | ({"through": order.through} if order.through else {})]
    lacking = verdict["approvals"] - len({person(each["by"]) for each in approvals})
    reason = order.says("Approved")
    if lacking > 0:
        reason += f" It needs {lacking} more."
    stays = lacking > 0 and not (correction or is_at_the_gate)
    return (ApprovedAtTheGate if is_at_the_gate else Approved).of(
        job,
        State.AWAITING_APPROVAL if stays else State.PROPOSED,
        "approved",
        reason,
        detail=order.detail(detail),
        lacking=lacking,
        approvals=approvals,
        verdict=verdict,
        correction=correction,
    )


def _was_shown_otherwise(tx: Transaction, job: Job) -> bool:
    """Whether an earlier revision went to review, so that an approval which names none is ambiguous."""
    return any(
        entry.state == State.AWAITING_APPROVAL and entry.revision < job.revision
        for entry in history.read(tx, job.id)
    )


def _as_corrected(tx: Transaction, job: Job, correction: dict[str, Any]) -> dict[str, Any]:
    """The verdict, with its request digest and budget amounts updated for the corrected payload."""
    assert job.verdict and job.catalog_version
    kind = catalog.stored_kind(tx, job.kind, job.catalog_version)
    scope = job_scope(
        structs.replace(job, payload=Raw(encode(jobs.as_stored(tx, correction)))), kind
    )
    verdict: dict[str, Any] = job.verdict | {"request": request_digest(kind, scope)}
    with suppress(ExpressionError):
        amounts = {share.budget.name: share.amount for share in gate.shares(kind, scope)}
        if standings := verdict.get("budgets"):
            verdict["budgets"] = [
                each | {"amount": amounts.get(each["name"], each["amount"])} for each in standings
            ]
    return verdict


def reject(tx: Transaction, effect_id: int, order: Order) -> Effect:
    """The rejection stands: no corrected payload replaces it."""
    job = lock_for_order(tx, effect_id, order)
    if _was_rejected(tx, job):
        _require_named(job, order)
    else:
        move(tx, [plan_rejection(tx, job, order)], order.actor)
    return reading.get_effect(tx, effect_id)


def plan_rejection(tx: Transaction, job: Job, order: Order) -> Move:
    if job.state != State.AWAITING_APPROVAL:
        raise wrong_state(job, "Only an effect that awaits approval can be rejected")
    _require_named(job, order)
    return Move.of(job, State.REJECTED, "declined", order.says("Rejected"), detail=order.detail())


def with_corrections_sent_back(
    tx: Transaction, moves: Iterable[Move], *, or_held: bool = False
) -> list[Move]:
    """The same moves, except that a person's correction which would be rejected is taken back.

    With `or_held`, so is one that cannot be judged, since nobody can correct an effect that is held.
    """
    moves = list(moves)
    stopped = [
        each.id
        for each in moves
        if each.event == "rejected"
        or (
            or_held
            and isinstance(each, Held)
            and (each.hold_type, each.to_state) == ("fault", State.WAITING)
        )
    ]
    fresh = history.unjudged_corrections(tx, stopped)
    return [_taken_back(tx, fresh[each.id], each) if each.id in fresh else each for each in moves]


def _taken_back(tx: Transaction, correction: HistoryEntry, stop: Move) -> Move:
    job, before = jobs.read_job(tx, stop.id), correction.detail["previous_payload"]
    was_approval, why = correction.event == "approved", (stop.reason or "").rstrip(".")
    what = "could not be checked" if isinstance(stop, Held) else "did not pass"
    return SentBack(
        id=stop.id,
        from_state=stop.from_state,
        revision=stop.revision,
        attempt=stop.attempt,
        to_state=State.AWAITING_APPROVAL if was_approval else State.FAILED,
        event="sent_back",
        reason=f"The correction by {correction.actor} {what}: {why}. Nothing was sent, and the request "
        f"is as it was before.{' Earlier approvals must be given again.' * was_approval}",
        correction=before,
        verdict=_as_corrected(tx, job, before) if was_approval else None,
    )


def has_approved(actor: str, approvals: list[dict[str, Any]] | None) -> bool:
    return any(person(each["by"]) == person(actor) for each in approvals or [])


def is_recorder(tx: Transaction, effect_id: int, actor: str) -> bool:
    return person(actor) in map(person, history.actors(tx, effect_id, "recorded", "replaced"))


def _was_rejected(tx: Transaction, job: Job) -> bool:
    return job.state == State.REJECTED and bool(history.actors(tx, job.id, "declined"))


def _require_named(job: Job, order: Order) -> None:
    verdict = job.verdict or {}
    named = verdict.get("approvers", [])
    if order.through and not may_delegate(order.through, verdict):
        raise Forbidden(
            f"The rule for effect {job.id} does not list {order.through} in its `delegates`, so "
            f"it cannot decide for anyone."
        )
    if not may_approve(order.actor, named):
        raise Forbidden(
            f"Effect {job.id} must be approved by {' or '.join(named)}, not by {order.actor}. "
            "Nobody else can reject it either."
        )


def _approved_by(tx: Transaction, actor: str) -> list[int]:
    """The effects that this actor approved, directly or as a delegate, unless they were stopped anyway."""
    tx.allow(3600)  # This scans the table, since an index would slow every move.
    return tx.values(
        """SELECT id FROM oncebox.effect WHERE (state = 'failed' OR NOT oncebox.did_not_happen(state))
             AND (approvals @> CAST(:direct AS jsonb) OR approvals @> CAST(:delegated AS jsonb))
           ORDER BY id""",
        direct=dumps([{"by": actor}]),
        delegated=dumps([{"through": actor}]),
    )


class ApprovalState(Struct, frozen=True):
    id: int
    tenant: str | None
    recorded_by: str
    approvers: list[str]
    approvals: list[dict[str, Any]] | None


def approval_states(tx: Transaction, ids: list[int]) -> list[ApprovalState]:
    """Each effect's recorder, named approvers and approvals, which decide who may still approve it."""
    return tx.objects(
        ApprovalState,
        """SELECT e.id, nullif(e.tenant, '') AS tenant, e.approvals,
                  coalesce(e.verdict -> 'approvers', '[]') AS approvers,
                  (SELECT recorded_by FROM oncebox.intent WHERE id = e.id)
           FROM oncebox.effect e WHERE e.id = ANY (CAST(:ids AS bigint[])) ORDER BY e.id""",
        ids=id_array(ids),
    )


SECRET_VARIABLE, SHORTEST_SECRET = "ONCEBOX_LINK_SECRET", 32
LINK_TOKEN = re.compile(
    r"([1-9][0-9]{0,17})-([0-9]{1,9})-([0-9a-f]{16})-([A-Za-z0-9_-]{1,400})-([0-9a-f]{32})"
)


@dataclass(frozen=True, slots=True)
class LinkTerms:
    """What a link is good for. `request` is the start of the request's digest."""

    id: int
    kind: str
    key: str
    revision: int
    request: str
    approver: str

    @classmethod
    def of(cls, job: Job, approver: str) -> "LinkTerms":
        request = (job.verdict or {}).get("request", "")[:16]
        return cls(job.id, job.kind, job.key, job.revision, request, approver)

    def signature(self, secret: str) -> str:
        signed = encode([self.id, self.kind, self.key, self.revision, self.request, self.approver])
        return hmac.digest(secret.encode(), signed, "sha256").hex()[:32]

    def token(self, secret: str) -> str:
        name = base64.urlsafe_b64encode(self.approver.encode()).decode().rstrip("=")
        return f"{self.id}-{self.revision}-{self.request}-{name}-{self.signature(secret)}"

    @property
    def actor(self) -> str:
        return f"link:{self.approver}"


def verify_link(tx: Transaction, token: str, secret: str) -> LinkTerms:
    """Check a link's signature. An altered link reveals nothing, not even whether its effect exists."""
    if parts := LINK_TOKEN.fullmatch(token):
        with suppress(ValueError):
            approver = base64.urlsafe_b64decode(parts[4] + "==").decode()
            for effect_id, kind, key in follow_ups.effects_that_had_id(tx, int(parts[1])):
                terms = LinkTerms(int(parts[1]), kind, key, int(parts[2]), parts[3], approver)
                if hmac.compare_digest(terms.token(secret), token):
                    return replace(terms, id=effect_id)
    raise Forbidden(
        "This link is not one of ours, or a part of it was altered or cut off. Open it from the message again."
    )


def is_outdated_ask(tx: Transaction, ask: dict[str, Any]) -> bool:
    """Whether the request that an unsent link is for has been decided, or has changed."""
    job = jobs.read_job(tx, ask["terms"]["id"])
    return job.state != State.AWAITING_APPROVAL or job.revision != ask["terms"]["revision"]


def require_open_link(tx: Transaction, terms: LinkTerms) -> None:
    """Say why a genuine link can no longer decide anything."""
    job = jobs.read_job(tx, terms.id)
    decision = history.last_decisions(tx, [terms.id]).get(terms.id)
    is_own = (
        decision and decision.event == "declined" and person(decision.actor) == person(terms.actor)
    )
    if is_own or has_approved(terms.actor, job.approvals):
        raise WrongState(
            f"This link is used: you have {'rejected' if is_own else 'approved'} this request."
        )
    is_overdue = retention.expiry(job, catalog.newest_kind(tx, job.kind).expires_after)
    if history.actors(tx, job.id, "expired") or (
        job.state == State.AWAITING_APPROVAL and is_overdue
    ):
        raise WrongState("This link has expired with its request, which was not decided in time.")
    if job.state != State.AWAITING_APPROVAL:
        last = f" {decision.reason}" if decision else ""
        last += " They corrected it first." if decision and "set" in (decision.detail or {}) else ""
        raise WrongState(
            f"This request no longer needs a decision. It is {job.state.replace('_', ' ')}.{last}"
        )
    if LinkTerms.of(job, terms.approver) != terms or not may_approve(
        terms.actor, (job.verdict or {})["approvers"]
    ):
        raise WrongState(
            "This link is for an earlier version of the request, which has changed since. "
            "If the new one needs you, it comes with a link of its own."
        )


ASKER = "oncebox:ask"


def ask_approvers(tx: Transaction, moves: Iterable[Move]) -> None:
    """Send an approval link to each named approver of the effects that these moves sent to review."""
    ids = [each.id for each in moves if each.to_state == State.AWAITING_APPROVAL]
    for job in read_by_ids(tx, ids) if ids else ():
        if job.state != State.AWAITING_APPROVAL or not (job.verdict and job.catalog_version):
            continue
        kind = catalog.stored_kind(tx, job.kind, job.catalog_version)
        rule = next((each for each in kind.policy or [] if each.name == job.verdict["rule"]), None)
        if rule and rule.ask:
            for approver in {person(name): name for name in job.verdict["approvers"]}.values():
                if not (has_approved(approver, job.approvals) or is_recorder(tx, job.id, approver)):
                    _ask(tx, job, kind, rule.ask, approver)


def _ask(tx: Transaction, job: Job, kind: Kind, asking: Asking, approver: str) -> None:
    # Nobody can have put this in a payload, so only the catalog says where the link will stand.
    marker = f"https://link.invalid/{secrets.token_hex(16)}"
    whom = hashlib.sha256(approver.encode()).hexdigest()[:12]
    suffix = (
        f"ask-{follow_ups.lasting_name(job.kind, job.key)}.{job.revision}.{job.generation}.{whom}"
    )
    if resolved := len(history.actors(tx, job.id, "resolved")):  # Its revision has not changed.
        suffix += f".{resolved}"
    try:
        receipt = record_or_hold(
            tx, job, kind, asking, suffix, ASKER, approver=bare_name(approver), link=marker
        )
        if not receipt.created:
            raise InvalidInput(f"Its key is taken, by effect {receipt.id}.")
    except InvalidInput as error:  # It can still be approved in the console.
        history.note(
            tx, job.id, "ask_failed", ASKER, storable(f"Could not ask {approver}: {error}")
        )
        return
    set_columns(tx, receipt.id, ask={"marker": marker, "terms": LinkTerms.of(job, approver)})
    history.note(tx, job.id, "asked", ASKER, f"Asked {approver}, by effect {receipt.id}.")


@dataclass(slots=True)
class Voiding:
    """The effects whose approval was voided. Those in `too_late` have been sent, or may have been."""

    voided: list[int] = field(default_factory=list)
    too_late: list[int] = field(default_factory=list)


def void_approvals(database: Database, token_name: str, actor: str) -> Voiding:
    """Take back a token's approvals, including those that it gave as a delegate."""
    token, voiding = f"token:{token_name}", Voiding()
    for effect_id in database.run(_approved_by, token):
        was_in_time = database.run(_void, effect_id, token, actor)
        (voiding.voided if was_in_time else voiding.too_late).append(effect_id)
    return voiding


def _void(tx: Transaction, effect_id: int, token: str, actor: str) -> bool:
    job = lock_for_order(tx, effect_id, Order(actor))
    approvals = job.approvals or []
    kept = [each for each in approvals if token not in (each["by"], each.get("through"))]
    reason = f"{actor} voided the approval by {token}."
    if job.state == State.FAILED:  # A retry would otherwise still count it.
        set_columns(tx, job.id, approvals=kept)
        history.note(tx, job.id, "voided", actor, reason)
        return True
    if job.state not in CANCELLABLE or job.frozen:
        return False
    # A correction clears the approvals before it, so the first is the corrector's, if anyone's is.
    before = _payload_before_correction(tx, job) if approvals[:1] != kept[:1] else None
    voided = Voided.of(
        job,
        State.PROPOSED,
        "voided",
        reason if before is None else f"{reason} Its correction is taken back too.",
        approvals=kept if before is None else [],
        correction=before,
    )
    return bool(move(tx, [voided], actor))


def _payload_before_correction(tx: Transaction, job: Job) -> dict[str, Any] | None:
    corrections = [e for e in history.read(tx, job.id) if "previous_payload" in (e.detail or {})]
    is_theirs = corrections and corrections[-1].actor == (job.approvals or [])[0]["by"]
    return corrections[-1].detail["previous_payload"] if is_theirs else None


class Approved(Move, kw_only=True):
    CHANGES = f"{DUE_NOW}, {CORRECT}, approvals = m.approvals, verdict = m.verdict"

    lacking: int
    approvals: list[dict[str, Any]]
    verdict: dict[str, Any]
    correction: dict[str, Any] | None


class ApprovedAtTheGate(Approved, kw_only=True):
    """The revision rises, so that a verdict which did not count the approval is dropped."""

    CHANGES = f"""{DUE_NOW}, revision = e.revision + 1, approvals = m.approvals, verdict = m.verdict,
                  correction = coalesce(m.correction, e.correction)"""


class SentBack(Move, kw_only=True):
    """`correction` is the payload as it was before the person changed it."""

    CHANGES = f"{DUE_NOW}, {CORRECT}, approvals = '[]', verdict = coalesce(m.verdict, e.verdict)"

    correction: dict[str, Any]
    verdict: dict[str, Any] | None


class Voided(Move, kw_only=True):
    """The revision rises, so that a verdict which counted the approval is dropped."""

    CHANGES = f"""{DUE_NOW}, revision = e.revision + 1, approvals = m.approvals,
                  correction = coalesce(m.correction, e.correction)"""

    approvals: list[dict[str, Any]]
    correction: dict[str, Any] | None
