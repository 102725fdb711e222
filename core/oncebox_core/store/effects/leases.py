"""Keep leases, and write down how attempts ended."""

from typing import Any

from msgspec.structs import replace

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Db, id_array
from oncebox_core.store.effects.queue import Job, read_jobs
from oncebox_core.store.effects.transitions import Move, Transition, note

POSSIBLE_DUPLICATE = "It had been declared not to have happened, so this is a possible duplicate."


class Settlement(Move, kw_only=True):
    """`event` is the attempt's outcome. `doubt` is whether the effect may have happened unseen."""

    lease_id: int
    doubt: bool = False
    delay: float = 0
    retried_for: float = 0
    reply: Any = None
    result: Any = None
    progress: Any = None


_SETTLE = Transition(
    fields="""lease_id bigint, doubt boolean, delay float8, retried_for float8,
              reply jsonb, result jsonb, progress jsonb""",
    guard="e.lease_id = m.lease_id AND (e.late_confirmation IS NULL OR m.to_state = 'done')",
    # While an effect runs, state_since is the moment of its claim.
    changes="""lease_id = NULL, late_confirmation = NULL,
               due_at = clock_timestamp() + make_interval(secs => coalesce(m.delay, 0)),
               doubt_since = CASE WHEN m.doubt THEN coalesce(e.doubt_since, e.state_since) END,
               reached = e.reached OR m.doubt IS TRUE OR m.progress IS NOT NULL
                         OR m.event IN ('confirmed', 'refused'),
               retried_for = coalesce(m.retried_for, e.retried_for),
               reply = coalesce(m.reply, CASE WHEN m.to_state <> 'done' THEN e.reply END),
               result = m.result,
               progress = coalesce(m.progress, e.progress)""",
)


def settle(db: Db, settlements: list[Settlement], actor: str) -> set[int]:
    """The ids that were settled. Any other has lost its lease, is locked, or needs `in_light_of`."""
    return _SETTLE.apply(db, settlements, actor)


def in_light_of(job: Job, settlement: Settlement) -> Settlement:
    """However this attempt ended, an effect that an older one has confirmed is done."""
    if job.late_confirmation is None or settlement.to_state == "done":
        return settlement
    reason = "An earlier attempt was confirmed while this one ran."
    return replace(settlement, to_state="done", doubt=False, reason=reason, **job.late_confirmation)


def renew(db: Db, leases: list[tuple[int, int]], lease_seconds: float) -> None:
    """`leases` pairs each effect's id with the lease under which this process holds it."""
    db.values(
        """UPDATE oncebox.effect SET due_at = clock_timestamp() + make_interval(secs => :seconds)
           WHERE id = ANY (ARRAY(
               SELECT id FROM oncebox.effect
               WHERE id = ANY (CAST(:ids AS bigint[]))
                 AND lease_id = ANY (CAST(:leases AS bigint[]))
               FOR NO KEY UPDATE SKIP LOCKED))""",
        ids=id_array(effect_id for effect_id, _ in leases),
        leases=id_array({lease_id for _, lease_id in leases}),
        seconds=lease_seconds,
    )


def lock_expired(db: Db, limit: int) -> list[Job]:
    return read_jobs(
        db,
        """SELECT expired.* FROM oncebox.kind k, LATERAL (
               SELECT * FROM oncebox.effect
               WHERE kind = k.name AND state = 'running' AND finished_at IS NULL
                 AND due_at < statement_timestamp()
               ORDER BY due_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED) expired
           LIMIT :limit""",
        limit=limit,
    )


def lock_job(db: Db, effect_id: int) -> Job | None:
    """None while another transaction has the row."""
    effects = "SELECT * FROM oncebox.effect WHERE id = :id FOR NO KEY UPDATE SKIP LOCKED"
    return next(iter(read_jobs(db, effects, id=effect_id)), None)


def was_reported(db: Db, report: Settlement, actor: str) -> bool:
    """Whether this report is stored already, by a commit whose acknowledgement was lost."""
    return bool(
        db.value(
            """SELECT EXISTS (SELECT FROM oncebox.history WHERE effect_id = :id
                   AND attempt = :attempt AND actor = :actor
                   AND event IN (:event, 'late_' || :event))""",
            id=report.id,
            attempt=report.attempt,
            actor=actor,
            event=report.event,
        )
    )


class _LateConfirmation(Move, kw_only=True):
    reply: Any
    result: Any


_CONFIRM_LATE = Transition(
    fields="reply jsonb, result jsonb",
    changes="""doubt_since = NULL, correctable = false, reached = true,
               reply = m.reply, result = m.result""",
)


def report_late(db: Db, job: Job, report: Settlement, actor: str) -> bool:
    """Keep a report from an attempt that has lost its lease. True if it may be a duplicate.

    A confirmation means that the effect has happened, so it must not be sent again.
    """
    overruled = report.event in ("confirmed", "unknown") and db.value(
        """SELECT EXISTS (SELECT FROM oncebox.history WHERE effect_id = :id AND attempt = :attempt
               AND event IN ('resolved', 'found_absent') AND state <> 'done')""",
        id=job.id,
        attempt=report.attempt,
    )
    reason = f"Attempt {report.attempt} reported after it had lost its lease."
    if overruled:
        reason += f" {POSSIBLE_DUPLICATE}"
        db.values("UPDATE oncebox.effect SET possible_duplicate = true WHERE id = :id", id=job.id)
    event = f"late_{report.event}"
    if report.event == "confirmed" and job.state == "running":
        db.values(
            "UPDATE oncebox.effect SET late_confirmation = CAST(:late AS jsonb) WHERE id = :id",
            id=job.id,
            late=dumps({"reply": report.reply, "result": report.result}),
        )
    if report.event == "confirmed" and job.state not in ("running", "done"):
        move = _LateConfirmation(
            **job.standing(),
            to_state="done",
            event=event,
            reason=reason,
            reply=report.reply,
            result=report.result,
        )
        _CONFIRM_LATE.apply(db, [move], actor)
    else:
        detail = {"reply": report.reply, "reason": report.reason}
        note(db, job.id, event, actor, reason, detail, attempt=report.attempt)
    return bool(overruled)
