"""Undo an event: cancel what is unsent, and record the reversals of what is done."""

from dataclasses import dataclass, field

from oncebox._limits import checked_name, storable
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput, NotFound
from oncebox.states import CANCELLABLE, State
from oncebox_core.catalog.expressions.language import ExpressionError
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.operations import interventions
from oncebox_core.operations.follow_ups import ended_scope, record_for
from oncebox_core.operations.orders import Order
from oncebox_core.store import catalogs
from oncebox_core.store.audit.history import note
from oncebox_core.store.effects import links, undo_requests
from oncebox_core.store.effects.jobs import Job


@dataclass(slots=True)
class Undone:
    """`reversals` maps each done effect to its reversal. While `waiting_on` has any, it is empty."""

    cancelled: list[int] = field(default_factory=list)
    waiting_on: list[int] = field(default_factory=list)
    reversals: dict[int, int] = field(default_factory=dict)
    irreversible: dict[int, str] = field(default_factory=dict)


def kinds_of(tx: Transaction, event_key: str) -> set[str]:
    return {effect.kind for effect in reading.for_event(tx, checked_name("key", event_key))}


def undo(tx: Transaction, event_key: str, order: Order) -> Undone:
    """Asking twice reverses once. If it must wait, dispatchers finish it."""
    if not kinds_of(tx, event_key):
        raise NotFound(f"No effect has the event key {event_key}. `oncebox list` shows the keys.")
    undo_requests.add(tx, event_key, order.actor, order.reason)
    return _advance(tx, event_key, order)


def resume(tx: Transaction, event_key: str) -> None:
    """Carry on with an undo that had to wait, unless another dispatcher is at it."""
    if request := undo_requests.try_lock(tx, event_key):
        _advance(tx, event_key, Order(request.actor, request.reason))


def _advance(tx: Transaction, event_key: str, order: Order) -> Undone:
    undo_requests.lock_event(tx, event_key)
    for job in undo_requests.read_event(tx, event_key):
        if job.state in CANCELLABLE:
            interventions.cancel(
                tx, job.id, Order(order.actor, order.reason or "the event is undone")
            )
    undo_requests.forbid_corrections(tx, event_key)
    jobs = undo_requests.read_event(tx, event_key)
    undone = Undone(
        cancelled=sorted(job.id for job in jobs if job.state == State.CANCELLED),
        waiting_on=sorted(job.id for job in jobs if job.state in (State.RUNNING, State.IN_DOUBT)),
    )
    if undone.waiting_on:
        return undone
    done = [job for job in jobs if job.state == State.DONE]
    previous = None
    for job in sorted(done, key=lambda job: (job.state_since, job.id), reverse=True):
        try:
            previous = undone.reversals[job.id] = _reverse(tx, job, order, previous)
        except (ExpressionError, InvalidInput) as error:
            undone.irreversible[job.id] = why = storable(str(error))
            note(tx, job.id, "undo_failed", order.actor, f"Could not be undone. {why}")
    undo_requests.remove(tx, event_key)
    return undone


def _reverse(tx: Transaction, job: Job, order: Order, previous: int | None) -> int:
    """The reversal's id. It is sent once the reversal before it has ended."""
    if earlier := links.reversal_of(tx, job.id):
        return earlier
    kind = catalogs.newest_kind(tx, job.kind)
    if kind.undo is None:
        raise InvalidInput(f"{job.kind} names no kind that reverses it.")
    if job.erased:
        raise InvalidInput("Its payload and result were erased.")
    payload = render(kind.undo.payload, ended_scope(job, kind))
    reversal = record_for(tx, job, kind.undo.kind, f"undo-{job.id}", payload, order.actor)
    if not reversal.created:
        raise InvalidInput(f"The key of its reversal is taken, by effect {reversal.id}.")
    links.mark_reversed(tx, job.id, reversal.id, waits_for=previous)
    note(
        tx,
        job.id,
        "undone",
        order.actor,
        f"{order.says('Undone')} Effect {reversal.id} reverses it.",
    )
    return reversal.id
