"""Ask the provider how an effect ended that is in doubt, or that it has only accepted."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from msgspec import Struct

from oncebox.shared.replies import cut, plain
from oncebox.shared.transactions import Transaction, guard_transaction
from oncebox.states import State
from oncebox_core import catalog
from oncebox_core.catalog import ExpressionError, Kind, Lookup, Scope, render
from oncebox_core.effects import Job, history, job_scope, move, queue
from oncebox_core.effects.moves import Finding
from oncebox_core.times import format_duration
from oncebox_dispatcher.secrets import may_be_another_account
from oncebox_dispatcher.sources import base
from oncebox_dispatcher.sources.base import NoAnswer
from oncebox_dispatcher.telemetry import log_moves
from oncebox_dispatcher.tenants import StartedBatch, Taken, Turn
from oncebox_dispatcher.worker import Definition, Worker

STATES = (State.IN_DOUBT, State.ACCEPTED)
_BATCH = 50
_SOONEST_SECONDS, _LATEST_SECONDS = 1, 3600
_PROVES_NOTHING = "A lookup did not find it, which proves nothing"


def batch_size(definition: Definition) -> int:
    return min(definition.kind.slots, _BATCH)


async def begin(worker: Worker, turn: Turn, limit: int) -> StartedBatch:
    taken = await worker.database.run_async(_take, worker, turn, limit)
    return StartedBatch(taken, taken.jobs, _look_up(worker, turn, taken.jobs))


def _take(tx: Transaction, worker: Worker, turn: Turn, limit: int) -> Taken:
    if (lookup := turn.definition.kind.lookup) is None:
        return Taken()
    guard_transaction(tx, worker.lease_seconds)
    taken = turn.take(tx, STATES, limit)
    queue.postpone(tx, [job.id for job in taken.jobs], lookup.timeout + worker.lease_seconds)
    return taken


async def _look_up(worker: Worker, turn: Turn, jobs: list[Job]) -> AsyncIterator[list[Job]]:
    """Yields each part whose findings are stored."""
    definition, kind = turn.definition, turn.definition.kind
    if not (jobs and kind.lookup and definition.lookup):
        return
    ask, lookup = definition.lookup.begin(), kind.lookup
    questions = [_read(turn, lookup, ask, job) for job in jobs]
    answers = base.as_they_come(questions, worker.stopping, promptly=kind.per_tenant)
    async with aclosing(answers):
        async for answered in answers:
            readings = [
                _Reading(
                    jobs[at], lookup, job_scope(jobs[at], kind), each, turn.shared_secrets.scrub
                )
                if isinstance(each, NoAnswer)
                else each
                for at, each in answered.items()
            ]
            findings = await worker.database.run_async(_store, worker, kind, readings)
            log_moves(definition.name, [each for each in findings if each.to_state not in STATES])
            yield [each.job for each in readings]


async def _read(turn: Turn, lookup: Lookup, ask: base.Ask, job: Job) -> "_Reading | NoAnswer":
    kind, secrets = turn.definition.kind, turn.secrets(job.tenant)
    if isinstance(secrets, NoAnswer):
        return secrets
    if job.account != secrets.account_digest:
        return NoAnswer(
            "Its connection has changed since it was sent, so another account would be asked."
        )
    scope = job_scope(job, kind, secrets.reveal).plus(provider_key=job.provider_key)
    if job.reference:
        scope = scope.plus(reference=job.reference)
    scope = secrets.connect(
        scope.unmasked(secrets.unmasked(scope.masks)), kind.connection_expressions
    )
    if isinstance(answer := await ask(scope, secrets), NoAnswer):
        turn.definition.forget_connection(secrets)
    return _Reading(
        job, lookup, scope, answer, secrets.scrub, may_be_another_account(job, kind, secrets)
    )


def _store(
    tx: Transaction, worker: Worker, kind: Kind, readings: list["_Reading"]
) -> list[Finding]:
    guard_transaction(tx, worker.lease_seconds)
    unmoved = worker.passed_over.lock_unmoved(tx, [each.job for each in readings])
    findings = [e.finding(tx, kind) for e in readings if e.job.id in unmoved]
    # Polling is routine for an accepted effect, so only a new answer enters its history.
    before = {each.job.id: each.job.reason for each in readings}
    news = [
        each
        for each in findings
        if each.to_state != State.ACCEPTED or each.reason != before[each.id]
    ]
    for each in findings:
        if each not in news:
            queue.postpone(tx, [each.id], each.delay)
    move(tx, news, worker.name)
    return news


class _Reading(Struct, frozen=True):
    """What one answer means for one effect."""

    job: Job
    lookup: Lookup
    scope: Scope
    answer: base.Answer | NoAnswer
    scrub: Callable[[str], str]
    may_be_elsewhere: bool = False

    def _to(self, state: State, event: str, reason: str, **more: Any) -> Finding:
        return Finding.of(self.job, state, event, self.scrub(reason), **more)

    def _unsettled(self, why: str, within: float = _LATEST_SECONDS) -> Finding:
        in_doubt_for = (self.job.now - self.job.state_since).total_seconds()
        delay = min(max(in_doubt_for, _SOONEST_SECONDS), within, _LATEST_SECONDS)
        answer = self.answer.value if isinstance(self.answer, base.Answer) else None
        opening = (
            "The provider has accepted it." if self.job.was_accepted else "It may have happened."
        )
        detail = {"answer": plain(answer, self.scrub)}
        return self._to(
            State(self.job.state), "looked_up", f"{opening} {why}", delay=delay, detail=detail
        )

    def finding(self, tx: Transaction, kind: Kind) -> Finding:
        answer, lookup = self.answer, self.lookup
        if isinstance(answer, NoAnswer):
            return self._unsettled(f"The lookup got no answer. {answer.reason}")
        scope = self.scope.plus(answer=answer.value)
        try:
            if lookup.failed and lookup.failed.holds(scope):
                detail = {"answer": plain(answer.value, self.scrub)}
                reason = "A lookup found that it has failed."
                return self._to(State.FAILED, "found_failed", reason, detail=detail)
            if self._shows_it(answer.value, scope):
                result = answer.value if lookup.result is None else render(lookup.result, scope)
                result = cut(plain(result, self.scrub))[0]
                return self._to(
                    State.DONE, "found", "A lookup found it at the provider.", result=result
                )
            if self.job.was_accepted:
                return self._unsettled("A lookup does not show it as ended yet.")
            flaw = self._flaw(answer, scope, kind)
        except ExpressionError as error:
            return self._unsettled(f"The lookup's answer could not be read: {error}")
        return self._unsettled(f"{_PROVES_NOTHING}: {flaw}.") if flaw else self._absence(tx, kind)

    def _shows_it(self, answer: Any, scope: Scope) -> bool:
        if self.lookup.found:
            return self.lookup.found.holds(scope)
        if self.lookup.sql:
            return base.holds_anything(answer)
        return base.holds_anything(answer) and not (
            base.says_failure(answer) or base.wraps_nothing(answer)
        )

    def _flaw(self, answer: base.Answer, scope: Scope, kind: Kind) -> str | None:
        """The reason, if any, why this answer cannot prove that the effect did not happen."""
        lookup = self.lookup
        if self.may_be_elsewhere:
            return "its credentials have changed since it was sent, and may be another account's"
        if not lookup.sql and base.says_failure(answer.value):
            return "its answer says that it failed"
        if not lookup.sql and (answer.has_more or base.says_more(answer.value)):
            return "its answer says that there is more. Narrow the search"
        if lookup.found is None and answer.value:
            return "the lookup has no `found` by which to read its answer"
        # Here `found` means "has succeeded", so a request that is still pending fails that test too.
        if (kind.accepted or lookup.failed) and not base.is_empty(answer.value):
            return "its answer is not empty, so the request may be pending"
        if lookup.complete and not lookup.complete.holds(scope):
            return "its answer is not `complete`"
        return None

    def _absence(self, tx: Transaction, kind: Kind) -> Finding:
        job, reliable_after = self.job, self.lookup.absent_after
        if reliable_after is None:
            return self._unsettled(f"{_PROVES_NOTHING}.")
        if not _was_sent_as(tx, job, kind):
            why = "its request has changed since, so it may lack the reference"
            return self._unsettled(f"{_PROVES_NOTHING}: {why}.")
        if job.quiet_for < 0:
            return self._unsettled(f"{_PROVES_NOTHING}: its call is still running.")
        if job.quiet_for < reliable_after:
            return self._unsettled(f"{_PROVES_NOTHING} yet.", reliable_after - job.quiet_for)
        absent = f"A lookup did not find it after {format_duration(reliable_after)}, so it did not happen."
        if history.withdrawn_by(tx, job.id):
            return self._to(State.CANCELLED, "found_absent", f"{absent} It had been cancelled.")
        if job.retried_for + reliable_after >= kind.retry.give_up_after:
            return self._to(
                State.FAILED, "found_absent", f"{absent} Gave up after {job.tries} tries."
            )
        return self._to(State.PROPOSED, "found_absent", absent, waited=reliable_after)


def _was_sent_as(tx: Transaction, job: Job, newest: Kind) -> bool:
    if job.catalog_version is None:
        return False
    sent = catalog.stored_kind(tx, job.kind, job.catalog_version)
    return bool(sent.request_source == newest.request_source) and _carrier(sent) == _carrier(newest)


def _carrier(kind: Kind) -> tuple[str | None, str | None] | None:
    return (kind.keyed.key_header, kind.keyed.key_field) if kind.keyed else None
