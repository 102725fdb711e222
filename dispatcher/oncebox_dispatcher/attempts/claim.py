"""Claim a batch: lock due effects, prepare their calls, and mark them running.

All of it is one short transaction. An effect that cannot be prepared never counts as attempted.
A kind with only a schema is gated here too, which sends a doubtful call to review.
"""

import random
import time
from dataclasses import dataclass, field, replace
from itertools import takewhile

from msgspec import Struct

from oncebox.guarding.values import UNSTORED
from oncebox.shared.database import DATABASE_ERRORS
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import failover, pacing, reports
from oncebox_core.catalog import Kind
from oncebox_core.effects import Job, Move, job_scope, move, queue
from oncebox_core.effects.moves import Started
from oncebox_core.failover import taken_as_sent
from oncebox_core.gate import Ledger, Verdict, own_concerns
from oncebox_core.pacing import Allowance
from oncebox_dispatcher import gate
from oncebox_dispatcher.attempts.settlement import EARLIER_DOUBT, WINDOW_CLOSED, may_repeat
from oncebox_dispatcher.secrets import Secrets, may_be_another_account
from oncebox_dispatcher.senders.base import Attempt, Call, Lease
from oncebox_dispatcher.sources.base import NoAnswer
from oncebox_dispatcher.telemetry import log_outage
from oncebox_dispatcher.tenants import Taken, Turn
from oncebox_dispatcher.worker import Definition, Worker

_random = random.SystemRandom()
# Rendering holds up the event loop and the transaction, so a claim takes no more after this long.
_RENDERING_SECONDS = 0.25
_RAREST_LOOK_SECONDS = 15


class Claimed(Struct):
    """A claimed effect and its call. Without `is_confirmed`, the claim may be lost, so do not send."""

    attempt: Attempt
    call: Call
    newest: Definition
    is_confirmed: bool = False


@dataclass(frozen=True, slots=True)
class Claim:
    """The result of claiming one batch. `ask_again_in` is None if nothing more is due."""

    calls: list[Claimed] = field(default_factory=list)
    starts: list[Started] = field(default_factory=list)
    stops: list[Move] = field(default_factory=list)
    ask_again_in: float | None = None
    taken: Taken = field(default_factory=Taken)
    # For each tenant that its own limits or breaker hold back, the seconds until that may end.
    rests: dict[str, float] = field(default_factory=dict)


_YEAR_SECONDS = 365 * 86400


def claimable(kind: Kind) -> list[State]:
    return [State.READY] if kind.has_gate_step else [State.READY, State.WAITING, State.PROPOSED]


def claim_batch(worker: Worker, turn: Turn, limit: int) -> Claim:
    claim = Claim()
    try:
        with worker.database.transaction() as tx:
            claim = _take(tx, worker, turn, limit)
    except DATABASE_ERRORS as error:
        log_outage("claim", error)
        return Claim(claim.calls)
    for each in claim.calls:
        each.is_confirmed = True
    if claim.calls:
        worker.claim_log.note_claim(claim.starts, [each.attempt for each in claim.calls])
    return claim


def _take(tx: Transaction, worker: Worker, turn: Turn, limit: int) -> Claim:
    # The lease starts here and not earlier, since under load the wait for a connection is long.
    lease = Lease(_random.getrandbits(63), worker.lease_seconds, time.monotonic())
    conditions = failover.begin_claim(
        tx, turn.definition.name, worker.claim_log.last, lease.seconds
    )
    if not conditions.may_claim or not turn.definition.kind.is_dispatched:
        return Claim()
    newest = turn.definition
    allowances = _allowances(tx, turn, limit, has_trouble=conditions.has_trouble)
    allowance = allowances[""]
    lease = replace(lease, may_be_probe=conditions.has_trouble)
    quotas = {tenant: each.calls for tenant, each in allowances.items() if tenant}
    # Under a limit, we read one effect more than may start, to learn whether more are waiting.
    # That is skipped for tenants, where the extra read would use up the next tenant's turn.
    looked_for = allowance.calls + (0 < allowance.calls < limit and not quotas)
    taken = turn.take(tx, claimable(newest.kind), looked_for, quotas)
    left = [job.id for job in taken.jobs if newest.kind.in_place and _awaits_its_caller(job)]
    queue.postpone(tx, left, _YEAR_SECONDS)
    jobs = [job for job in taken.jobs if not job.behind and job.id not in left][: allowance.calls]
    if in_line := [job for job in taken.jobs if job.behind]:
        _put_off(tx, in_line)
    calls, starts, stops = [], [], []
    deadline = time.monotonic() + _RENDERING_SECONDS
    for job in takewhile(lambda job: job is jobs[0] or time.monotonic() < deadline, jobs):
        # An effect that may have been sent keeps its version, so that it renders the same bytes.
        version = job.catalog_version if job.frozen and job.catalog_version else newest.version
        found = _prepare_or_stop(tx, worker, job, newest, version, lease, turn.secrets(job.tenant))
        if isinstance(found, Move):
            stops.append(found)
        else:
            calls.append(Claimed(found.attempt, found.call, newest))
            starts.append(_started(found.attempt, version))
    news = gate.write_stops(tx, newest.name, stops, worker.name)
    started = move(tx, starts, worker.name)
    calls = [each for each in calls if each.attempt.job.id in started]
    if newest.kind.accepted:
        reports.add_keys(tx, list(started))
    pacing.spend(tx, allowances, [each.attempt.job for each in calls], lease.id)
    gate.wake_effects_with_same_hold(tx, (each.attempt.job for each in calls))
    ask_again_in: float | None = 0 if taken.is_full else None
    is_due_again = any(each.event in ("allowed", "mended") for each in stops)
    if is_due_again or len(starts) + len(stops) < len(jobs):
        ask_again_in = 0
    elif len(taken.jobs) == looked_for:
        ask_again_in = allowance.ask_again_in
    rests = {t: seconds for t in taken.cut_short if (seconds := allowances[t].ask_again_in)}
    return Claim(calls, starts, news, ask_again_in, taken=taken, rests=rests)


