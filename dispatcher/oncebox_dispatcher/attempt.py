"""One try at one effect: what it is made from, and the settlement that it leads to."""

import time
from dataclasses import dataclass, replace
from typing import Any

from oncebox.states import State
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_core.store.effects.leases import Settlement
from oncebox_core.store.effects.queue import Job
from oncebox_dispatcher.delivery.next_step import Course, next_step
from oncebox_dispatcher.outbound.replies import MAX_REASON_CHARACTERS, cut, plain, stored_reply
from oncebox_dispatcher.outcomes import Confirmed, NotSent, Outcome
from oncebox_dispatcher.provider_keys import provider_key
from oncebox_dispatcher.secrets import Secrets


@dataclass(frozen=True, slots=True)
class Lease:
    """`began` is this process's monotonic clock, no later than when the database's began."""

    id: int
    seconds: float
    began: float

    def is_surely_held(self) -> bool:
        return time.monotonic() - self.began < self.seconds * 0.8


class Attempt:
    """Made from the job as it stood before its claim."""

    def __init__(
        self, job: Job, kind: StoredKind, lease: Lease, secrets: Secrets, scope: Scope
    ) -> None:
        self.job = job
        self.kind = kind
        self.lease = lease
        self.secrets = secrets
        self.number = job.attempt + 1
        self.scope = scope
        self.provider_key = ""

    @property
    def due_since(self) -> float:
        """When it was recorded, scheduled for or retried, on this process's monotonic clock."""
        return self.lease.began - (self.job.now - self.job.waiting_since).total_seconds()

    def choose_provider_key(self) -> None:
        """A key that the provider may have seen is kept, whatever the catalog says by now."""
        job, keyed = self.job, self.kind.keyed
        if job.provider_key and job.reached:
            self.provider_key = job.provider_key
        elif keyed and keyed.key_value:
            self.provider_key = keyed.key_value.text(self.scope)
        else:
            self.provider_key = provider_key(self.kind.namespace, job.kind, job.key, job.generation)
        self.scope = self.scope.plus(provider_key=self.provider_key)

    def settlement(self, outcome: Outcome) -> Settlement:
        job, scrub = self.job, self.secrets.scrub
        reply = None if outcome.reply is None else stored_reply(outcome.reply, scrub)
        result = None
        if isinstance(outcome, Confirmed) and reply is not None:
            result = reply["body"] if self.kind.result is None else self._result(outcome)
        if outcome.reason:
            outcome.reason = scrub(outcome.reason)[:MAX_REASON_CHARACTERS]
        lasted = time.monotonic() - self.lease.began
        course = Course(job.tries + 1, job.retried_for + lasted, lasted, job.in_doubt_for(lasted))
        settlement = settlement_for(
            job, self.number, self.lease, self.kind, course, outcome, reply=reply
        )
        settlement.result = result
        return settlement

    def _result(self, outcome: Confirmed) -> Any:
        """The effect has happened, so a template that fails costs only the result."""
        try:
            result = render(self.kind.result, self.scope.plus(reply=outcome.reply))
        except ExpressionError as error:
            outcome.reason = f"Done, but its result could not be made: {error} See its reply."
            return None
        return cut(plain(result, self.secrets.scrub))[0]


def settlement_for(
    job: Job,
    attempt: int,
    lease: Lease,
    kind: StoredKind,
    course: Course,
    outcome: Outcome,
    reply: dict[str, Any] | None = None,
) -> Settlement:
    step = next_step(kind, course, outcome, lease.seconds)
    progress = outcome.progress if isinstance(outcome, NotSent) else None
    if step.state == State.FAILED and (progress or job.progress):
        step = replace(step, reason=f"{step.reason} The part that its reply shows was delivered.")
    return Settlement(
        id=job.id,
        from_state="running",
        revision=job.revision,
        attempt=attempt,
        lease_id=lease.id,
        event=outcome.event,
        to_state=step.state,
        reason=step.reason,
        doubt=step.doubt,
        delay=step.delay,
        retried_for=course.retried_for + step.delay,
        reply=reply,
        detail={"reply": reply} if reply and not isinstance(outcome, Confirmed) else None,
        progress=progress,
    )
