"""Decide an effect's next state from its attempt's outcome. An unknown outcome is never guessed at."""

import random
import time
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from oncebox.shared import outcomes
from oncebox.shared.database import DATABASE_ERRORS
from oncebox.shared.limits import MAX_NAME_CHARACTERS, storable
from oncebox.shared.outcomes import Confirmed, Outcome, Pending, Unknown
from oncebox.shared.replies import MAX_REASON_CHARACTERS, cut, plain, stored_reply
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog import ExpressionError, Kind, Retry, render
from oncebox_core.effects import Job, move
from oncebox_core.effects.jobs import lock_row
from oncebox_core.effects.moves import Settlement, with_progress
from oncebox_core.reports import Accepted, NewReference
from oncebox_core.times import format_duration
from oncebox_dispatcher.senders.base import Attempt, Lease, RowWrite
from oncebox_dispatcher.telemetry import log, where_raised

EARLIER_DOUBT = "An earlier attempt may have reached the provider."
ACCEPTED = "The provider has accepted it, and will say how it ended."
WINDOW_CLOSED = "The provider may forget the key before another attempt could end."


class Tries(Struct, frozen=True):
    """The attempts so far, in seconds, counting the one that has just ended."""

    tries: int
    retried_for: float
    lasted: float
    in_doubt_for: float | None  # This is None unless an earlier outcome is unknown.


class Step(Struct, frozen=True):
    state: State
    reason: str | None
    doubt: bool = False
    delay: float = 0


def next_step(kind: Kind, so_far: Tries, outcome: Outcome, lease_seconds: float) -> Step:
    match outcome:
        case Pending():
            return Step(State.ACCEPTED, f"{ACCEPTED} {outcome.reason or ''}".strip(), delay=1)
        case Confirmed():
            return Step(State.DONE, outcome.reason)
        case outcomes.Refused() if so_far.in_doubt_for is None or outcome.ends_doubt:
            return Step(State.FAILED, outcome.reason)
        case outcomes.Refused():
            return _in_doubt(outcome.reason, EARLIER_DOUBT)
        case Unknown(is_final=True):
            return _in_doubt(outcome.reason, "It may have happened, and a repeat would not tell.")
        case Unknown() if kind.at_most_once:
            return _in_doubt(outcome.reason, "It may have happened, and a repeat is not safe.")
        case _:
            return _retry(kind, so_far, outcome, lease_seconds)


def _retry(
    kind: Kind, so_far: Tries, outcome: outcomes.NotSent | Unknown, lease_seconds: float
) -> Step:
    in_doubt_for = so_far.in_doubt_for
    if in_doubt_for is None and isinstance(outcome, Unknown):
        in_doubt_for = so_far.lasted
    left = kind.retry.give_up_after - so_far.retried_for
    asked = outcome.retry_after or 0
    if left <= 0 or asked > left:
        giving_up = f"Gave up after {so_far.tries} tries"
        too_long = (
            f": the provider asks for a wait of {format_duration(asked)}, past give_up_after."
        )
        giving_up += too_long if asked > max(left, 0) else "."
        if in_doubt_for is not None:
            return _in_doubt(outcome.reason, f"{giving_up} One may have reached the provider.")
        return Step(State.FAILED, f"{outcome.reason} {giving_up}")
    delay = max(asked, min(backoff(kind.retry, so_far.tries), left))
    if in_doubt_for is not None and not may_repeat(kind, in_doubt_for + delay, lease_seconds):
        return _in_doubt(outcome.reason, WINDOW_CLOSED)
    as_asked = ", as the provider asks" if asked and delay == asked else ""
    reason = f"{outcome.reason} Next try after {format_duration(delay)}{as_asked}."
    return Step(State.READY, reason, doubt=in_doubt_for is not None, delay=delay)


