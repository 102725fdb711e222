"""One kind's gate. It runs several batches side by side, so that effects whose facts hang delay no others."""

import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from msgspec import Struct, structs

from oncebox.shared.database import Database
from oncebox.shared.jsontext import dumps
from oncebox.shared.replies import plain
from oncebox.shared.schemas import describe_faults
from oncebox.shared.transactions import Transaction, guard_transaction
from oncebox.states import State
from oncebox_core import gate
from oncebox_core.approvals import ask_approvers, with_corrections_sent_back
from oncebox_core.catalog import ExpressionError, Kind, Scope, Similar, StoredKind
from oncebox_core.effects import Job, Move, move, queue
from oncebox_core.effects.moves import Judged
from oncebox_core.effects.scopes import masks_in
from oncebox_core.gate import Tested, about_twins
from oncebox_dispatcher.gate import ordering, screening
from oncebox_dispatcher.gate.ordering import Candidate, screen_batch
from oncebox_dispatcher.gate.verdicts import Case, FactTurns, SimilarEffects, conclude, turns_of
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.polling import PeriodicTask
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders.base import Lease
from oncebox_dispatcher.sources import gather_facts, make_connections, make_reader
from oncebox_dispatcher.sources.base import Ask, NoAnswer, as_they_come
from oncebox_dispatcher.telemetry import log_moves
from oncebox_dispatcher.tenants import StartedBatch, Taken, TenantBatches, Turn
from oncebox_dispatcher.worker import Definition, Worker

_NEW, _HELD = 0, 1


class BatchChoice(Struct, frozen=True):
    """Which due effects a batch takes. `share` is its size, as a part of the usual one."""

    states: tuple[State, ...]
    newest: bool = False
    share: float = 1


# While every batch before it is slow, each of these takes the effects that have fallen due last.
_OVERTAKING = [BatchChoice((State.PROPOSED, State.WAITING), newest=True, share=0.25)] * 4
_CHOICES = [BatchChoice((State.PROPOSED,)), BatchChoice((State.WAITING,)), *_OVERTAKING]
# With a backlog, a second batch is judged while the first waits for the database.
_ALONGSIDE = len(_CHOICES)
_CHOICES.append(_CHOICES[_NEW])
_SLOW_SECONDS = 1
# Tenants need no overtaking, since their batches run side by side.
_TENANTS = BatchChoice((State.WAITING, State.PROPOSED))


def _slots(definition: Definition) -> int:
    return min(
        [
            2 * batch_size(definition),
            *filter(None, (a.at_once for a in definition.readers.values())),
        ]
    )


def _may_overlap(definition: Definition) -> bool:
    """Whether two batches may be judged at once: not if verdicts depend on each other, or facts need calls."""
    kind = definition.kind
    return not (definition.calls_out or kind.budgets or kind.similar or kind.is_ordered)


class Admission(Struct, frozen=True):
    taken: Taken
    admitted: list[Candidate]
    has_more: bool


class GateWorker:
    """`definition` gives the kind as it is now. `judged` is called when some may have passed."""

    def __init__(
        self, worker: Worker, definition: Callable[[], Definition], judged: Callable[[], None]
    ) -> None:
        self._worker = worker
        self._definition = definition
        self._judged = judged
        self._began: dict[int, float] = {}
        self._rounds = TenantBatches(
            "gate", worker, definition, _TENANTS.states, _slots, partial(self._begin, _TENANTS)
        )
        self._batch_tasks = [
            PeriodicTask("gate", partial(self._gate_a_batch, place))
            for place in range(len(_CHOICES))
        ]
        self.tasks: list[PeriodicTask | TenantBatches] = [*self._batch_tasks, self._rounds]

    def wake(self, state: str) -> None:
        if self._definition().kind.per_tenant:
            self._rounds.wake()
            return
        for place in (_HELD if state == State.WAITING else _NEW, *range(_HELD + 1, _ALONGSIDE)):
            self._batch_tasks[place].wake()
            if time.monotonic() - self._began.get(place, math.inf) <= _SLOW_SECONDS:
                return

    async def _gate_a_batch(self, place: int) -> float | None:
        definition, choice = self._definition(), _CHOICES[place]
        await self._worker.definitions.warm_up(definition.name)
        if definition.kind.per_tenant or not definition.kind.has_gate_step:
            return None
        self._began[place] = time.monotonic()
        try:
            turn, limit = Turn(definition), math.ceil(batch_size(definition) * choice.share)
            admission = await self._worker.database.run_async(
                admit, self._worker, turn, choice, limit
            )
            if admission.has_more and place == _NEW and _may_overlap(definition):
                self._batch_tasks[_ALONGSIDE].wake()
            async for _ in self._judge(turn, admission):
                pass
        finally:
            del self._began[place]
        return 0 if admission.has_more and place in (_NEW, _HELD) else None

    async def _begin(self, choice: BatchChoice, turn: Turn, limit: int) -> StartedBatch:
        limit = limit if turn.definition.kind.has_gate_step else 0
        admission = await self._worker.database.run_async(admit, self._worker, turn, choice, limit)
        jobs = [each.job for each in admission.admitted]
        return StartedBatch(admission.taken, jobs, self._judge(turn, admission))

    async def _judge(self, turn: Turn, admission: Admission) -> AsyncIterator[list[Job]]:
        async for jobs in judge_batch(self._worker, turn, admission.admitted):
            self._judged()
            yield jobs


