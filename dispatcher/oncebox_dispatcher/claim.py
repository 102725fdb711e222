"""Claim a batch: lock due effects, prepare their calls, and mark them running.

All of it is one short transaction. An effect that cannot be prepared never counts as attempted.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from oncebox.catalog.expressions import ExpressionError, UnfitValue
from oncebox.catalog.schema import describe_faults
from oncebox.limits import storable
from oncebox.states import State
from oncebox.store import claims
from oncebox.store.claims import Job, Start, Stop
from oncebox.store.db import Db
from oncebox_dispatcher.attempt import Attempt, Lease
from oncebox_dispatcher.definitions import Definitions
from oncebox_dispatcher.logs import log, where_raised
from oncebox_dispatcher.next_step import EARLIER_DOUBT, WINDOW_CLOSED, may_repeat
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders.base import Call

_STATES = (State.READY, State.WAITING, State.PROPOSED)
_SOONEST_RECHECK_SECONDS, _LATEST_RECHECK_SECONDS = 2, 256


@dataclass(slots=True)
class Claim:
    """`calls` is filled before the commit, so it is there even if the commit's fate is unknown."""

    kind: str
    version: int
    limit: int
    lease: Lease
    worker: str
    definitions: Definitions
    found: int = 0
    calls: list[tuple[Attempt, Call]] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    _secrets: Secrets = field(default_factory=Secrets)

    def take(self, db: Db) -> None:
        claims.guard_transaction(db, self.lease.seconds)
        jobs = claims.lock_due(db, self.kind, self.version, _STATES, self.limit)
        self.found = len(jobs)
        starts, prepared = [], []
        unchanged: dict[float, list[int]] = defaultdict(list)
        for job in jobs:
            version = job.catalog_version if job.frozen and job.catalog_version else self.version
            verdict = self._judge(db, job, version)
            if not isinstance(verdict, Stop):
                prepared.append(verdict)
                starts.append(_start(verdict[0], version))
            elif (verdict.to_state, verdict.reason) == (job.state, job.reason):
                unchanged[verdict.delay].append(job.id)
            else:
                self.stops.append(verdict)
        for delay, ids in unchanged.items():
            claims.postpone(db, ids, delay)
        claims.stop(db, self.stops, self.worker, self.version)
        started = claims.start(db, starts, self.worker, self.lease.id, self.lease.seconds)
        self.calls = [(attempt, call) for attempt, call in prepared if attempt.job.id in started]

    def _judge(self, db: Db, job: Job, version: int) -> tuple[Attempt, Call] | Stop:
        try:
            definition = self.definitions.get(db, self.kind, version)
        except Hold as hold:
            return held(job, str(hold))
        kind = definition.kind
        in_doubt_for = job.in_doubt_for()
        if in_doubt_for is not None and not may_repeat(kind, in_doubt_for, self.lease.seconds):
            reason = f"{EARLIER_DOUBT} {WINDOW_CLOSED}"
            return Stop(
                **job.standing(), to_state=State.IN_DOUBT, event="window_closed", reason=reason
            )
        try:
            attempt = Attempt(job, kind, self.lease, self._secrets)
            if not job.frozen and (faults := kind.payload.faults(attempt.payload)):
                return rejected(job, describe_faults(self.kind, faults))
            attempt.choose_provider_key()
            return attempt, definition.sender.prepare(attempt)
        except UnfitValue as error:
            return (held if job.frozen else rejected)(job, self._secrets.scrub(str(error)))
        except ExpressionError as error:
            return held(job, self._secrets.scrub(f"{error} Mend the catalog and apply it."))
        except Hold as hold:
            return held(job, self._secrets.scrub(str(hold)))
        except Exception as error:  # One effect must not keep its batch from being claimed.
            log.error("could not prepare a call", effect=job.id, error=where_raised(error))
            return held(job, f"Its call could not be prepared: {where_raised(error)}.")


def _start(attempt: Attempt, version: int) -> Start:
    return Start(
        **attempt.job.standing(),
        to_state=State.RUNNING,
        event="claimed",
        catalog_version=version,
        provider_key=attempt.provider_key,
    )


def rejected(job: Job, reason: str) -> Stop:
    return Stop(
        **job.standing(),
        to_state=State.REJECTED,
        event="rejected",
        reason=storable(reason),
        correctable=True,
    )


def held(job: Job, reason: str) -> Stop:
    """The longer an effect has been held, the less often it is looked at."""
    waited = (job.now - job.state_since).total_seconds() if job.state == State.WAITING else 0
    delay = _SOONEST_RECHECK_SECONDS
    while delay < min(waited / 4, _LATEST_RECHECK_SECONDS):
        delay *= 2
    return Stop(
        **job.standing(), to_state=State.WAITING, event="held", reason=storable(reason), delay=delay
    )
