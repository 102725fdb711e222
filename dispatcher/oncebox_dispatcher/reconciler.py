"""Settle doubt by asking the provider whether the effect happened."""

from typing import Any

from oncebox.catalog.expressions import ExpressionError, Scope
from oncebox.catalog.gate_model import Lookup
from oncebox.catalog.templates import render
from oncebox.durations import format_duration
from oncebox.scopes import job_scope
from oncebox.states import State
from oncebox.store import claims, lookups
from oncebox.store.claims import Job
from oncebox.store.db import Db
from oncebox.store.lookups import Finding
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.logs import log_moves
from oncebox_dispatcher.replies import cut
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources import NoAnswer
from oncebox_dispatcher.worker import Worker

_SOONEST_SECONDS, _LATEST_SECONDS = 1, 3600


async def reconcile(name: str, definition: Definition, worker: Worker) -> bool:
    """Look up one batch. True if more may be due."""
    kind, lookup, asker = definition.kind, definition.kind.lookup, definition.lookup
    if lookup is None or asker is None:
        return False

    def take(db: Db) -> list[Job]:
        claims.guard_transaction(db, worker.lease_seconds)
        jobs = claims.lock_due(db, name, definition.version, [State.IN_DOUBT], min(kind.slots, 50))
        claims.postpone(db, [job.id for job in jobs], lookup.timeout + worker.lease_seconds)
        return jobs

    def write(db: Db, answers: list[Any]) -> list[Finding]:
        claims.guard_transaction(db, worker.lease_seconds)
        unmoved = claims.lock_unmoved(db, jobs)
        findings = [
            _finding(db, job, definition, lookup, scope, answer)
            for job, scope, answer in zip(jobs, scopes, answers, strict=True)
            if job.id in unmoved
        ]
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


def _finding(
    db: Db, job: Job, definition: Definition, lookup: Lookup, scope: Scope, answer: Any
) -> Finding:
    # Measured to before the question was asked, from after the last attempt had ended.
    age = (job.now - job.state_since).total_seconds()
    delay = min(max(age, _SOONEST_SECONDS), _LATEST_SECONDS)

    def finding(state: State, event: str, reason: str, **more: Any) -> Finding:
        return Finding(**job.standing(), to_state=state, event=event, reason=reason, **more)

    if isinstance(answer, NoAnswer):
        reason = f"It may have happened, and the lookup got no answer. {answer.reason}"
        return finding(State.IN_DOUBT, "looked_up", reason, delay=delay)
    scope, detail = scope.plus(answer=answer), {"answer": answer}
    try:
        is_found = (
            lookup.found.holds(scope) if lookup.found else answer not in (None, [], {}, False)
        )
        if is_found:
            result = answer if lookup.result is None else cut(render(lookup.result, scope))[0]
            return finding(
                State.DONE,
                "found",
                "A lookup found it at the provider.",
                result=result,
                detail=detail,
            )
    except ExpressionError as error:
        reason = f"It may have happened, and the lookup's answer could not be read: {error}"
        return finding(State.IN_DOUBT, "looked_up", reason, delay=delay, detail=detail)
    if lookup.absent_after is None or age < lookup.absent_after:
        if lookup.absent_after is not None:
            delay = min(delay, lookup.absent_after - age)
        reason = "It may have happened. A lookup did not find it, which proves nothing"
        reason += "." if lookup.absent_after is None else " yet."
        return finding(State.IN_DOUBT, "looked_up", reason, delay=delay, detail=detail)
    absent = f"A lookup did not find it after {format_duration(lookup.absent_after)}, so it did not happen."
    if lookups.was_cancelled(db, job.id, job.attempt):
        return finding(State.CANCELLED, "found_absent", f"{absent} It had been cancelled.")
    if job.retried_for + age >= definition.kind.retry.give_up_after:
        return finding(State.FAILED, "found_absent", f"{absent} Gave up after {job.tries} tries.")
    return finding(State.PROPOSED, "found_absent", absent)
