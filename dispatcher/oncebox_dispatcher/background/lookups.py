"""Settle doubt by asking the provider whether the effect happened."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Lookup
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.durations import format_duration
from oncebox_core.operations.moving import move
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store import catalogs
from oncebox_core.store.audit import history
from oncebox_core.store.effects import queue
from oncebox_core.store.effects.jobs import Job, lock_unmoved
from oncebox_core.store.effects.moves import Finding
from oncebox_core.store.guards import guard_transaction
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.outbound.replies import cut, plain
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import NoAnswer
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

_BATCH = 50
_SOONEST_SECONDS, _LATEST_SECONDS = 1, 3600


async def look_up_batch(worker: Worker, definition: Definition) -> bool:
    """Returns whether more may be due."""
    kind, lookup, asker = definition.kind, definition.kind.lookup, definition.lookup
    if lookup is None or asker is None:
        return False
    jobs, secrets = await worker.database.run_async(_take, worker, definition, lookup), Secrets()
    if not jobs:
        return False
    scopes = [job_scope(j, kind, secrets.reveal).plus(provider_key=j.provider_key) for j in jobs]
    answers = await asker.ask(scopes, secrets)
    readings = [
        _Reading(job, lookup, scope, answer, secrets.scrub)
        for job, scope, answer in zip(jobs, scopes, answers, strict=True)
    ]
    findings = await worker.database.run_async(_store, worker, kind, readings)
    log_moves(definition.name, [each for each in findings if each.to_state != State.IN_DOUBT])
    return True


def _take(tx: Transaction, worker: Worker, definition: Definition, lookup: Lookup) -> list[Job]:
    guard_transaction(tx, worker.lease_seconds)
    limit = min(definition.kind.slots, _BATCH)
    jobs = queue.lock_due(tx, definition.name, definition.version, [State.IN_DOUBT], limit)
    queue.postpone(tx, [job.id for job in jobs], lookup.timeout + worker.lease_seconds)
    return jobs


def _store(
    tx: Transaction, worker: Worker, kind: Kind, readings: list["_Reading"]
) -> list[Finding]:
    guard_transaction(tx, worker.lease_seconds)
    unmoved = lock_unmoved(tx, [each.job for each in readings])
    findings = [e.presence() or e.absence(tx, kind) for e in readings if e.job.id in unmoved]
    move(tx, findings, worker.name)
    return findings


@dataclass(frozen=True, slots=True)
class _Reading:
    """What one answer means for one effect."""

    job: Job
    lookup: Lookup
    scope: Scope
    answer: Any
    scrub: Callable[[str], str]

    @property
    def age(self) -> float:
        """The seconds from the end of the last attempt until just before the question was asked."""
        return (self.job.now - self.job.state_since).total_seconds()

    def finding(self, state: State, event: str, reason: str, **more: Any) -> Finding:
        return Finding(
            **self.job.standing(), to_state=state, event=event, reason=self.scrub(reason), **more
        )

    def unsettled(self, why: str, answer: Any = None, within: float = _LATEST_SECONDS) -> Finding:
        delay = min(max(self.age, _SOONEST_SECONDS), within, _LATEST_SECONDS)
        reason, detail = f"It may have happened. {why}", {"answer": plain(answer, self.scrub)}
        return self.finding(State.IN_DOUBT, "looked_up", reason, delay=delay, detail=detail)

    def presence(self) -> Finding | None:
        """Returns None if the answer clearly does not show the effect."""
        answer = self.answer
        if isinstance(answer, NoAnswer):
            return self.unsettled(f"The lookup got no answer. {answer.reason}")
        scope, lookup = self.scope.plus(answer=answer), self.lookup
        try:
            if not (lookup.found.holds(scope) if lookup.found else answer):
                return None
            result = answer if lookup.result is None else render(lookup.result, scope)
        except ExpressionError as error:
            return self.unsettled(f"The lookup's answer could not be read: {error}", answer)
        result = cut(plain(result, self.scrub))[0]
        return self.finding(
            State.DONE, "found", "A lookup found it at the provider.", result=result
        )

    def absence(self, tx: Transaction, kind: Kind) -> Finding:
        job, answer, reliable_after = self.job, self.answer, self.lookup.absent_after
        proves_nothing = "A lookup did not find it, which proves nothing"
        if reliable_after is None:
            return self.unsettled(f"{proves_nothing}.", answer)
        if not _was_sent_as(tx, job, kind):
            why = "its request has changed since, so it may lack the reference"
            return self.unsettled(f"{proves_nothing}: {why}.", answer)
        if self.age < reliable_after:
            return self.unsettled(f"{proves_nothing} yet.", answer, reliable_after - self.age)
        absent = f"A lookup did not find it after {format_duration(reliable_after)}, so it did not happen."
        if any(each.event == "cancelled" for each in history.of_attempt(tx, job.id, job.attempt)):
            return self.finding(State.CANCELLED, "found_absent", f"{absent} It had been cancelled.")
        if job.retried_for + reliable_after >= kind.retry.give_up_after:
            return self.finding(
                State.FAILED, "found_absent", f"{absent} Gave up after {job.tries} tries."
            )
        return self.finding(State.PROPOSED, "found_absent", absent, waited=reliable_after)


def _was_sent_as(tx: Transaction, job: Job, newest: Kind) -> bool:
    try:
        sent = catalogs.stored_kind(tx, job.kind, job.catalog_version or 0)
    except ValidationError:
        return False
    return bool(sent.request_source == newest.request_source) and _carrier(sent) == _carrier(newest)


def _carrier(kind: Kind) -> tuple[str | None, str | None] | None:
    return (kind.keyed.key_header, kind.keyed.key_field) if kind.keyed else None
