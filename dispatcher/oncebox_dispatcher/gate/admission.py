"""The gate's first steps, which need only the outbox: schema, predecessors and subject."""

from dataclasses import dataclass

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.store.effects import queue
from oncebox_core.store.guards import guard_transaction
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate import subjects
from oncebox_dispatcher.gate.predecessors import Candidate, screen
from oncebox_dispatcher.gate.stops import write_stops
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

_STATES = (State.WAITING, State.PROPOSED)


@dataclass(frozen=True, slots=True)
class Admission:
    admitted: list[Candidate]
    has_more: bool


def admit(
    tx: Transaction, worker: Worker, definition: Definition, secrets: Secrets, limit: int
) -> Admission:
    kind = definition.kind
    guard_transaction(tx, worker.lease_seconds)
    if kind.subject and not subjects.line_everyone_up(tx, worker, secrets):
        return Admission([], has_more=True)
    jobs = queue.lock_due(tx, definition.name, definition.version, _STATES, limit)
    sifted = screen(tx, definition, jobs, secrets)
    if kind.subject:
        sifted = subjects.take_turns(tx, definition, sifted)
    news = write_stops(tx, sifted.stops, worker.name)
    log_moves(definition.name, [stop for stop in news if stop.to_state != State.WAITING])
    # Other dispatchers leave these alone while their facts are read. Should this one die in the
    # meantime, they fall due again.
    reading_seconds = sum(source.timeout for source in kind.facts.values())
    ids = [each.job.id for each in sifted.passed]
    queue.postpone(tx, ids, reading_seconds + worker.lease_seconds)
    return Admission(sifted.passed, has_more=len(jobs) == limit)
