"""Undo an event: cancel what is unsent, and record the reversals of what is done."""

from dataclasses import dataclass, field

from oncebox._limits import storable
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput, NotFound
from oncebox.states import CANCELLABLE, State
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.operations import interventions, rewinding
from oncebox_core.operations.follow_ups import NOTIFIER, make_payload, record_for
from oncebox_core.operations.orders import Order, require_recovered
from oncebox_core.store import catalogs
from oncebox_core.store.audit.history import actors, note, withdrawn_by
from oncebox_core.store.effects import links, stopped_calls, undo_requests
from oncebox_core.store.effects.events import KEY_ADVICE, Event
from oncebox_core.store.effects.jobs import Job, read_job
from oncebox_core.store.effects.undo_requests import Member
from oncebox_core.store.guards import guard_order
from oncebox_core.store.rewinds import gaps

_UNDECIDED = (State.RUNNING, State.ACCEPTED, State.IN_DOUBT)


@dataclass(slots=True)
class Undone:
    """`reversals` maps each done effect to its reversal. While `waiting_on` has any, it is empty."""

    cancelled: list[int] = field(default_factory=list)
    waiting_on: list[int] = field(default_factory=list)
    reversals: dict[int, int] = field(default_factory=dict)
    irreversible: dict[int, str] = field(default_factory=dict)


def kinds_of(tx: Transaction, event_key: str) -> set[str]:
    return undo_requests.kinds_of(tx, Event.named(tx, event_key))


def undo(tx: Transaction, event_key: str, order: Order) -> Undone:
    """Asking twice reverses once. If it must wait, dispatchers finish it."""
    if not kinds_of(tx, event_key):
        raise NotFound(f"No effect has the event key {event_key}. {KEY_ADVICE}")
    guard_order(tx)
    require_recovered(tx)
    event = Event.named(tx, event_key)
    is_new = undo_requests.lock(tx, event) is None
    undo_requests.add(tx, event, order.actor, order.reason)
    undo_requests.lock_event(tx, event)
    # What is recorded from here on tells of the undo itself, and is wanted.
    for notification in undo_requests.pending_notifications(tx, event, NOTIFIER) if is_new else ():
        undo_requests.add(tx, notification, order.actor, order.reason)
        _advance(tx, notification, order)
    return _advance(tx, event, order)


def resume(tx: Transaction, event: Event) -> None:
    """Carry on with an undo that had to wait, once any other process that is at it has finished."""
    guard_order(tx)
    if (request := undo_requests.lock(tx, event)) and gaps.is_rewound(tx):
        undo_requests.set_open(tx, event, is_open=True)
    elif request:
        _advance(tx, event, Order(request.actor, request.reason))


def _advance(tx: Transaction, event: Event, order: Order) -> Undone:
    stopped_calls.withdraw(tx, event)
    for member in undo_requests.lock_event(tx, event):
        _withdraw(tx, member, order)
    undo_requests.forbid_corrections(tx, event)
    members = undo_requests.lock_event(tx, event)
    undone = Undone(
        cancelled=[each.id for each in members if each.state == State.CANCELLED],
        waiting_on=[each.id for each in members if each.state in _UNDECIDED],
    )
    undo_requests.set_open(tx, event, is_open=bool(undone.waiting_on))
    if undone.waiting_on:
        return undone
    done = [each for each in members if each.state == State.DONE]
    previous = None
    for member in sorted(done, key=lambda each: (each.state_since, each.id), reverse=True):
        job = read_job(tx, member.id)
        try:
            previous = undone.reversals[job.id] = _reverse(tx, job, order, previous)
        except (ExpressionError, InvalidInput) as error:
            undone.irreversible[job.id] = why = storable(str(error))
            if not actors(tx, job.id, "undo_failed"):
                note(tx, job.id, "undo_failed", order.actor, f"Could not be undone. {why}")
    return undone


def _withdraw(tx: Transaction, member: Member, order: Order) -> None:
    """What cannot be cancelled gets a note, which keeps `retry` and `resolve` from sending it."""
    if member.state in CANCELLABLE:
        interventions.cancel(
            tx, member.id, Order(order.actor, order.reason or "the event is undone")
        )
    elif member.state in (State.FAILED, *_UNDECIDED) and not withdrawn_by(tx, member.id):
        note(tx, member.id, "undone", order.actor, f"{order.says('Undone')} It is not tried again.")


def _reverse(tx: Transaction, job: Job, order: Order, previous: int | None) -> int:
    """The reversal's id. It is sent once the reversal before it has ended."""
    if earlier := links.reversal_of(tx, job.id):
        return earlier
    kind = catalogs.newest_kind(tx, job.kind)
    if kind.undo is None:
        raise InvalidInput(f"{job.kind} names no kind that reverses it.")
    if job.erased:
        raise InvalidInput("Its payload and result were erased.")
    made = make_payload(tx, kind.undo.payload, job, kind)
    suffix = links.reversal_suffix(job.kind, job.key)
    reversal = record_for(tx, job, kind.undo.kind, suffix, made, order.actor)
    if not reversal.created:
        raise InvalidInput(f"The key of its reversal is taken, by effect {reversal.id}.")
    rewinding.doubt_follow_up(tx, reversal, job, is_reversal=True)
    # The ids in its result would name something else in another account.
    if job.account and catalogs.newest_kind(tx, kind.undo.kind).connection == kind.connection:
        links.tie_to_account(tx, reversal.id, job.account)
    links.mark_reversed(tx, job.id, reversal.id, previous)
    note(
        tx,
        job.id,
        "undone",
        order.actor,
        f"{order.says('Undone')} Effect {reversal.id} reverses it.",
    )
    return reversal.id
