"""Retry, dismiss, cancel or resolve one effect. Each stores who decided, and why."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import structs

from oncebox._limits import checked_json
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput, WrongState
from oncebox.models import Effect
from oncebox.states import CANCELLABLE, State
from oncebox_core.operations.corrections import corrected
from oncebox_core.operations.moving import move
from oncebox_core.operations.orders import Order, lock, wrong_state
from oncebox_core.operations.recovering import taken_as_sent
from oncebox_core.store import catalogs
from oncebox_core.store.audit import history
from oncebox_core.store.audit.history import note
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Move, Resolved, Retried

Resolution = Literal["done", "not-sent", "failed"]


def retry(
    tx: Transaction, effect_id: int, order: Order, changes: Mapping[str, Any] | None = None
) -> Effect:
    """Send a failed effect through the gate again, under a new provider key."""
    job = lock(tx, effect_id, order)
    if job.state != State.FAILED:
        raise wrong_state(job, "Only a failed effect can be retried")
    if job.erased:
        raise WrongState(f"The payload of effect {job.id} was erased, so it cannot be retried.")
    if job.followed_by:
        raise WrongState(
            f"The agent corrected effect {job.id} with effect {job.followed_by}, so a retry would "
            "do it twice. Look at that one instead."
        )
    if actor := history.withdrawn_by(tx, job.id):
        raise WrongState(
            f"{actor} cancelled or undid effect {job.id}, so it cannot be retried. "
            "If it is wanted after all, record it under a new key."
        )
    correction, detail = corrected(tx, job, changes)
    retried = Retried(
        **job.standing(),
        to_state=State.PROPOSED,
        event="retried",
        reason=order.says("Retried"),
        correction=correction,
        detail=detail,
    )
    move(tx, [retried], order.actor)
    return reading.get_effect(tx, effect_id)


def dismiss(tx: Transaction, effect_id: int, order: Order) -> Effect:
    """Say that a failure needs nothing more. It can still be retried, by its id."""
    job = lock(tx, effect_id, order)
    if job.state != State.FAILED:
        raise wrong_state(job, "Only a failed effect can be dismissed")
    if not any(entry.event == "dismissed" for entry in history.of_attempt(tx, job.id, job.attempt)):
        history.note(tx, job.id, "dismissed", order.actor, order.says("Dismissed"))
    return reading.get_effect(tx, effect_id)


def cancel(tx: Transaction, effect_id: int, order: Order) -> Effect:
    """Stop an effect. One that may have been sent ends up in doubt, not cancelled."""
    job = lock(tx, effect_id, order)
    if job.state != State.CANCELLED:
        if job.state not in CANCELLABLE:
            raise wrong_state(job, "Only an effect that is waiting to be sent can be cancelled")
        if job.lost_claim:
            return _cancel_a_forgotten_call(tx, job, order)
        state, reason = State.CANCELLED, order.says("Cancelled")
        if job.doubt_since:
            state = State.IN_DOUBT
            reason += " An earlier attempt may have reached the provider."
        elif job.progress:
            reason += " The part that its reply shows was delivered."
        cancelled = Move(**job.standing(), to_state=state, event="cancelled", reason=reason)
        move(tx, [cancelled], order.actor)
    return reading.get_effect(tx, effect_id)


def _cancel_a_forgotten_call(tx: Transaction, job: Job, order: Order) -> Effect:
    """The database has gone back in time, and only a lost claim shows that this may have been sent."""
    taken = taken_as_sent(job, catalogs.newest_kind(tx, job.kind), 0)
    move(tx, [structs.replace(taken, to_state=State.IN_DOUBT)], order.actor)
    note(tx, job.id, "cancelled", order.actor, f"{order.says('Cancelled')} It is not tried again.")
    return reading.get_effect(tx, job.id)


def resolve(
    tx: Transaction,
    effect_id: int,
    order: Order,
    as_: Resolution,
    result: Mapping[str, Any] | None = None,
) -> Effect:
    """Settle doubt. `not-sent` sends it again, under the same provider key, unless it was cancelled."""
    if result is not None and as_ != "done":
        raise InvalidInput("Only an effect that is resolved as done has a result.")
    job = lock(tx, effect_id, order)
    if job.state != State.IN_DOUBT:
        raise wrong_state(job, "Only an effect in doubt can be resolved")
    state = {"done": State.DONE, "failed": State.FAILED, "not-sent": State.PROPOSED}[as_]
    reason = order.says(f"Resolved as {as_}")
    if as_ == "not-sent" and (actor := history.withdrawn_by(tx, job.id)):
        state, reason = State.CANCELLED, f"{reason} {actor} had cancelled it, so it is not sent."
    resolved = Resolved(
        **job.standing(),
        to_state=state,
        event="resolved",
        reason=reason,
        result=None if result is None else checked_json("result", result, 64),
    )
    move(tx, [resolved], order.actor)
    return reading.get_effect(tx, effect_id)
