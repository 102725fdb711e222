"""Sift a batch by what needs only the outbox: each effect's obstacles and its predecessors."""

from dataclasses import dataclass

from msgspec import Struct

from oncebox._postgres.transactions import Transaction
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.operations.concerns import Concern, of_its_own
from oncebox_core.operations.recovering import taken_as_sent
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store.catalogs import UnreadableKind
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Move
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.predecessors import Predecessors
from oncebox_dispatcher.gate.screening import obstacle
from oncebox_dispatcher.gate.stops import held
from oncebox_dispatcher.secrets import Secrets


class Candidate(Struct, frozen=True):
    """An effect on its way through the gate, with what its expressions see so far."""

    job: Job
    scope: Scope
    concerns: list[Concern]


@dataclass(frozen=True, slots=True)
class Sifted:
    passed: list[Candidate]
    stops: list[Move]


def sift(tx: Transaction, definition: Definition, jobs: list[Job], secrets: Secrets) -> Sifted:
    after = definition.kind.after if jobs else []
    earlier = [Predecessors(tx, definition, name, jobs) for name in after]
    sifted = [_sift_one(tx, definition, job, earlier, secrets) for job in jobs]
    passed = [each for each in sifted if isinstance(each, Candidate)]
    return Sifted(passed, [each for each in sifted if isinstance(each, Move)])


def _sift_one(
    tx: Transaction, definition: Definition, job: Job, earlier: list[Predecessors], secrets: Secrets
) -> Candidate | Move:
    if job.lost_claim and not job.lost_claim.is_harmless:
        return taken_as_sent(job, definition.kind, definition.version)
    scope = job_scope(job, definition.kind, secrets.reveal)
    if stop := obstacle(tx, job, definition, scope, secrets):
        return stop
    if stop := next(filter(None, (each.blocker(job) for each in earlier)), None):
        return stop
    scope = scope.plus(facts={}, results={}).masked(frozenset())
    try:
        for each in earlier:
            scope = each.with_results(job, scope, secrets)
    except UnreadableKind as error:
        return held(job, str(error))
    corrections = [concern for each in earlier for concern in each.corrections(job)]
    return Candidate(job, scope, of_its_own(job, definition.kind) + corrections)
