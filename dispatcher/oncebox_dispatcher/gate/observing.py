"""Apply a kind's rules to calls that have run already, since the kind is only observed."""

import asyncio
from dataclasses import replace

from oncebox.shared.transactions import Transaction, guard_transaction
from oncebox.states import State
from oncebox_core import gate, observations
from oncebox_core.effects import Job, Move, job_scope
from oncebox_core.observations import Finding, Would
from oncebox_dispatcher.gate.batches import batch_size, judge_one, read_facts
from oncebox_dispatcher.gate.ordering import Candidate
from oncebox_dispatcher.gate.verdicts import Case, SimilarEffects, conclude
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.tenants import Turn
from oncebox_dispatcher.worker import Definition, Worker

_WOULD: dict[str, Would] = {
    State.READY: "allowed",
    State.AWAITING_APPROVAL: "reviewed",
    State.REJECTED: "denied",
}


async def judge_observed(worker: Worker, definition: Definition) -> bool:
    """Judge one batch, and return whether there may be more."""
    kind, run = definition.kind, worker.database.run_async
    seconds = worker.lease_seconds + sum(source.timeout for source in kind.facts.values())
    jobs = await run(observations.take_unjudged, definition.name, batch_size(definition), seconds)
    if kind.fault:
        findings = [Finding(job.id, "held", kind.fault, None) for job in jobs]
        await run(observations.store_findings, findings, worker.name)
    elif jobs:
        asks = {name: reader.begin() for name, reader in definition.readers.items()}
        turn, reveal = Turn(definition), Secrets.of(kind).reveal
        # An erased call has no payload left, and its rules then hold it.
        cases = [Candidate(job, job_scope(job, kind, reveal), []) for job in jobs]
        read = await asyncio.gather(*(read_facts(asks, turn, each) for each in cases))
        judged = [judge_one(definition, *pair) for pair in zip(cases, read, strict=True)]
        await run(_store, worker, definition, list(zip(jobs, judged, strict=True)))
    return bool(jobs)


def _store(
    tx: Transaction, worker: Worker, definition: Definition, judged: list[tuple[Job, Case | Move]]
) -> None:
    """Each call has happened, whatever its verdict, so each takes its share of the budgets."""
    guard_transaction(tx, worker.lease_seconds)
    cases = [each for _, each in judged if isinstance(each, Case)]
    findings = [
        Finding(job.id, "held", each.reason, None) for job, each in judged if isinstance(each, Move)
    ]
    alike = SimilarEffects.read(tx, definition.kind.similar, cases)
    shares = [share for case in cases for share in case.shares]
    ledger = gate.read_ledger(tx, shares, [case.job.id for case in cases], lock=True)
    taken = {}
    for case in cases:
        earlier = {
            n: [t for t in twins if t.id < case.job.id] for n, twins in alike.counting.items()
        }
        weighed = replace(alike, counting=earlier).weigh(case)
        verdict = conclude(weighed, definition.kind, definition.version, ledger)
        findings.append(
            Finding(verdict.id, _WOULD[verdict.to_state], verdict.reason, verdict.detail)
        )
        taken[case.job.id] = [] if case.job.state in (State.FAILED, State.READY) else case.shares
        ledger = ledger.less(taken[case.job.id])
    if definition.kind.budgets:
        gate.reserve(tx, taken)
    observations.store_findings(tx, findings, worker.name)