def may_repeat(kind: Kind, in_doubt_for: float, lease_seconds: float) -> bool:
    """A call may start as late as the end of its lease, and then take its whole timeout."""
    if kind.keyed:
        return in_doubt_for + lease_seconds + kind.timeout <= kind.keyed.remembered_for
    return not kind.at_most_once


def backoff(retry: Retry, tries: int) -> float:
    ceiling = min(retry.max, retry.first * 2.0 ** min(tries - 1, 64))
    return ceiling * random.uniform(0.75, 1)


def _in_doubt(what_happened: str, why: str) -> Step:
    return Step(State.IN_DOUBT, f"{what_happened} {why}", doubt=True)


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
    # A done effect needs its reference too, since the provider may still report that it failed.
    takes_reports = attempt.kind.accepted is not None and said is not None
    if isinstance(outcome, Pending) or (isinstance(outcome, Confirmed) and takes_reports):
        try:
            reference = _reference(attempt, outcome)
        except ExpressionError as error:  # A report by its provider key can still settle it.
            if isinstance(outcome, Pending):
                reason = f"Its reference could not be read: {error} See its reply."
    if reason:
        outcome = replace(outcome, reason=scrub(reason)[:MAX_REASON_CHARACTERS])
    lasted = time.monotonic() - attempt.lease.began
    so_far = Tries(job.tries + 1, job.retried_for + lasted, lasted, job.in_doubt_for(lasted))
    settlement = make_settlement(
        job, attempt.number, attempt.lease, attempt.kind, so_far, outcome, reply, result
    )
    if not (reference or isinstance(outcome, Pending)):
        return settlement
    if isinstance(outcome, Pending):
        settlement.detail = {"reference": reference, "result": result}
    naming = (
        NewReference(job.id, job.generation, reference, job.doubt_since or job.now)
        if reference
        else None
    )
    return Accepted(**msgspec.structs.asdict(settlement), reference=reference, naming=naming)


def _reference(attempt: Attempt, outcome: Confirmed) -> str | None:
    section = attempt.kind.accepted
    given = outcome.reference if isinstance(outcome, Pending) else None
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
    so_far: Tries,
    outcome: Outcome,
    reply: dict[str, Any] | None = None,
    result: Any = None,
) -> Settlement:
    step = next_step(kind, so_far, outcome, lease.seconds)
    progress = outcome.progress if isinstance(outcome, outcomes.NotSent) else None
    return Settlement(
        id=job.id,
        from_state=State.RUNNING,
        revision=job.revision,
        attempt=attempt,
        lease_id=lease.id,
        event=outcome.event,
        to_state=step.state,
        reason=with_progress(step.reason, step.state, progress or job.progress),
        doubt=step.doubt,
        delay=step.delay,
        retried_for=so_far.retried_for + step.delay,
        reply=reply,
        result=result,
        detail={"reply": reply} if reply and not isinstance(outcome, Confirmed) else None,
        progress=progress,
        lingers_for=lease.seconds if isinstance(outcome, Unknown) and outcome.lingering else 0,
        is_outage=isinstance(outcome, Unknown) and outcome.is_outage,
        is_a_bug=isinstance(outcome, Unknown) and outcome.is_a_bug,
        may_be_probe=lease.may_be_probe,
    )


class _LeaseLost(Exception):
    """Raising this rolls the row back."""


async def write_row(attempt: Attempt, call: RowWrite, actor: str) -> Outcome:
    done = settlement_of(attempt, call.success)

    def write(tx: Transaction) -> None:
        # The user's table comes first. While that waits for a lock, the lease can still be renewed.
        call.write(tx)
        lock_row(tx, done.id)
        if not move(tx, [done], actor):
            raise _LeaseLost

    try:
        await call.database.run_async(write)
    except _LeaseLost:
        return outcomes.NotSent("The lease was lost, so the row was rolled back.")
    except DATABASE_ERRORS as error:
        return call.failure(error)
    return outcomes.Committed(call.success.reply)
