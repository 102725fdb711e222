"""Approve or reject an effect that waits for a person."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from oncebox._jsontext import encode
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden
from oncebox.models import Effect
from oncebox.states import State
from oncebox_core.operations.corrections import corrected
from oncebox_core.operations.moving import move
from oncebox_core.operations.orders import Order, lock, wrong_state
from oncebox_core.operations.rules import may_approve
from oncebox_core.operations.scopes import job_scope, request_digest
from oncebox_core.store import catalogs
from oncebox_core.store.audit import history
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Approved, Move


def approve(
    tx: Transaction, effect_id: int, order: Order, changes: Mapping[str, Any] | None = None
) -> Effect:
    """Once it has its approvals, it goes through the gate again, on fresh facts.

    A repeat reports the saved decision. A correction voids the approvals given before it.
    """
    job = lock(tx, effect_id, Order(order.actor))
    correction, detail = corrected(tx, job, changes)
    approvals = [] if correction else job.approvals or []
    is_waiting = job.state == State.AWAITING_APPROVAL
    is_repeat = any(each["by"] == order.actor or not is_waiting for each in approvals)
    if is_repeat and not _was_rejected(tx, job):
        return reading.get_effect(tx, effect_id)
    if not is_waiting or job.verdict is None or job.catalog_version is None:
        raise wrong_state(job, "Only an effect that awaits approval can be approved")
    order.require_as_seen(job)
    _require_approver(tx, job, order.actor)
    verdict = job.verdict
    if correction:
        kind = catalogs.stored_kind(tx, job.kind, job.catalog_version)
        scope = job_scope(replace(job, payload=Raw(encode(correction))), kind)
        verdict = verdict | {"request": request_digest(kind, scope)}
    approvals = [*approvals, {"by": order.actor, "at": job.now, "reason": order.reason}]
    lacking = verdict["approvals"] - len(approvals)
    reason = order.says("Approved")
    if lacking > 0:
        reason += f" It needs {lacking} more."
    approved = Approved(
        **job.standing(),
        to_state=State.AWAITING_APPROVAL if lacking > 0 else State.PROPOSED,
        event="approved",
        reason=reason,
        detail=detail,
        approvals=approvals,
        verdict=verdict,
        correction=correction,
    )
    move(tx, [approved], order.actor)
    return reading.get_effect(tx, effect_id)


def reject(tx: Transaction, effect_id: int, order: Order) -> Effect:
    """The rejection stands: no corrected payload replaces it."""
    job = lock(tx, effect_id, order)
    if not _was_rejected(tx, job):
        if job.state != State.AWAITING_APPROVAL:
            raise wrong_state(job, "Only an effect that awaits approval can be rejected")
        reason = order.says("Rejected")
        declined = Move(**job.standing(), to_state=State.REJECTED, event="declined", reason=reason)
        move(tx, [declined], order.actor)
    return reading.get_effect(tx, effect_id)


def _was_rejected(tx: Transaction, job: Job) -> bool:
    return job.state == State.REJECTED and bool(history.actors(tx, job.id, "declined"))


def _require_approver(tx: Transaction, job: Job, actor: str) -> None:
    if actor in history.actors(tx, job.id, "recorded", "replaced"):
        raise Forbidden(f"{actor} recorded effect {job.id}, so someone else must approve it.")
    named = (job.verdict or {}).get("approvers", [])
    if not may_approve(actor, named):
        raise Forbidden(
            f"Effect {job.id} must be approved by {' or '.join(named)}, not by {actor}."
        )