def _awaits_its_caller(job: Job) -> bool:
    """A gateway runs the call on its own session, unless that waited for a person and is stored whole."""
    return not job.approvals or f'"{UNSTORED}":'.encode() in bytes(job.payload)


def _put_off(tx: Transaction, jobs: list[Job]) -> None:
    """Postpone effects that are behind another in their line. That one wakes them, so this is a fallback."""
    waited = min((job.now - job.waiting_since).total_seconds() for job in jobs)
    queue.postpone(tx, [job.id for job in jobs], min(max(waited / 4, 0.25), _RAREST_LOOK_SECONDS))


def _allowances(
    tx: Transaction, turn: Turn, limit: int, *, has_trouble: bool
) -> dict[str, Allowance]:
    """How many calls may start: for the whole batch under the key "", and for each tenant within it."""
    kind = turn.definition.kind
    breaker = kind.breaker_name(turn.definition.name) if has_trouble else None
    if not kind.per_tenant:
        return pacing.allow(tx, {"": limit}, kind.shared_limits, breaker)
    own = {name: each for name, each in kind.shared_limits.items() if each.per}
    shared = {name: each for name, each in kind.shared_limits.items() if not each.per}
    whole = pacing.allow(tx, {"": limit}, shared, None)[""]
    quotas = turn.quotas(whole.calls, whole.room) if whole.calls else {}
    return {"": whole} | pacing.allow(tx, quotas, own, breaker)


def _prepare_or_stop(
    tx: Transaction,
    worker: Worker,
    job: Job,
    newest: Definition,
    version: int,
    lease: Lease,
    secrets: Secrets | NoAnswer,
) -> gate.Prepared | Move:
    if job.has_unsafe_claim:
        return taken_as_sent(job, newest.kind, newest.version)
    if job.is_being_undone:
        return gate.undone(job)
    if job.is_called_off and not job.frozen:
        reason = "Its agent cancelled it during an attempt that sent nothing."
        return Move.of(job, State.CANCELLED, "called_off", reason)
    definition = worker.definitions.get(tx, job.kind, version)
    in_doubt_for = job.in_doubt_for()
    if in_doubt_for is not None and not may_repeat(definition.kind, in_doubt_for, lease.seconds):
        reason = f"{EARLIER_DOUBT} {WINDOW_CLOSED}"
        return Move.of(job, State.IN_DOUBT, "window_closed", reason)
    if isinstance(secrets, NoAnswer):
        return gate.held(job, secrets.reason)
    has_moved = job.account not in (None, secrets.account_digest)
    if has_moved and not job.doubt_since and job.is_reversal:
        return gate.held(
            job,
            "Its connection names another account than the one in which its original was made. "
            "Restore that, or cancel this.",
        )
    if job.doubt_since and (has_moved or may_be_another_account(job, definition.kind, secrets)):
        reason = f"{EARLIER_DOUBT} Its credentials have changed, and another account would not know the key."
        return Move.of(job, State.IN_DOUBT, "account_changed", reason)
    scope = secrets.connect(
        job_scope(job, definition.kind, secrets.reveal), definition.kind.connection_expressions
    )
    if not job.frozen and (
        stop := gate.stale_verdict(job, definition, secrets)
        or gate.obstacle(tx, job, definition, scope, secrets)
    ):
        return stop
    if job.lost_claim:
        return taken_as_sent(job, definition.kind, version)
    prepared = gate.prepare(job, definition, lease, secrets, scope)
    concerns = own_concerns(job, definition.kind) if job.state != State.READY else []
    if concerns and isinstance(prepared, gate.Prepared):
        scope, account = job_scope(job, definition.kind), secrets.account_digest
        case = gate.Case(job, scope, Verdict("allow"), concerns=concerns, account=account)
        return gate.conclude(case, definition.kind, version, Ledger({}))
    return prepared


def _started(attempt: Attempt, version: int) -> Started:
    return Started.of(
        attempt.job,
        State.RUNNING,
        "claimed",
        lease_id=attempt.lease.id,
        lease_seconds=attempt.lease.seconds,
        catalog_version=version,
        provider_key=attempt.provider_key,
        account=attempt.secrets.account_digest if attempt.kind.connection else None,
        credentials=attempt.secrets.fingerprint(attempt.kind),
    )
