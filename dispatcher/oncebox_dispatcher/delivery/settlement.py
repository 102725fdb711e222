"""Turn an attempt's outcome into the move that settles it."""

import time
from dataclasses import replace
from typing import Any

import msgspec

from oncebox._limits import MAX_NAME_CHARACTERS, storable
from oncebox.states import State
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Accepted, Settlement
from oncebox_core.store.effects.provider_reports import Naming
from oncebox_dispatcher.attempt import Attempt, Lease
from oncebox_dispatcher.delivery.next_step import Course, next_step
from oncebox_dispatcher.outbound.replies import MAX_REASON_CHARACTERS, cut, plain, stored_reply
from oncebox_dispatcher.outcomes import Confirmed, NotSent, Outcome, Pending, Unknown
from oncebox_dispatcher.telemetry.logs import log, where_raised


def settlement_of(attempt: Attempt, outcome: Outcome) -> Settlement:
    try:
        return _settlement_of(attempt, outcome, outcome.reply)
    except Exception as error:  # The outcome counts, even where its reply cannot be read.
        log.error("could not read a reply", effect=attempt.job.id, error=where_raised(error))
        return _settlement_of(attempt, outcome, None)


def _settlement_of(attempt: Attempt, outcome: Outcome, said: dict[str, Any] | None) -> Settlement:
    job, scrub = attempt.job, attempt.secrets.scrub
    reply = None if said is None else stored_reply(said, scrub)
    result, reason = None, outcome.reason
    if isinstance(outcome, Confirmed) and reply is not None:
        try:
            result = _result(attempt, outcome, reply)
        except ExpressionError as error:  # The effect has happened, so this costs only the result.
            opening = "Its" if isinstance(outcome, Pending) else "Done, but its"
            reason = f"{opening} result could not be made: {error} See its reply."
    reference = None
    # One that is done at once needs its reference too, since a report may yet contradict it.
    if (
        isinstance(outcome, Confirmed) and attempt.kind.accepted and said is not None
    ) or isinstance(outcome, Pending):
        try:
            reference = _reference(attempt, outcome)
        except ExpressionError as error:  # A report by its provider key can still settle it.
            if isinstance(outcome, Pending):
                reason = f"Its reference could not be read: {error} See its reply."
    if reason:
        outcome = replace(outcome, reason=scrub(reason)[:MAX_REASON_CHARACTERS])
    lasted = time.monotonic() - attempt.lease.began
    course = Course(job.tries + 1, job.retried_for + lasted, lasted, job.in_doubt_for(lasted))
    settlement = make_settlement(
        job, attempt.number, attempt.lease, attempt.kind, course, outcome, reply, result
    )
    if not (reference or isinstance(outcome, Pending)):
        return settlement
    if isinstance(outcome, Pending):
        settlement.detail = {"reference": reference, "result": result}
    naming = (
        Naming(job.id, job.generation, reference, job.doubt_since or job.now) if reference else None
    )
    return Accepted(**msgspec.structs.asdict(settlement), reference=reference, naming=naming)


def _reference(attempt: Attempt, outcome: Confirmed) -> str | None:
    given, section = (
        outcome.reference if isinstance(outcome, Pending) else None,
        attempt.kind.accepted,
    )
    if given is None and section and section.reference:
        given = section.reference.text(attempt.scope.plus(reply=outcome.reply))
    if given is None:
        return None
    given = storable(given).strip()
    if not 0 < len(given) <= MAX_NAME_CHARACTERS or attempt.secrets.scrub(given) != given:
        raise ExpressionError("It is empty, is longer than 255 characters, or holds a secret.")
    return given


def _result(attempt: Attempt, outcome: Confirmed, stored: dict[str, Any]) -> Any:
    if attempt.kind.result is None:
        return stored["body"]
    result = render(attempt.kind.result, attempt.scope.plus(reply=outcome.reply))
    return cut(plain(result, attempt.secrets.scrub))[0]


def make_settlement(
    job: Job,
    attempt: int,
    lease: Lease,
    kind: Kind,
    course: Course,
    outcome: Outcome,
    reply: dict[str, Any] | None = None,
    result: Any = None,
) -> Settlement:
    step = next_step(kind, course, outcome, lease.seconds)
    reason, progress = step.reason, outcome.progress if isinstance(outcome, NotSent) else None
    if step.state == State.FAILED and (progress or job.progress):
        reason = f"{reason} The part that its reply shows was delivered."
    return Settlement(
        id=job.id,
        from_state=State.RUNNING,
        revision=job.revision,
        attempt=attempt,
        lease_id=lease.id,
        event=outcome.event,
        to_state=step.state,
        reason=reason,
        doubt=step.doubt,
        delay=step.delay,
        retried_for=course.retried_for + step.delay,
        reply=reply,
        result=result,
        detail={"reply": reply} if reply and not isinstance(outcome, Confirmed) else None,
        progress=progress,
        lingers_for=lease.seconds if isinstance(outcome, Unknown) and outcome.lingering else 0,
        is_outage=isinstance(outcome, Unknown) and outcome.is_outage,
        is_a_bug=isinstance(outcome, Unknown) and outcome.is_a_bug,
        may_be_probe=lease.may_be_probe,
    )
