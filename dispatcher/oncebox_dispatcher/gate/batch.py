"""Take a batch through the gate of a kind that has more than a schema.

No transaction is open while facts are read. So a verdict names the revision that it judged,
and is dropped if the effect has moved on meanwhile.
"""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.operations import budgets, rules
from oncebox_core.operations.masks import masks_in
from oncebox_core.operations.moving import move
from oncebox_core.store.effects.jobs import Job, lock_unmoved
from oncebox_core.store.effects.moves import Judged, Move
from oncebox_core.store.guards import guard_transaction
from oncebox_dispatcher.attempt import Lease
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.admission import Entrance, admit
from oncebox_dispatcher.gate.judgement import Case, conclude
from oncebox_dispatcher.gate.screening import prepare
from oncebox_dispatcher.gate.sifting import Candidate
from oncebox_dispatcher.gate.similarity import Lookalikes
from oncebox_dispatcher.gate.stops import hasten_fellows, held, write_stops
from oncebox_dispatcher.outbound.replies import plain
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import NoAnswer, as_they_come
from oncebox_dispatcher.sources.facts import gather_facts
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

_NO_LEASE = Lease(0, 0, 0)
_JUDGING_SECONDS = 0.25
_Judgement = tuple[Job, Case | Move]


@dataclass(frozen=True, slots=True)
class Gated:
    """A part of a batch has its verdicts."""

    has_judged: bool
    has_more: bool


async def gate_batch(
    worker: Worker, definition: Definition, entrance: Entrance
) -> AsyncIterator[Gated]:
    """Effects are judged as their facts come in, so that a slow source holds up only its own."""
    secrets, run = Secrets.of(definition.kind), worker.database.run_async
    admission = await run(admit, worker, definition, entrance, secrets)
    admitted = admission.admitted
    yield Gated(has_judged=False, has_more=admission.has_more)
    asks = {name: asker.begin(secrets) for name, asker in definition.askers.items() if admitted}
    readings = as_they_come([gather_facts(asks, each.scope) for each in admitted], worker.stopping)
    async with aclosing(readings):
        async for come in readings:
            judgements = (
                (admitted[at].job, _judge(definition, admitted[at], scope, secrets))
                for at, scope in come.items()
            )
            while part := _for_a_moment(judgements):
                moves = await run(_store, worker, definition, part)
                log_moves(definition.name, [each for each in moves if each.to_state != State.READY])
                yield Gated(has_judged=True, has_more=admission.has_more)


def _for_a_moment(judgements: Iterator[_Judgement]) -> list[_Judgement]:
    """Rules hold up the event loop, and so every other kind's calls. So they are run in short turns."""
    part, deadline = [], time.monotonic() + _JUDGING_SECONDS
    for each in judgements:
        part.append(each)
        if time.monotonic() > deadline:
            break
    return part


def _judge(
    definition: Definition, candidate: Candidate, scope: Scope | NoAnswer, secrets: Secrets
) -> Case | Move:
    job = candidate.job
    if isinstance(scope, NoAnswer):
        return held(job, scope.reason)
    kind = definition.kind
    verdict = rules.judge(kind, scope)
    verdict = replace(verdict, reason=verdict.reason and secrets.scrub(verdict.reason))
    # Rules judge the facts as they came. What is stored, and so what is sent, is scrubbed.
    facts = plain(scope.values["facts"], secrets.scrub)
    stored = scope
    if facts != scope.values["facts"]:
        stored = scope.plus(facts=facts).masked(scope.masks | masks_in(facts, kind))
    if verdict.decision == "hold":
        return held(job, verdict.reason or "")
    if verdict.decision in ("reject", "deny"):
        return Case(job, stored, verdict)
    # The call is rendered as a trial, so that nobody is asked to approve one that cannot be made.
    if isinstance(trial := prepare(job, definition, _NO_LEASE, secrets, stored), Move):
        return trial
    case = Case(job, stored, verdict, concerns=candidate.concerns)
    try:
        return replace(case, shares=budgets.shares(kind, scope))
    except ExpressionError as error:
        return replace(case, share_error=secrets.scrub(str(error)))


def _store(
    tx: Transaction, worker: Worker, definition: Definition, part: list[_Judgement]
) -> list[Move]:
    guard_transaction(tx, worker.lease_seconds)
    unmoved, judged = lock_unmoved(tx, [job for job, _ in part]), [each for _, each in part]
    cases = [each for each in judged if isinstance(each, Case) and each.job.id in unmoved]
    stops = [each for each in judged if isinstance(each, Move) and each.id in unmoved]
    verdicts = _conclude_in_turn(tx, definition, cases)
    move(tx, verdicts, worker.name)
    hasten_fellows(tx, (case.job for case in cases))
    return [*verdicts, *write_stops(tx, definition.name, stops, worker.name)]


def _conclude_in_turn(tx: Transaction, definition: Definition, cases: list[Case]) -> list[Judged]:
    """Each verdict bears on the next, by what it takes of a budget and by being its twin."""
    lookalikes = Lookalikes.read(tx, definition.kind.similar, cases)
    wanted = [share for case in cases for share in case.shares]
    ledger = budgets.read_ledger(tx, wanted, [case.job.id for case in cases], lock=True)
    verdicts, taken = [], {}
    # Those that a person let past a budget go first, so that no newcomer takes their share.
    for case in sorted(cases, key=lambda case: not case.job.approvals):
        verdict = conclude(lookalikes.weigh(case), definition.kind, definition.version, ledger)
        verdicts.append(verdict)
        lookalikes = lookalikes.after(verdict)
        taken[case.job.id] = case.shares if verdict.to_state == State.READY else []
        ledger = ledger.less(taken[case.job.id])
    if definition.kind.budgets:
        budgets.reserve(tx, taken)
    return verdicts
