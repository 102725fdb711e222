"""End what has waited too long, and erase what has been kept long enough."""

from dataclasses import dataclass

from oncebox._limits import checked_name
from oncebox._postgres.transactions import Transaction
from oncebox.errors import NotFound
from oncebox.states import State
from oncebox_core.durations import format_duration
from oncebox_core.operations.moving import move
from oncebox_core.operations.orders import Order
from oncebox_core.store.effects import erasure, queue
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Move

BATCH = 200


def expiry(job: Job, expires_after: float) -> Move | None:
    """Only what was never sent expires."""
    if job.frozen or (job.now - job.waiting_since).total_seconds() < expires_after:
        return None
    reason = f"Expired: it was not sent within {format_duration(expires_after)}. {job.reason or ''}"
    return Move(**job.standing(), to_state=State.CANCELLED, event="expired", reason=reason.strip())


def expire(tx: Transaction, kind: str, expires_after: float, actor: str) -> int:
    """Cancel one batch, and return its size."""
    jobs = queue.lock_waiting_longer(tx, kind, expires_after, BATCH)
    return len(move(tx, filter(None, (expiry(job, expires_after) for job in jobs)), actor))


def prune(tx: Transaction, kind: str, keep_for: float, actor: str) -> int:
    """Erase one batch, and return its size."""
    ids = erasure.lock_kept_long_enough(tx, kind, keep_for, BATCH)
    erasure.erase(tx, ids, actor, f"Erased, {format_duration(keep_for)} after it ended.")
    return len(ids)


@dataclass(frozen=True, slots=True)
class Erased:
    erased: list[int]
    still_needed: list[int]


def erase(tx: Transaction, key: str, order: Order) -> Erased:
    """`key` is an effect's or an event's. Notifications and reversals go too, as they quote it."""
    ids = erasure.lock_under_key(tx, checked_name("key", key))
    if not ids:
        raise NotFound(f"No effect has the key {key}. `oncebox list` shows the keys.")
    erasure.erase(tx, erasure.no_longer_needed(tx, ids), order.actor, order.says("Erased"))
    erased = erasure.already_erased(tx, ids)
    return Erased(erased, sorted({*ids} - {*erased}))
