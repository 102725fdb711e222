"""Undo an event: cancel what is unsent, and record the reversals of what is done."""

from dataclasses import dataclass, field
from datetime import datetime

from msgspec import Struct

from oncebox.errors import InvalidInput, NotFound
from oncebox.shared.jsontext import dumps
from oncebox.shared.limits import storable
from oncebox.shared.reading import of_event
from oncebox.shared.transactions import Transaction, guard_order
from oncebox.states import CANCELLABLE, State
from oncebox_core import catalog, failover, interventions
from oncebox_core.catalog import ExpressionError
from oncebox_core.effects import Event, Job, follow_ups, read_job, search
from oncebox_core.effects.follow_ups import NOTIFIER, make_payload, record_for
from oncebox_core.effects.history import actors, note, withdrawn_by
from oncebox_core.effects.jobs import (
    IS_PARTIAL,
    KEY_ADVICE,
    OF_THE_EVENT,
    PARTLY_DELIVERED,
    restore_archived,
    set_columns,
)
from oncebox_core.interventions import Order, require_recovered

_UNDECIDED = (State.RUNNING, State.ACCEPTED, State.IN_DOUBT)


@dataclass(slots=True)
class Undone:
    """`reversals` maps each done effect to its reversal. While `waiting_on` has any, it is empty."""

    cancelled: list[int] = field(default_factory=list)
    waiting_on: list[int] = field(default_factory=list)
    reversals: dict[int, int] = field(default_factory=dict)
    irreversible: dict[int, str] = field(default_factory=dict)


def kinds_of(tx: Transaction, event_key: str) -> set[str]:
    restore_archived(tx, event := Event.named(tx, event_key))
    return set(tx.values(f"SELECT DISTINCT kind FROM ({_EFFECTS}) e", **event.params))


def undo_event(tx: Transaction, event_key: str, order: Order) -> Undone:
    """Undo an event. A repeat changes nothing. If an effect is under way, dispatchers finish the undo later."""
    if not kinds_of(tx, event_key):
        raise NotFound(f"No effect has the event key {event_key}. {KEY_ADVICE}")
    guard_order(tx)
    require_recovered(tx)
    event = Event.named(tx, event_key)
    is_new = _lock_request(tx, event) is None
    _add_request(tx, event, order.actor, order.reason)
    _lock_event(tx, event)
    # What is recorded from here on tells of the undo itself, and is wanted.
    for notification in _pending_notifications(tx, event, NOTIFIER) if is_new else ():
        _add_request(tx, notification, order.actor, order.reason)
        _advance(tx, notification, order)
    return _advance(tx, event, order)


def resume_undo(tx: Transaction, event: Event) -> None:
    """Carry on with an undo that had to wait, once any other process that is at it has finished."""
    guard_order(tx)
    if (request := _lock_request(tx, event)) and failover.is_rewound(tx):
        _set_open(tx, event, is_open=True)
    elif request:
        _advance(tx, event, Order(request.actor, request.reason))


def _advance(tx: Transaction, event: Event, order: Order) -> Undone:
    search.withdraw_stops(tx, event)
    for member in _lock_event(tx, event):
        _withdraw(tx, member, order)
    _forbid_corrections(tx, event)
    members = _lock_event(tx, event)
    undone = Undone(
        cancelled=[each.id for each in members if each.state == State.CANCELLED],
        waiting_on=[each.id for each in members if each.state in _UNDECIDED],
    )
    for member in members:
        if member.is_partial:
            _leave(tx, undone, member.id, PARTLY_DELIVERED, order)
    _set_open(tx, event, is_open=bool(undone.waiting_on))
    if undone.waiting_on:
        return undone
    done = [each for each in members if each.state == State.DONE]
    previous = None
    for member in sorted(done, key=lambda each: (each.state_since, each.id), reverse=True):
        job = read_job(tx, member.id)
        try:
            previous = undone.reversals[job.id] = _reverse(tx, job, order, previous)
        except (ExpressionError, InvalidInput) as error:
            _leave(tx, undone, job.id, storable(str(error)), order)
    return undone


def _leave(tx: Transaction, undone: Undone, effect_id: int, why: str, order: Order) -> None:
    undone.irreversible[effect_id] = why
    if not actors(tx, effect_id, "undo_failed"):
        note(tx, effect_id, "undo_failed", order.actor, f"Could not be undone. {why}")


class Member(Struct, frozen=True):
    id: int
    state: str
    state_since: datetime
    is_partial: bool


def _withdraw(tx: Transaction, member: Member, order: Order) -> None:
    """Cancel an effect, or else add a note that keeps `retry` and `resolve` from sending it."""
    if member.state in CANCELLABLE:
        interventions.cancel(
            tx, member.id, Order(order.actor, order.reason or "the event is undone")
        )
    elif member.state in (State.FAILED, *_UNDECIDED) and not withdrawn_by(tx, member.id):
        note(tx, member.id, "undone", order.actor, f"{order.says('Undone')} It is not tried again.")


