"""Approve or reject an effect that waits for a person."""

from collections.abc import Mapping
from typing import Any

from oncebox._postgres import reading
from oncebox._postgres.transactions import Db
from oncebox.errors import Forbidden
from oncebox.models import Effect
from oncebox.states import State
from oncebox_core.operations.interventions import CORRECT, Order, corrected, lock, wrong_state
from oncebox_core.operations.rules import may_approve
from oncebox_core.operations.scopes import job_scope, request_digest
from oncebox_core.store import catalogs
from oncebox_core.store.effects.queue import Job
from oncebox_core.store.effects.transitions import Move, Transition


class _Approval(Move, kw_only=True):
    approvals: list[dict[str, Any]]
    verdict: dict[str, Any]
    correction: dict[str, Any] | None


_APPROVE = Transition(
    fields="approvals jsonb, verdict jsonb, correction jsonb",
    changes=f"due_at = clock_timestamp(), approvals = m.approvals, verdict = m.verdict, {CORRECT}",
)
_REJECT = Transition(changes="due_at = clock_timestamp()")


def approve(
    db: Db, effect_id: int, order: Order, changes: Mapping[str, Any] | None = None
) -> Effect:
    """Once it has its approvals, it goes through the gate again, on fresh facts.

    A repeat reports the saved decision. A correction voids the approvals given before it.
    """
    job = lock(db, effect_id, Order(order.actor))
    correction, detail = corrected(db, job, changes)
    approvals = [] if correction else job.approvals or []
    is_waiting = job.state == State.AWAITING_APPROVAL
    is_repeat = any(each["by"] == order.actor or not is_waiting for each in approvals)
    if is_repeat and not _was_rejected(db, job):
        return reading.get_effect(db, effect_id)
    if not is_waiting or job.verdict is None or job.catalog_version is None:
        raise wrong_state(job, "Only an effect that awaits approval can be approved")
    order.require_as_seen(job)
    _require_approver(db, job, order.actor)
    verdict = job.verdict
    if correction:
        kind = catalogs.stored_kind(db, job.kind, job.catalog_version)
        scope = job_scope(job, kind).plus(payload=correction)
        verdict = verdict | {"request": request_digest(kind, scope)}
    approvals = [*approvals, {"by": order.actor, "at": job.now, "reason": order.reason}]
    lacking = verdict["approvals"] - len(approvals)
    move = _Approval(
        **job.standing(),
        to_state=State.AWAITING_APPROVAL if lacking > 0 else State.PROPOSED,
        event="approved",
        reason=order.says("Approved") + f" It needs {lacking} more." * (lacking > 0),
        detail=detail,
        approvals=approvals,
        verdict=verdict,
        correction=correction,
    )
    _APPROVE.apply(db, [move], order.actor)
    return reading.get_effect(db, effect_id)


def reject(db: Db, effect_id: int, order: Order) -> Effect:
    """The rejection stands: no corrected payload replaces it."""
    job = lock(db, effect_id, order)
    if not _was_rejected(db, job):
        if job.state != State.AWAITING_APPROVAL:
            raise wrong_state(job, "Only an effect that awaits approval can be rejected")
        reason = order.says("Rejected")
        move = Move(**job.standing(), to_state=State.REJECTED, event="declined", reason=reason)
        _REJECT.apply(db, [move], order.actor)
    return reading.get_effect(db, effect_id)


def _was_rejected(db: Db, job: Job) -> bool:
    return job.state == State.REJECTED and bool(_actors(db, job, ["declined"]))


def _actors(db: Db, job: Job, events: list[str]) -> list[str]:
    return db.values(
        """SELECT actor FROM oncebox.history
           WHERE effect_id = :id AND event = ANY (CAST(:events AS text[]))""",
        id=job.id,
        events=events,
    )


def _require_approver(db: Db, job: Job, actor: str) -> None:
    if actor in _actors(db, job, ["recorded", "replaced"]):
        raise Forbidden(f"{actor} recorded effect {job.id}, so someone else must approve it.")
    named = (job.verdict or {}).get("approvers", [])
    if not may_approve(actor, named):
        raise Forbidden(
            f"Effect {job.id} must be approved by {' or '.join(named)}, not by {actor}."
        )
