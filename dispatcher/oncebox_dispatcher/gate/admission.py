"""The gate's first steps, which need only the outbox: schema, predecessors and subject."""

from dataclasses import dataclass, replace
from datetime import datetime

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.store.effects import queue
from oncebox_core.store.guards import guard_transaction
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate import subjects
from oncebox_dispatcher.gate.sifting import Candidate, sift
from oncebox_dispatcher.gate.stops import write_stops
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.tenants.turns import Taken, Turn
from oncebox_dispatcher.worker import Worker

_BATCH, _LARGE_BATCH = 200, 500


def batch_size(definition: Definition) -> int:
    """Large batches are cheaper, but a tenant would have to wait behind another's."""
    if definition.calls_out:
        return min(definition.kind.slots, _BATCH)
    return _BATCH if definition.kind.per_tenant else _LARGE_BATCH


@dataclass(frozen=True, slots=True)
class Entrance:
    """Which due effects a batch takes. `share` is its size, as a part of the usual one."""

    states: tuple[State, ...]
    newest: bool = False
    share: float = 1


@dataclass(frozen=True, slots=True)
class Admission:
    taken: Taken
    admitted: list[Candidate]
    has_more: bool


def admit(tx: Transaction, worker: Worker, turn: Turn, entrance: Entrance, limit: int) -> Admission:
    definition, states = turn.definition, entrance.states
    kind, name = definition.kind, definition.name
    guard_transaction(tx, worker.lease_seconds)
    until: dict[str, datetime] = {}
    if kind.subject:
        room = limit if State.PROPOSED in states else 0
        until = subjects.line_everyone_up(tx, worker, name, room, list(turn.under_way))
    taken = turn.take(tx, states, limit, newest=entrance.newest)
    jobs = [
        job for job in taken.jobs if job.waiting_since <= until.get(job.tenant, job.waiting_since)
    ]
    sifted = sift(tx, definition, jobs, turn.shared_secrets)
    if kind.subject:
        sifted = subjects.take_turns(tx, definition, jobs, sifted)
    news = write_stops(tx, name, sifted.stops, worker.name)
    log_moves(definition.name, [stop for stop in news if stop.to_state != State.WAITING])
    # Other dispatchers leave these alone while their facts are read. Should this one die in the
    # meantime, they fall due again.
    reading_seconds = sum(source.timeout for source in kind.facts.values())
    ids = [each.job.id for each in sifted.passed]
    queue.postpone(tx, ids, reading_seconds + worker.lease_seconds)
    taken = replace(taken, cut_short=[*taken.cut_short, *until])
    return Admission(taken, sifted.passed, has_more=bool(until) or taken.is_full)
