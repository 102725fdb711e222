"""Claim a batch: lock due effects, prepare their calls, and mark them running.

All of it is one short transaction. An effect that cannot be prepared never counts as attempted.
A kind with only a schema is gated here too.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

from oncebox._limits import storable
from oncebox._payload_schema import describe_faults
from oncebox._postgres.transactions import Db
from oncebox.states import State
from oncebox_core.catalog.expressions.language import ExpressionError, Scope, UnfitValue
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations import retention
from oncebox_core.operations.pacing import Allowance
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store.effects import ordering, queue
from oncebox_core.store.effects.queue import Job, Start, Stop
from oncebox_dispatcher.attempt import Attempt, Lease
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.delivery.next_step import EARLIER_DOUBT, WINDOW_CLOSED, may_repeat
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders.base import Call
from oncebox_dispatcher.telemetry.logs import log, where_raised
from oncebox_dispatcher.worker import Worker

_SOONEST_RECHECK_SECONDS, _LATEST_RECHECK_SECONDS = 2, 256


@dataclass(slots=True)
class Claim:
    """`calls` is filled before the commit, so it is there even if the commit's fate is unknown."""

    name: str
    newest: Definition
    limit: int
    lease: Lease
    worker: Worker
    ask_again_in: float | None = None  # None if nothing more is due.
    calls: list[tuple[Attempt, Call]] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    _secrets: Secrets = field(default_factory=Secrets)

    def take(self, db: Db) -> None:
        # The wait for a connection was no part of the lease, and under load it can be long.
        self.lease = replace(self.lease, began=time.monotonic())
        version, actor = self.newest.version, self.worker.name
        queue.guard_transaction(db, self.lease.seconds)
        ungated = () if self.newest.kind.is_gated else (State.WAITING, State.PROPOSED)
        kind = self.newest.kind
        allowance = Allowance(db, kind.shared_limits, kind.breaker_name(self.name))
        limit = min(self.limit, allowance.calls)
        jobs = (
            queue.lock_due(db, self.name, version, (State.READY, *ungated), limit) if limit else []
        )
        if len(jobs) == limit:
            self.ask_again_in = allowance.ask_again_in if limit < self.limit else 0
        starts, prepared, stops = [], [], []
        for job in jobs:
            own_version = job.catalog_version if job.frozen and job.catalog_version else version
            verdict = self._judge(db, job, own_version)
            if isinstance(verdict, Stop):
                stops.append((job, verdict))
            else:
                prepared.append(verdict)
                starts.append(_start(verdict[0], own_version))
        self.stops = write_stops(db, stops, actor, version)
        started = queue.start(db, starts, actor, self.lease.id, self.lease.seconds)
        allowance.spend(started, self.lease.id)
        self.calls = [(attempt, call) for attempt, call in prepared if attempt.job.id in started]

    def _judge(self, db: Db, job: Job, version: int) -> tuple[Attempt, Call] | Stop:
        if job.is_being_undone:
            state = State.IN_DOUBT if job.doubt_since else State.CANCELLED
            reason = "Its event is being undone." + f" {EARLIER_DOUBT}" * bool(job.doubt_since)
            return Stop(**job.standing(), to_state=state, event="cancelled", reason=reason)
        try:
            definition = self.worker.definitions.get(db, self.name, version)
        except Hold as hold:
            return held(job, str(hold))
        kind = definition.kind
        in_doubt_for = job.in_doubt_for()
        if in_doubt_for is not None and not may_repeat(kind, in_doubt_for, self.lease.seconds):
            reason = f"{EARLIER_DOUBT} {WINDOW_CLOSED}"
            return Stop(
                **job.standing(), to_state=State.IN_DOUBT, event="window_closed", reason=reason
            )
        scope = job_scope(job, kind, self._secrets.reveal)
        if not job.frozen and (stop := _stale(job, definition) or obstacle(db, job, kind, scope)):
            return stop
        attempt = Attempt(job, kind, self.lease, self._secrets, scope)
        call = prepare(definition, attempt)
        return call if isinstance(call, Stop) else (attempt, call)


def _stale(job: Job, definition: Definition) -> Stop | None:
    kind = definition.kind
    if not kind.is_gated:
        return None
    if job.gated_at is None or job.catalog_version != definition.version:
        why = "The kind has changed since this passed the gate."
    elif (kind.facts or kind.budgets) and (
        job.now - job.gated_at
    ).total_seconds() > kind.facts_valid_for:
        why = "Its facts have grown old since it passed the gate."
    else:
        return None
    return Stop(**job.standing(), to_state=State.PROPOSED, event="regated", reason=why)


def obstacle(db: Db, job: Job, kind: Kind, scope: Scope) -> Stop | None:
    """What stops an effect of any kind: its age, its schema, or the reversal before it."""
    if expired := retention.expiry(job, kind.expires_after):
        return expired
    if faults := kind.payload.faults(scope.values["payload"]):
        return rejected(job, describe_faults(job.kind, faults))
    if job.waits_for and ordering.unended_state(db, job.waits_for):
        return held(job, f"Waiting for effect {job.waits_for}, which undoes a later effect.")
    return None


def prepare(definition: Definition, attempt: Attempt) -> Call | Stop:
    job, scrub = attempt.job, attempt.secrets.scrub
    try:
        attempt.choose_provider_key()
        return definition.sender.prepare(attempt)
    except UnfitValue as error:
        return (held if job.frozen else rejected)(job, scrub(str(error)))
    except ExpressionError as error:
        return held(job, scrub(f"{error} Mend the catalog and apply it."))
    except Hold as hold:
        return held(job, scrub(str(hold)))
    except Exception as error:  # One effect must not keep its batch from being claimed.
        log.error("could not prepare a call", effect=job.id, error=where_raised(error))
        return held(job, f"Its call could not be prepared: {where_raised(error)}.")


def write_stops(db: Db, stops: list[tuple[Job, Stop]], actor: str, version: int) -> list[Stop]:
    """Returns those that were news. An effect that is held as before is only postponed."""
    news = []
    unchanged: dict[float, list[int]] = defaultdict(list)
    for job, stop in stops:
        if (stop.to_state, stop.reason) == (job.state, job.reason):
            unchanged[stop.delay].append(job.id)
        else:
            news.append(stop)
    for delay, ids in unchanged.items():
        queue.postpone(db, ids, delay)
    queue.stop(db, news, actor, version)
    return news


def _start(attempt: Attempt, version: int) -> Start:
    return Start(
        **attempt.job.standing(),
        to_state=State.RUNNING,
        event="claimed",
        catalog_version=version,
        provider_key=attempt.provider_key,
    )


def rejected(job: Job, reason: str) -> Stop:
    reason = storable(reason)
    return Stop(
        **job.standing(), to_state=State.REJECTED, event="rejected", reason=reason, correctable=True
    )


def held(job: Job, reason: str) -> Stop:
    """One that may have been sent stays `ready`, out of the gate's reach."""
    state = State.READY if job.frozen else State.WAITING
    delay = recheck_delay(job) if job.state == state else _SOONEST_RECHECK_SECONDS
    return Stop(
        **job.standing(), to_state=state, event="held", reason=storable(reason), delay=delay
    )


def recheck_delay(job: Job) -> float:
    """The longer an effect has stood still, the less often it is looked at."""
    waited = (job.now - job.state_since).total_seconds()
    delay = _SOONEST_RECHECK_SECONDS
    while delay < min(waited / 4, _LATEST_RECHECK_SECONDS):
        delay *= 2
    return delay
