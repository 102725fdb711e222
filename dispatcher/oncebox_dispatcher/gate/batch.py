"""Take a batch through the gate of a kind that has more than a schema.

No transaction is open while facts are read. So a verdict names the revision that it judged,
and is dropped if the effect has moved on meanwhile.
"""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing

from msgspec import structs

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations import budgets, rules
from oncebox_core.operations.asking import ask_approvers
from oncebox_core.operations.corrections import sent_back
from oncebox_core.operations.masks import masks_in
from oncebox_core.operations.moving import move
from oncebox_core.store.effects.jobs import Job, lock_unmoved
from oncebox_core.store.effects.moves import Judged, Move
from oncebox_core.store.guards import guard_transaction
from oncebox_dispatcher.attempt import Lease
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.fact_turns import FactTurns, turns_of
from oncebox_dispatcher.gate.judgement import Case, conclude
from oncebox_dispatcher.gate.screening import prepare
from oncebox_dispatcher.gate.sifting import Candidate
from oncebox_dispatcher.gate.similarity import Lookalikes
from oncebox_dispatcher.gate.stops import hasten_fellows, held, write_stops
from oncebox_dispatcher.outbound.replies import plain
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import Ask, NoAnswer, as_they_come
from oncebox_dispatcher.sources.facts import gather_facts
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.tenants.turns import Turn
from oncebox_dispatcher.worker import Worker

_NO_LEASE = Lease(0, 0, 0)
_JUDGING_SECONDS = 0.25
_Judgement = tuple[Job, Case | Move]


async def judge_batch(
    worker: Worker, turn: Turn, admitted: list[Candidate]
) -> AsyncIterator[list[Job]]:
    """Effects are judged as their facts come in, so that a slow source holds up only its own.

    It yields each part whose verdicts are stored.
    """
    definition = turn.definition
    asks = {name: asker.begin() for name, asker in definition.askers.items() if admitted}
    questions = [_read_facts(asks, turn, each) for each in admitted]
    readings = as_they_come(questions, worker.stopping, promptly=definition.kind.per_tenant)
    async with aclosing(readings):
        async for come in readings:
            judgements = (
                (admitted[at].job, _judge(definition, admitted[at], read))
                for at, read in come.items()
            )
            while part := _for_a_moment(judgements):
                moves = await worker.database.run_async(_store, worker, definition, part)
                log_moves(definition.name, [each for each in moves if each.to_state != State.READY])
                yield [job for job, _ in part]


async def _read_facts(
    asks: dict[str, Ask], turn: Turn, candidate: Candidate
) -> tuple[Scope, Secrets] | NoAnswer:
    if isinstance(secrets := turn.secrets(candidate.job.tenant), NoAnswer):
        return secrets
    scope = secrets.connect(candidate.scope, turn.definition.kind.connection_expressions)
    if isinstance(gathered := await gather_facts(asks, scope, secrets), NoAnswer):
        turn.definition.distrust(secrets)
        return gathered
    return gathered, secrets


def _for_a_moment(judgements: Iterator[_Judgement]) -> list[_Judgement]:
    """Rules hold up the event loop, and so every other kind's calls. So they are run in short turns."""
    part, deadline = [], time.monotonic() + _JUDGING_SECONDS
    for each in judgements:
        part.append(each)
        if time.monotonic() > deadline:
            break
    return part


def _judge(
    definition: Definition, candidate: Candidate, read: tuple[Scope, Secrets] | NoAnswer
) -> Case | Move:
    job = candidate.job
    if isinstance(read, NoAnswer):
        return held(job, read.reason)
    kind, (scope, secrets) = definition.kind, read
    verdict = rules.judge(kind, scope)
    if verdict.reason and (scrubbed := secrets.scrub(verdict.reason)) != verdict.reason:
        verdict = structs.replace(verdict, reason=scrubbed)
    # Rules judge the facts as they came. What is stored, and so what is sent, is scrubbed.
    facts = plain(scope.values["facts"], secrets.scrub)
    stored = scope
    if facts != scope.values["facts"]:
        stored = scope.plus(facts=facts).masked(scope.masks | masks_in(facts, kind))
    if verdict.decision == "hold":
        return held(job, verdict.reason or "")
    turns = turns_of(kind, scope)
    if verdict.decision in ("reject", "deny"):
        return Case(job, stored, verdict, turns=turns)
    if _needs_a_trial(kind, candidate, verdict) and isinstance(
        trial := prepare(job, definition, _NO_LEASE, secrets, stored), Move
    ):
        return trial
    shares, share_error = [], None
    try:
        shares = budgets.shares(kind, scope)
    except budgets.NoLimit as error:
        return held(job, secrets.scrub(str(error)))
    except ExpressionError as error:
        share_error = secrets.scrub(str(error))
    return Case(
        job, stored, verdict, shares, share_error, candidate.concerns, secrets.account_digest, turns
    )


def _needs_a_trial(kind: Kind, candidate: Candidate, verdict: rules.Verdict) -> bool:
    """A call that cannot be rendered must not reach an approver, take a budget or stop its twin.

    Where none of that can happen, its first claim finds out soon enough.
    """
    is_plain = verdict.decision == "allow" and not (
        kind.budgets or kind.similar or candidate.concerns
    )
    return not (
        is_plain and candidate.job.gated_at is None and candidate.job.state == State.PROPOSED
    )


def _store(
    tx: Transaction, worker: Worker, definition: Definition, part: list[_Judgement]
) -> list[Move]:
    guard_transaction(tx, worker.lease_seconds)
    unmoved, judged = lock_unmoved(tx, [job for job, _ in part]), [each for _, each in part]
    cases = [each for each in judged if isinstance(each, Case) and each.job.id in unmoved]
    stops = [each for each in judged if isinstance(each, Move) and each.id in unmoved]
    # Those that a person let past a budget go first, so that no newcomer takes their share.
    cases.sort(key=lambda case: (not case.job.approvals, case.job.id))
    turns = FactTurns(tx, definition.kind, cases)
    verdicts = sent_back(tx, _conclude_in_turn(tx, definition, cases, turns))
    turns.store(tx)
    stops += turns.holds
    move(tx, verdicts, worker.name)
    if definition.kind.askings:
        ask_approvers(tx, verdicts)
    hasten_fellows(tx, (case.job for case in cases))
    return [*verdicts, *write_stops(tx, definition.name, stops, worker.name)]


def _conclude_in_turn(
    tx: Transaction, definition: Definition, cases: list[Case], turns: FactTurns
) -> list[Judged]:
    """Each verdict bears on the next, by what it takes of a budget or a fact, and by being its twin."""
    lookalikes = Lookalikes.read(tx, definition.kind.similar, cases)
    wanted = [share for case in cases for share in case.shares]
    ledger = budgets.read_ledger(tx, wanted, [case.job.id for case in cases], lock=True)
    verdicts, taken = [], {}
    for case in cases:
        verdict = conclude(lookalikes.weigh(case), definition.kind, definition.version, ledger)
        # One that goes to a person has its facts read again afterwards, so it needs no turn yet.
        if verdict.to_state != State.AWAITING_APPROVAL and not turns.admits(case):
            continue
        if verdict.to_state == State.READY:
            turns.take(case)
        verdicts.append(verdict)
        lookalikes = lookalikes.after(verdict)
        taken[case.job.id] = case.shares if verdict.to_state == State.READY else []
        if taken[case.job.id]:
            ledger = ledger.less(taken[case.job.id])
    if definition.kind.budgets:
        budgets.reserve(tx, taken)
    return verdicts