# Take a batch through the gate of a kind that has more than a schema. No transaction is open while facts are
# read. So a verdict names the revision that it judged, and is dropped if the effect has moved on meanwhile.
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
    asks = {name: reader.begin() for name, reader in definition.readers.items() if admitted}
    questions = [read_facts(asks, turn, each) for each in admitted]
    readings = as_they_come(questions, worker.stopping, promptly=definition.kind.per_tenant)
    async with aclosing(readings):
        async for answered in readings:
            judgements = (
                (admitted[at].job, judge_one(definition, admitted[at], read))
                for at, read in answered.items()
            )
            while part := _next_time_slice(judgements):
                moves = await worker.database.run_async(_store, worker, definition, part)
                log_moves(definition.name, [each for each in moves if each.to_state != State.READY])
                yield [job for job, _ in part]


async def read_facts(
    asks: dict[str, Ask], turn: Turn, candidate: Candidate
) -> tuple[Scope, Secrets] | NoAnswer:
    if isinstance(secrets := turn.secrets(candidate.job.tenant), NoAnswer):
        return secrets
    scope = secrets.connect(candidate.scope, turn.definition.kind.connection_expressions)
    if isinstance(gathered := await gather_facts(asks, scope, secrets), NoAnswer):
        turn.definition.forget_connection(secrets)
        return gathered
    return gathered, secrets


def _next_time_slice(judgements: Iterator[_Judgement]) -> list[_Judgement]:
    """Judge for a short while only, since rules block the event loop and so every other kind's calls."""
    part, deadline = [], time.monotonic() + _JUDGING_SECONDS
    for each in judgements:
        part.append(each)
        if time.monotonic() > deadline:
            break
    return part


def judge_one(
    definition: Definition, candidate: Candidate, read: tuple[Scope, Secrets] | NoAnswer
) -> Case | Move:
    job = candidate.job
    if isinstance(read, NoAnswer):
        return screening.held(job, read.reason)
    kind, (scope, secrets) = definition.kind, read
    verdict = gate.judge(kind, scope)
    if verdict.reason and (scrubbed := secrets.scrub(verdict.reason)) != verdict.reason:
        verdict = structs.replace(verdict, reason=scrubbed)
    # Rules judge the facts as they came. What is stored, and so what is sent, is scrubbed.
    facts = plain(scope.values["facts"], secrets.scrub)
    stored = scope
    if facts != scope.values["facts"]:
        stored = scope.plus(facts=facts).masked(scope.masks | masks_in(facts, kind))
    if verdict.decision == "hold":
        return screening.held(job, verdict.reason or "")
    turns = turns_of(kind, scope)
    if verdict.decision in ("reject", "deny"):
        return Case(job, stored, verdict, turns=turns)
    if _needs_trial_render(kind, candidate, verdict) and isinstance(
        trial := screening.prepare(job, definition, _NO_LEASE, secrets, stored), Move
    ):
        return trial
    shares, share_error = [], None
    try:
        shares = gate.shares(kind, scope)
    except gate.NoLimit as error:
        return screening.held(job, secrets.scrub(str(error)))
    except ExpressionError as error:
        share_error = secrets.scrub(str(error))
    return Case(
        job, stored, verdict, shares, share_error, candidate.concerns, secrets.account_digest, turns
    )


def _needs_trial_render(kind: Kind, candidate: Candidate, verdict: gate.Verdict) -> bool:
    """A call that cannot be rendered must not reach an approver, take a budget or stop its twin.

    Where none of that can happen, its first claim finds out soon enough.
    """
    if kind.in_place:
        return False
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
    unmoved = worker.passed_over.lock_unmoved(tx, [job for job, _ in part])
    judged = [each for _, each in part]
    cases = [each for each in judged if isinstance(each, Case) and each.job.id in unmoved]
    stops = [each for each in judged if isinstance(each, Move) and each.id in unmoved]
    # Those that a person let past a budget go first, so that no newcomer takes their share.
    cases.sort(key=lambda case: (not case.job.approvals, case.job.id))
    turns = FactTurns(tx, definition.kind, cases)
    verdicts = with_corrections_sent_back(tx, _conclude_in_turn(tx, definition, cases, turns))
    turns.store(tx)
    stops = [*with_corrections_sent_back(tx, stops, or_held=True), *turns.holds]
    move(tx, verdicts, worker.name)
    if definition.kind.askings:
        ask_approvers(tx, verdicts)
    screening.wake_effects_with_same_hold(tx, (case.job for case in cases))
    return [*verdicts, *screening.write_stops(tx, definition.name, stops, worker.name)]


