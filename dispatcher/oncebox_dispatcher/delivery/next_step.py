"""What follows an attempt. The promise of no guessing is kept here."""

import random

from msgspec import Struct

from oncebox.states import State
from oncebox_core.catalog.model.kind import Kind, Retry
from oncebox_core.durations import format_duration
from oncebox_dispatcher.outcomes import Confirmed, NotSent, Outcome, Pending, Refused, Unknown

EARLIER_DOUBT = "An earlier attempt may have reached the provider."
ACCEPTED = "The provider has accepted it, and will say how it ended."
WINDOW_CLOSED = "The provider may forget the key before another attempt could end."


class Course(Struct, frozen=True):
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


def next_step(kind: Kind, course: Course, outcome: Outcome, lease_seconds: float) -> Step:
    match outcome:
        case Pending():
            return Step(State.ACCEPTED, f"{ACCEPTED} {outcome.reason or ''}".strip(), delay=1)
        case Confirmed():
            return Step(State.DONE, outcome.reason)
        case Refused() if course.in_doubt_for is None or outcome.ends_doubt:
            return Step(State.FAILED, outcome.reason)
        case Refused():
            return _in_doubt(outcome.reason, EARLIER_DOUBT)
        case Unknown(is_final=True):
            return _in_doubt(outcome.reason, "It may have happened, and a repeat would not tell.")
        case Unknown() if kind.at_most_once:
            return _in_doubt(outcome.reason, "It may have happened, and a repeat is not safe.")
        case _:
            return _retry(kind, course, outcome, lease_seconds)


def _retry(kind: Kind, course: Course, outcome: NotSent | Unknown, lease_seconds: float) -> Step:
    in_doubt_for = course.in_doubt_for
    if in_doubt_for is None and isinstance(outcome, Unknown):
        in_doubt_for = course.lasted
    left = kind.retry.give_up_after - course.retried_for
    asked = outcome.retry_after or 0
    if left <= 0 or asked > left:
        giving_up = f"Gave up after {course.tries} tries"
        too_long = (
            f": the provider asks for a wait of {format_duration(asked)}, past give_up_after."
        )
        giving_up += too_long if asked > max(left, 0) else "."
        if in_doubt_for is not None:
            return _in_doubt(outcome.reason, f"{giving_up} One may have reached the provider.")
        return Step(State.FAILED, f"{outcome.reason} {giving_up}")
    delay = max(asked, min(backoff(kind.retry, course.tries), left))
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
