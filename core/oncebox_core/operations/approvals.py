"""Approve or reject an effect that waits for a person."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Raw, structs

from oncebox._jsontext import encode
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, WrongState
from oncebox.models import Effect
from oncebox.states import State
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.operations import budgets
from oncebox_core.operations.corrections import corrected
from oncebox_core.operations.moving import move
from oncebox_core.operations.orders import Order, lock, wrong_state
from oncebox_core.operations.rules import may_approve, may_delegate
from oncebox_core.operations.scopes import job_scope, request_digest
from oncebox_core.people import person
from oncebox_core.store import catalogs
from oncebox_core.store.audit import history
from oncebox_core.store.effects import jobs
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Approved, ApprovedAtTheGate, Move


def approve(
    tx: Transaction, effect_id: int, order: Order, changes: Mapping[str, Any] | None = None
) -> Effect:
    """Once it has its approvals, it goes through the gate again, on fresh facts.

    A repeat reports the saved decision. A correction voids the approvals given before it, and goes
    through the gate at once, so that the next approver sees the facts of the corrected request.
    """
    job = lock(tx, effect_id, Order(order.actor))
    correction, detail = corrected(tx, job, changes)
    approvals = [] if correction else job.approvals or []
    is_at_the_gate = job.state == State.PROPOSED and 0 < len(job.approvals or []) < (
        job.verdict or {}
    ).get("approvals", 1)
    is_waiting = job.state == State.AWAITING_APPROVAL or is_at_the_gate
    is_repeat = has_approved(order.actor, approvals) or (approvals and not is_waiting)
    if is_repeat and not _was_rejected(tx, job):
        return reading.get_effect(tx, effect_id)
    if not is_waiting or job.verdict is None:
        raise wrong_state(job, "Only an effect that awaits approval can be approved")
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
    approved = (ApprovedAtTheGate if is_at_the_gate else Approved)(
        **job.standing(),
        to_state=State.AWAITING_APPROVAL if stays else State.PROPOSED,
        event="approved",
        reason=reason,
        detail=detail,
        approvals=approvals,
        verdict=verdict,
        correction=correction,
    )
    move(tx, [approved], order.actor)
    return reading.get_effect(tx, effect_id)


def _was_shown_otherwise(tx: Transaction, job: Job) -> bool:
    """An approval that names no revision may then be a repeat, or be meant for the earlier request."""
    return any(
        entry.state == State.AWAITING_APPROVAL and entry.revision < job.revision
        for entry in history.read(tx, job.id)
    )


def _as_corrected(tx: Transaction, job: Job, correction: dict[str, Any]) -> dict[str, Any]:
    """The verdict with the request and the cost that the corrector can have expected."""
    assert job.verdict and job.catalog_version
    kind = catalogs.stored_kind(tx, job.kind, job.catalog_version)
    scope = job_scope(
        structs.replace(job, payload=Raw(encode(jobs.as_stored(tx, correction)))), kind
    )
    verdict: dict[str, Any] = job.verdict | {"request": request_digest(kind, scope)}
    with suppress(ExpressionError):
        amounts = {share.budget.name: share.amount for share in budgets.shares(kind, scope)}
        if standings := verdict.get("budgets"):
            verdict["budgets"] = [
                each | {"amount": amounts.get(each["name"], each["amount"])} for each in standings
            ]
    return verdict


def reject(tx: Transaction, effect_id: int, order: Order) -> Effect:
    """The rejection stands: no corrected payload replaces it."""
    job = lock(tx, effect_id, order)
    if order.through:
        _require_named(job, order)
    if not _was_rejected(tx, job):
        if job.state != State.AWAITING_APPROVAL:
            raise wrong_state(job, "Only an effect that awaits approval can be rejected")
        reason = order.says("Rejected")
        declined = Move(**job.standing(), to_state=State.REJECTED, event="declined", reason=reason)
        move(tx, [declined], order.actor)
    return reading.get_effect(tx, effect_id)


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
            f"Effect {job.id} must be approved by {' or '.join(named)}, not by {order.actor}."
        )
