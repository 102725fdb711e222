"""Undo an event: cancel what is unsent, and record the reversals of what is done."""

from dataclasses import dataclass, field

from oncebox._limits import checked_name, storable
from oncebox._postgres import reading
from oncebox._postgres.reading import OF_EVENT
from oncebox._postgres.transactions import Db
from oncebox.errors import InvalidInput, NotFound
from oncebox.states import CANCELLABLE, State
from oncebox_core.catalog.expressions.language import ExpressionError
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.operations import interventions
from oncebox_core.operations.follow_ups import ended_scope, record_for
from oncebox_core.operations.interventions import Order
from oncebox_core.store import catalogs
from oncebox_core.store.effects.queue import Job, read_jobs
from oncebox_core.store.effects.transitions import note

_EFFECTS = f"""SELECT e.* FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
    WHERE {OF_EVENT.format("CAST(:key AS text)")}"""


@dataclass(slots=True)
class Undone:
    """`reversals` maps each done effect to its reversal. While `waiting_on` has any, it is empty."""

    cancelled: list[int] = field(default_factory=list)
    waiting_on: list[int] = field(default_factory=list)
    reversals: dict[int, int] = field(default_factory=dict)
    irreversible: dict[int, str] = field(default_factory=dict)


def kinds_of(db: Db, event_key: str) -> set[str]:
    return {effect.kind for effect in reading.for_event(db, checked_name("key", event_key))}


def undo(db: Db, event_key: str, order: Order) -> Undone:
    """Asking twice reverses once. If it must wait, dispatchers finish it."""
    if not kinds_of(db, event_key):
        raise NotFound(f"No effect has the event key {event_key}. `oncebox list` shows the keys.")
    db.values(
        """INSERT INTO oncebox.undo VALUES (:key, :actor, :reason)
           ON CONFLICT (event_key) DO UPDATE SET event_key = excluded.event_key""",
        key=event_key,
        actor=order.actor,
        reason=order.reason,
    )
    return _advance(db, event_key, order)


@dataclass(frozen=True, slots=True)
class _Request:
    event_key: str
    actor: str
    reason: str | None


def pending(db: Db) -> list[str]:
    return db.values("SELECT event_key FROM oncebox.undo")


def resume(db: Db, event_key: str) -> None:
    sql = "SELECT * FROM oncebox.undo WHERE event_key = :key FOR UPDATE SKIP LOCKED"
    if request := db.object(_Request, sql, key=event_key):
        _advance(db, event_key, Order(request.actor, request.reason))


def _advance(db: Db, event_key: str, order: Order) -> Undone:
    db.values(
        f"SELECT id FROM ({_EFFECTS} ORDER BY e.id FOR NO KEY UPDATE OF e) locked", key=event_key
    )
    for job in read_jobs(db, _EFFECTS, key=event_key):
        if job.state in CANCELLABLE:
            interventions.cancel(
                db, job.id, Order(order.actor, order.reason or "the event is undone")
            )
    db.values(
        f"""UPDATE oncebox.effect SET correctable = false
            WHERE correctable AND id IN (SELECT id FROM ({_EFFECTS}) of_event)""",
        key=event_key,
    )
    jobs = read_jobs(db, _EFFECTS, key=event_key)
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
            previous = undone.reversals[job.id] = _reverse(db, job, order, previous)
        except (ExpressionError, InvalidInput) as error:
            undone.irreversible[job.id] = why = storable(str(error))
            note(db, job.id, "undo_failed", order.actor, f"Could not be undone. {why}")
    db.values("DELETE FROM oncebox.undo WHERE event_key = :key", key=event_key)
    return undone


def _reverse(db: Db, job: Job, order: Order, previous: int | None) -> int:
    """The reversal's id. It is sent once the reversal before it has ended."""
    earlier: int | None = db.value(
        "SELECT reversed_by FROM oncebox.effect WHERE id = :id", id=job.id
    )
    if earlier is not None:
        return earlier
    kind = catalogs.newest_kind(db, job.kind)
    if kind.undo is None:
        raise InvalidInput(f"{job.kind} names no kind that reverses it.")
    if job.erased:
        raise InvalidInput("Its payload and result were erased.")
    payload = render(kind.undo.payload, ended_scope(job, kind))
    reversal = record_for(db, job, kind.undo.kind, f"undo-{job.id}", payload, order.actor)
    if not reversal.created:
        raise InvalidInput(f"The key of its reversal is taken, by effect {reversal.id}.")
    db.values(
        "UPDATE oncebox.effect SET waits_for = :previous WHERE id = :id",
        id=reversal.id,
        previous=previous,
    )
    db.values(
        "UPDATE oncebox.effect SET reversed_by = :by WHERE id = :id", id=job.id, by=reversal.id
    )
    note(
        db,
        job.id,
        "undone",
        order.actor,
        f"{order.says('Undone')} Effect {reversal.id} reverses it.",
    )
    return reversal.id