def _conclude_in_turn(
    tx: Transaction, definition: Definition, cases: list[Case], turns: FactTurns
) -> list[Judged]:
    """Each verdict bears on the next, by what it takes of a budget or a fact, and by being its twin."""
    lookalikes = SimilarEffects.read(tx, definition.kind.similar, cases)
    wanted = [share for case in cases for share in case.shares]
    ledger = gate.read_ledger(tx, wanted, [case.job.id for case in cases], lock=True)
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
        gate.reserve(tx, taken)
    return verdicts


_BATCH, _LARGE_BATCH = 200, 500


def batch_size(definition: Definition) -> int:
    """Large batches are cheaper, but a tenant would have to wait behind another's."""
    if definition.calls_out:
        return min(definition.kind.slots, _BATCH)
    return _BATCH if definition.kind.per_tenant else _LARGE_BATCH


def admit(
    tx: Transaction, worker: Worker, turn: Turn, choice: BatchChoice, limit: int
) -> Admission:
    definition, states = turn.definition, choice.states
    kind, name = definition.kind, definition.name
    guard_transaction(tx, worker.lease_seconds)
    until: dict[str, datetime] = {}
    if kind.subject:
        room = limit if State.PROPOSED in states else 0
        until = ordering.assign_subjects(tx, worker, name, room, list(turn.under_way))
    taken = turn.take(tx, states, limit, newest=choice.newest)
    jobs = [
        job for job in taken.jobs if job.waiting_since <= until.get(job.tenant, job.waiting_since)
    ]
    screened = screen_batch(tx, definition, jobs, turn.shared_secrets)
    if kind.subject:
        screened = ordering.take_turns(tx, definition, jobs, screened)
    news = screening.write_stops(tx, name, screened.stops, worker.name)
    log_moves(definition.name, [stop for stop in news if stop.to_state != State.WAITING])
    # Other dispatchers leave these alone while their facts are read. Should this one die in the
    # meantime, they fall due again.
    reading_seconds = sum(source.timeout for source in kind.facts.values())
    ids = [each.job.id for each in screened.passed]
    queue.postpone(tx, ids, reading_seconds + worker.lease_seconds)
    taken = replace(taken, cut_short=[*taken.cut_short, *until])
    return Admission(taken, screened.passed, has_more=bool(until) or taken.is_full)


@dataclass(frozen=True, slots=True)
class Explanation:
    decision: str
    reason: str | None
    rule: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    tested: list[Tested] = field(default_factory=list)
    budgets: list[dict[str, Any]] = field(default_factory=list)


async def explain(
    url: str, kind: StoredKind, payload: Any, scope: Scope, secrets: Secrets
) -> Explanation:
    """`payload` is as it was given. The facts are read for real, which needs a dispatcher's variables."""
    name = scope.values["kind"]
    if faults := kind.faults_in(scope.values["payload"]):
        return Explanation("reject", describe_faults(name, faults))
    resources = Resources(url)
    try:
        account = None
        if connections := make_connections(name, kind, resources):
            account = await connections.read(scope.values["tenant"], secrets)
        if isinstance(account, NoAnswer):
            return Explanation("hold", account.reason)
        secrets = secrets.for_tenant(scope.values["tenant"], account)
        scope = secrets.connect(scope, kind.connection_expressions)
        asks = {
            fact: make_reader(name, kind, source, resources).begin()
            for fact, source in kind.facts.items()
        }
        gathered = await gather_facts(asks, scope, secrets)
        if isinstance(gathered, NoAnswer):
            return Explanation("hold", gathered.reason)
        verdict = gate.judge(kind, gathered)
        facts = plain(gathered.values["facts"], secrets.scrub)
        found = Explanation(verdict.decision, verdict.reason, verdict.rule, facts, verdict.tested)
        if verdict.decision in ("allow", "review"):
            database = resources.database(name, 1)
            found = await _with_budgets(found, database, kind, gathered)
            return (
                await database.run_async(_with_twins, found, kind.similar, gathered, payload)
                if kind.similar
                else found
            )
        return found
    finally:
        await resources.close()


async def _with_budgets(
    found: Explanation, database: Database, kind: Kind, scope: Scope
) -> Explanation:
    try:
        shares = gate.shares(kind, scope)
    except gate.NoLimit as error:
        return replace(found, decision="hold", reason=str(error))
    except ExpressionError as error:
        return replace(found, decision="review", reason=str(error))
    ledger = await database.run_async(gate.read_ledger, shares, [], lock=False)
    found = replace(found, budgets=[ledger.standing(share) for share in shares])
    if over := [each["name"] for each in found.budgets if each["amount"] > each["left"]]:
        return replace(found, decision="review", reason=f"It would exceed the budget {over[-1]}.")
    return found


def _with_twins(
    tx: Transaction, found: Explanation, similar: Similar, scope: Scope, payload: Any
) -> Explanation:
    kind, tenant = scope.values["kind"], scope.values["tenant"]
    likenesses = gate.likenesses_of(tx, kind, dumps(payload), tenant, similar)
    counted = gate.counted_twins(tx, set(likenesses), similar)
    concern = about_twins(similar, gate.with_any_likeness(counted, likenesses))
    return replace(found, decision=similar.then, reason=concern.sentence) if concern else found
