"""End what has waited too long, and erase what has been kept long enough."""

from dataclasses import dataclass
from datetime import datetime

from oncebox._limits import checked_name
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput, NotFound
from oncebox.states import State
from oncebox_core.durations import format_duration
from oncebox_core.operations.moving import move
from oncebox_core.operations.orders import Order
from oncebox_core.store.effects import erasure, provider_reports, queue, stopped_calls
from oncebox_core.store.effects.events import KEY_ADVICE, Event
from oncebox_core.store.effects.jobs import Job, is_full
from oncebox_core.store.effects.moves import Move
from oncebox_core.store.guards import guard_order, guard_transaction

BATCH = 200
_FROZEN_SECONDS = 10


def expiry(job: Job, expires_after: float) -> Move | None:
    """Only what was never sent expires."""
    if job.frozen or (job.now - job.waiting_since).total_seconds() < expires_after:
        return None
    reason = f"Expired: it was not sent within {format_duration(expires_after)}. {job.reason or ''}"
    return Move(**job.standing(), to_state=State.CANCELLED, event="expired", reason=reason.strip())


def expire(tx: Transaction, kind: str, expires_after: float, actor: str) -> bool:
    """Cancel one batch. Returns whether there may be more."""
    guard_transaction(tx, _FROZEN_SECONDS)
    jobs = queue.lock_waiting_longer(tx, kind, expires_after, BATCH)
    moved = move(tx, filter(None, (expiry(job, expires_after) for job in jobs)), actor)
    return bool(moved) and is_full(jobs, BATCH)


def prune(
    tx: Transaction, kind: str, keep_for: float, actor: str, since: datetime | None
) -> datetime | None:
    """Erase one batch of those that ended after `since`. Returns where to go on, if there is more."""
    guard_transaction(tx, _FROZEN_SECONDS)
    kept = erasure.kept_longer(tx, kind, keep_for, since, BATCH)
    ids = erasure.lock_no_longer_needed(tx, [each.id for each in kept])
    erasure.erase(tx, ids, actor, f"Erased, {format_duration(keep_for)} after it ended.")
    return kept[-1].finished_at if len(kept) == BATCH else None


@dataclass(frozen=True, slots=True)
class Erased:
    erased: list[int]
    still_needed: list[int]


def erase(tx: Transaction, key: str, order: Order) -> Erased:
    """`key` is an effect's or an event's. Notifications and reversals go too, as they quote it.

    So do the kept reports that have it as their reference or provider key.
    """
    guard_order(tx)
    ids = erasure.lock_under_key(tx, event := Event.named(tx, key))
    had_stops = stopped_calls.erase_of_event(tx, event, ids)
    had_reports = provider_reports.drop_naming(tx, event.tenant, key)
    if not (erasure.erase_decisions(tx, event) or ids or had_stops or had_reports):
        raise NotFound(f"No effect has the key {key}. {KEY_ADVICE}")
    erasure.erase(tx, erasure.lock_no_longer_needed(tx, ids), order.actor, order.says("Erased"))
    erased = erasure.already_erased(tx, ids)
    return Erased(erased, sorted({*ids} - {*erased}))


def erase_reports(tx: Transaction, text: str) -> int:
    """Reports that settled nothing belong to no effect, so they are found by any text in them."""
    guard_order(tx)
    if not checked_name("text", text).strip():
        raise InvalidInput("Give a text that the reports hold, such as a name.")
    return provider_reports.drop_holding(tx, text)
