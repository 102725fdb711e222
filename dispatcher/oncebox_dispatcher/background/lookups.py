"""Settle doubt by asking the provider whether the effect happened."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from oncebox._postgres.transactions import Db
from oncebox.states import State
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Lookup
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.durations import format_duration
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store import catalogs
from oncebox_core.store.effects import lookups, queue
from oncebox_core.store.effects.lookups import Finding
from oncebox_core.store.effects.queue import Job
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.outbound.replies import cut, plain
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import NoAnswer
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

_SOONEST_SECONDS, _LATEST_SECONDS = 1, 3600


async def reconcile(name: str, definition: Definition, worker: Worker) -> bool:
    """Look up one batch. True if more may be due."""
    kind, lookup, asker = definition.kind, definition.kind.lookup, definition.lookup
    if lookup is None or asker is None:
        return False

    def take(db: Db) -> list[Job]:
        queue.guard_transaction(db, worker.lease_seconds)
        jobs = queue.lock_due(db, name, definition.version, [State.IN_DOUBT], min(kind.slots, 50))
        queue.postpone(db, [job.id for job in jobs], lookup.timeout + worker.lease_seconds)
        return jobs

    def write(db: Db, answers: list[Any]) -> list[Finding]:
        queue.guard_transaction(db, worker.lease_seconds)
        unmoved = queue.lock_unmoved(db, jobs)
        findings = []
        for job, scope, answer in zip(jobs, scopes, answers, strict=True):
            if job.id in unmoved:
                reading = _Reading(job, lookup, secrets.scrub)
                findings.append(
                    reading.presence(scope, answer) or reading.absence(db, kind, answer)
                )
        lookups.write(db, findings, worker.name)
        return findings

    jobs, secrets = await worker.database.run_async(take), Secrets()
    if jobs:
        scopes = [
            job_scope(j, kind, secrets.reveal).plus(provider_key=j.provider_key) for j in jobs
        ]
        findings = await worker.database.run_async(write, await asker.ask(scopes, secrets))
        log_moves(name, [each for each in findings if each.to_state != State.IN_DOUBT])
    return bool(jobs)


@dataclass(frozen=True, slots=True)
class _Reading:
    """What one answer means for one effect."""

    job: Job
    lookup: Lookup
    scrub: Callable[[str], str]

    @property
    def age(self) -> float:
        """From after the last attempt had ended, to before the question was asked."""
        return (self.job.now - self.job.state_since).total_seconds()

    def finding(self, state: State, event: str, reason: str, **more: Any) -> Finding:
        return Finding(
            **self.job.standing(), to_state=state, event=event, reason=self.scrub(reason), **more
        )

    def unsettled(self, why: str, answer: Any = None, within: float = _LATEST_SECONDS) -> Finding:
        delay = min(max(self.age, _SOONEST_SECONDS), within, _LATEST_SECONDS)
        reason, detail = f"It may have happened. {why}", {"answer": plain(answer, self.scrub)}
        return self.finding(State.IN_DOUBT, "looked_up", reason, delay=delay, detail=detail)

    def presence(self, scope: Scope, answer: Any) -> Finding | None:
        """None if the answer clearly does not show the effect."""
        if isinstance(answer, NoAnswer):
            return self.unsettled(f"The lookup got no answer. {answer.reason}")
        scope, lookup = scope.plus(answer=answer), self.lookup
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

    def absence(self, db: Db, kind: Kind, answer: Any) -> Finding:
        job, reliable_after = self.job, self.lookup.absent_after
        proves_nothing = "A lookup did not find it, which proves nothing"
        if reliable_after is None:
            return self.unsettled(f"{proves_nothing}.", answer)
        if not _was_sent_as(db, job, kind):
            why = "its request has changed since, so it may lack the reference"
            return self.unsettled(f"{proves_nothing}: {why}.", answer)
        if self.age < reliable_after:
            return self.unsettled(f"{proves_nothing} yet.", answer, reliable_after - self.age)
        absent = f"A lookup did not find it after {format_duration(reliable_after)}, so it did not happen."
        if lookups.was_cancelled(db, job.id, job.attempt):
            return self.finding(State.CANCELLED, "found_absent", f"{absent} It had been cancelled.")
        if job.retried_for + reliable_after >= kind.retry.give_up_after:
            return self.finding(
                State.FAILED, "found_absent", f"{absent} Gave up after {job.tries} tries."
            )
        return self.finding(State.PROPOSED, "found_absent", absent, waited=reliable_after)


def _was_sent_as(db: Db, job: Job, newest: Kind) -> bool:
    try:
        sent = catalogs.stored_kind(db, job.kind, job.catalog_version or 0)
    except ValidationError:
        return False
    return bool(sent.request_source == newest.request_source) and _carrier(sent) == _carrier(newest)


def _carrier(kind: Kind) -> tuple[str | None, str | None] | None:
    return (kind.keyed.key_header, kind.keyed.key_field) if kind.keyed else None
