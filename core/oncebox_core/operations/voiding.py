"""Take back the approvals that a stolen token gave."""

from dataclasses import dataclass, field
from typing import Any

from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox.states import CANCELLABLE, State
from oncebox_core.operations.moving import move
from oncebox_core.operations.orders import Order, lock
from oncebox_core.store.audit import history
from oncebox_core.store.effects import given_approvals
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Voided


@dataclass(slots=True)
class Voiding:
    """Those in `too_late` have been sent, or may have been."""

    voided: list[int] = field(default_factory=list)
    too_late: list[int] = field(default_factory=list)


def void_approvals(database: Database, token_name: str, actor: str) -> Voiding:
    """This includes those that it gave as a delegate."""
    token, voiding = f"token:{token_name}", Voiding()
    for effect_id in database.run(given_approvals.by, token):
        (
            voiding.voided if database.run(_void, effect_id, token, actor) else voiding.too_late
        ).append(effect_id)
    return voiding


def _void(tx: Transaction, effect_id: int, token: str, actor: str) -> bool:
    job = lock(tx, effect_id, Order(actor))
    approvals = job.approvals or []
    kept = [each for each in approvals if token not in (each["by"], each.get("through"))]
    reason = f"{actor} voided the approval by {token}."
    if job.state == State.FAILED:  # A retry would otherwise still count it.
        given_approvals.replace(tx, job.id, kept)
        history.note(tx, job.id, "voided", actor, reason)
        return True
    if job.state not in CANCELLABLE or job.frozen:
        return False
    # A correction clears the approvals before it, so the first is the corrector's, if anyone's is.
    before = _payload_before_correction(tx, job) if approvals[:1] != kept[:1] else None
    voided = Voided(
        **job.standing(),
        to_state=State.PROPOSED,
        event="voided",
        reason=reason if before is None else f"{reason} Its correction is taken back too.",
        approvals=kept if before is None else [],
        correction=before,
    )
    return bool(move(tx, [voided], actor))


def _payload_before_correction(tx: Transaction, job: Job) -> dict[str, Any] | None:
    corrections = [e for e in history.read(tx, job.id) if "previous_payload" in (e.detail or {})]
    is_theirs = corrections and corrections[-1].actor == (job.approvals or [])[0]["by"]
    return corrections[-1].detail["previous_payload"] if is_theirs else None
