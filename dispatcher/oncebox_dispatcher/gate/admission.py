"""The gate's first steps, which need only the outbox: schema, predecessors and subject."""

import math
from dataclasses import dataclass

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.store.effects import queue
from oncebox_core.store.effects.jobs import is_full
from oncebox_core.store.guards import guard_transaction
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate import subjects
from oncebox_dispatcher.gate.sifting import Candidate, sift
from oncebox_dispatcher.gate.stops import write_stops
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

_BATCH = 200


@dataclass(frozen=True, slots=True)
class Entrance:
    """Which due effects a batch takes, and how many."""

    states: tuple[State, ...]
    newest: bool = False
    share: float = 1


@dataclass(frozen=True, slots=True)
class Admission:
    admitted: list[Candidate]
    has_more: bool


def admit(
    tx: Transaction, worker: Worker, definition: Definition, entrance: Entrance, secrets: Secrets
) -> Admission:
    kind, name, states = definition.kind, definition.name, entrance.states
    most = min(kind.slots, _BATCH) if definition.calls_out else _BATCH
    limit = math.ceil(most * entrance.share)
    guard_transaction(tx, worker.lease_seconds)
    lined_up_until = None
    if kind.subject:
        room = limit if State.PROPOSED in states else 0
        lined_up_until = subjects.line_everyone_up(tx, worker, name, room)
    due = queue.lock_due(tx, name, definition.version, states, limit, newest=entrance.newest)
    jobs = [job for job in due if not lined_up_until or job.waiting_since <= lined_up_until]
    sifted = sift(tx, definition, jobs, secrets)
    if kind.subject:
        sifted = subjects.take_turns(tx, definition, jobs, sifted)
    news = write_stops(tx, name, sifted.stops, worker.name)
    log_moves(definition.name, [stop for stop in news if stop.to_state != State.WAITING])
    # Other dispatchers leave these alone while their facts are read. Should this one die in the
    # meantime, they fall due again.
    reading_seconds = sum(source.timeout for source in kind.facts.values())
    ids = [each.job.id for each in sifted.passed]
    queue.postpone(tx, ids, reading_seconds + worker.lease_seconds)
    return Admission(sifted.passed, has_more=bool(lined_up_until) or is_full(due, limit))