def _reverse(tx: Transaction, job: Job, order: Order, previous: int | None) -> int:
    """The reversal's id. It is sent once the reversal before it has ended."""
    if earlier := follow_ups.reversals(tx, [job.id]).get(job.id):
        return earlier
    kind = catalog.newest_kind(tx, job.kind)
    if kind.undo is None:
        raise InvalidInput(f"{job.kind} names no kind that reverses it.")
    if job.erased:
        raise InvalidInput("Its payload and result were erased or archived.")
    made = make_payload(tx, kind.undo.payload, job, kind)
    suffix = f"undo-{follow_ups.lasting_name(job.kind, job.key)}"
    reversal = record_for(tx, job, kind.undo.kind, suffix, made, order.actor)
    if not reversal.created:
        raise InvalidInput(f"The key of its reversal is taken, by effect {reversal.id}.")
    follow_ups.doubt_follow_up(tx, reversal, job, is_reversal=True)
    # The ids in its result would name something else in another account.
    if job.account and catalog.newest_kind(tx, kind.undo.kind).connection == kind.connection:
        set_columns(tx, reversal.id, account=job.account)
    set_columns(tx, reversal.id, is_reversal=True, previous_reversal=previous)
    set_columns(tx, job.id, reversed_by=reversal.id)
    reason = f"{order.says('Undone')} Effect {reversal.id} reverses it."
    note(tx, job.id, "undone", order.actor, reason)
    return reversal.id


_EFFECTS = (
    f"SELECT e.* FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id WHERE {OF_THE_EVENT}"
)
_REQUEST = "FROM oncebox.undo_request WHERE event_key = :key AND tenant = :tenant"


class UndoRequest(Struct, frozen=True):
    actor: str
    reason: str | None


def _add_request(tx: Transaction, event: Event, actor: str, reason: str | None) -> None:
    """Store an undo request, or lock and reopen the event's earlier one."""
    tx.values(
        """INSERT INTO oncebox.undo_request VALUES (:key, :actor, :reason, :tenant)
           ON CONFLICT (event_key, tenant) DO UPDATE SET is_open = true""",
        **event.params,
        actor=actor,
        reason=reason,
    )


def unblocked(tx: Transaction, after: Event, limit: int) -> tuple[list[Event], Event | None]:
    """The open undo requests that can now go on, and the last one read if there are more."""
    events = tx.objects(
        Event,
        """SELECT event_key AS key, tenant FROM oncebox.undo_request
           WHERE is_open AND (event_key, tenant) > (:key, :tenant) ORDER BY 1, 2 LIMIT :limit""",
        **after.params,
        limit=limit,
    )
    free = events and tx.objects(
        Event,
        f"""SELECT * FROM jsonb_to_recordset(CAST(:events AS jsonb)) AS asked (key text, tenant text)
            WHERE NOT EXISTS (
                SELECT FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
                WHERE {of_event("asked.key", "asked.tenant")}
                  AND e.state IN ('running', 'accepted', 'in_doubt') OFFSET 0)""",
        events=dumps(events),
    )
    return free, events[-1] if len(events) == limit else None


def _lock_request(tx: Transaction, event: Event) -> UndoRequest | None:
    return tx.object(UndoRequest, f"SELECT * {_REQUEST} FOR UPDATE", **event.params)


def _set_open(tx: Transaction, event: Event, *, is_open: bool) -> None:
    sql = "UPDATE oncebox.undo_request SET is_open = :is_open WHERE event_key = :key AND tenant = :tenant"
    tx.values(sql, **event.params, is_open=is_open)


def _lock_event(tx: Transaction, event: Event) -> list[Member]:
    sql = f"""SELECT id, state, state_since, {IS_PARTIAL} AS is_partial
              FROM ({_EFFECTS} ORDER BY e.id FOR NO KEY UPDATE OF e) e"""
    return tx.objects(Member, sql, **event.params)


def _pending_notifications(tx: Transaction, event: Event, recorded_by: str) -> list[Event]:
    """Those that `recorded_by` recorded for this event's effects, and that could still be sent."""
    # A follow-up's key starts with the same stem as the event's, so one range holds them all.
    return tx.objects(
        Event,
        f"""SELECT own.event_key AS key, own.tenant FROM oncebox.intent own JOIN oncebox.effect e USING (id)
            WHERE own.idempotency_key >= :stem AND own.idempotency_key < :stem || chr(1114111)
              AND own.tenant = :tenant AND own.recorded_by = :recorded_by
              AND (e.state = 'failed' OR NOT oncebox.has_ended(e.state)) IS TRUE
              AND e.follows_key IN (SELECT idempotency_key FROM oncebox.intent i WHERE {OF_THE_EVENT})
            ORDER BY e.id""",
        **event.params,
        recorded_by=recorded_by,
    )


def _forbid_corrections(tx: Transaction, event: Event) -> None:
    """A corrected payload would bring an effect of the undone event back to life.

    A failed row is written too, so that a caller with an older snapshot gets 40001.
    """
    tx.values(
        f"""UPDATE oncebox.effect SET correctable = false
            WHERE (correctable OR state = 'failed') AND id IN (SELECT id FROM ({_EFFECTS}) of_event)""",
        **event.params,
    )
