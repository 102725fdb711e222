"""Settle an attempt that could not be settled with its batch, usually since its lease was lost."""

from enum import Enum, auto

from msgspec.structs import replace

from oncebox._jsontext import loads_exact
from oncebox._postgres.transactions import Transaction
from oncebox.states import CANCELLABLE, State
from oncebox_core.operations.moving import move
from oncebox_core.store.audit import history
from oncebox_core.store.effects import jobs, leases, provider_reports
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Accepted, AcceptedLate, ConfirmedLate, Settlement


class Fate(Enum):
    """What became of a settlement."""

    SETTLED = auto()
    ROW_LOCKED = auto()  # Nothing was written, so it must be tried again.
    NOTHING_NEW = auto()
    FORGOTTEN = auto()  # The database has gone back to a time before the effect was recorded.
    LATE = auto()
    POSSIBLE_DUPLICATE = auto()


def settle_alone(
    tx: Transaction, claimed: Job, report: Settlement, actor: str, *, only_if_held: bool
) -> Fate:
    """`claimed` is the effect as its claim read it.

    With `only_if_held`, a report that has no lease is dropped: its claim never committed.
    """
    if not jobs.is_recorded(tx, claimed):
        return Fate.NOTHING_NEW if only_if_held else Fate.FORGOTTEN
    job = jobs.try_lock_job(tx, report.id)
    if job is None:
        return Fate.ROW_LOCKED
    if move(tx, [with_late_confirmation(job, report)], actor):
        return Fate.SETTLED
    if job.alive_until and job.alive_until > job.now and not report.lingers_for:
        leases.set_alive(tx, [job.id], 0)
    since = history.of_attempt(tx, job.id, report.attempt)
    # An earlier commit of this very report may have gone through without our hearing of it.
    is_stored = any(
        e.actor == actor and e.event.removeprefix("late_") == report.event for e in since
    )
    if only_if_held or is_stored:
        return Fate.NOTHING_NEW
    was_declared_unsent = any(
        entry.event in ("resolved", "found_absent") and entry.state != State.DONE for entry in since
    )
    may_be_duplicate = was_declared_unsent and report.event in ("confirmed", "accepted", "unknown")
    _keep_late_report(tx, job, claimed, report, actor, may_be_duplicate)
    if isinstance(report, Accepted) and report.naming:
        provider_reports.add_references(tx, [report.naming])
    return Fate.POSSIBLE_DUPLICATE if may_be_duplicate else Fate.LATE


def with_late_confirmation(job: Job, settlement: Settlement) -> Settlement:
    """However this attempt ended, the effect is done if an older attempt has been confirmed."""
    if job.late_confirmation is None or settlement.to_state == State.DONE:
        return settlement
    reason, late = "It was confirmed while this attempt ran.", job.late_confirmation
    if isinstance(settlement, Accepted):  # A report has no reply, and may have no result.
        late = {name: value for name, value in late.items() if value is not None}
    return replace(settlement, to_state=State.DONE, doubt=False, reason=reason, **late)


def _keep_late_report(
    tx: Transaction,
    job: Job,
    claimed: Job,
    report: Settlement,
    actor: str,
    may_be_duplicate: bool,
) -> None:
    """A confirmation means that the effect has happened, so it must not be sent again."""
    event, is_confirmed = f"late_{report.event}", report.event == "confirmed"
    if job.erased:
        report = replace(report, reply=None, result=None, reason=None, detail=None)
    reason = f"Attempt {report.attempt} reported after it had lost its lease."
    flag = {"possible_duplicate": True} if may_be_duplicate else {}
    if may_be_duplicate:
        reason += " It had been declared not to have happened, so this is a possible duplicate."
        leases.flag_possible_duplicate(tx, job.id)
    if is_confirmed and job.state not in (State.RUNNING, State.DONE):
        # If it has been corrected since, what happened is still what this attempt sent.
        is_corrected = not job.erased and job.payload != claimed.payload
        confirmed = ConfirmedLate(
            correction=loads_exact(claimed.payload) if is_corrected else None,
            **job.standing(),
            to_state=State.DONE,
            event=event,
            reason=reason,
            detail=flag or None,
            reply=report.reply,
            result=report.result,
        )
        move(tx, [confirmed], actor)
        return
    is_stoppable = job.state in (*CANCELLABLE, State.IN_DOUBT)
    if isinstance(report, Accepted) and is_stoppable and job.generation == claimed.generation:
        accepted = AcceptedLate(
            **job.standing(),
            to_state=State.ACCEPTED,
            event=event,
            reason=reason,
            reference=report.reference,
            detail=(report.detail or {}) | flag,
            reply=report.reply,
            result=report.result,
        )
        move(tx, [accepted], actor)
        return
    if is_confirmed and job.state == State.RUNNING:
        leases.keep_late_confirmation(tx, job.id, report.reply, report.result)
    detail = {"reply": report.reply, "reason": report.reason} | flag
    history.note(tx, job.id, event, actor, reason, detail, attempt=report.attempt)
