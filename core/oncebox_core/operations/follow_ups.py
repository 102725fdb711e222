"""What a change of state sets off, in the same transaction."""

from typing import Any

from oncebox._limits import checked_json, storable
from oncebox._postgres import recording
from oncebox._postgres.recording import Entry, Refusal
from oncebox._postgres.transactions import Db, id_array
from oncebox.errors import InvalidInput
from oncebox.models import Receipt
from oncebox.states import ENDED
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store import catalogs
from oncebox_core.store.effects import ordering
from oncebox_core.store.effects.queue import Job, read_jobs
from oncebox_core.store.effects.transitions import note

NOTIFIER = "oncebox:notify"


def follow_up(db: Db, effect_ids: list[int]) -> None:
    effects = "SELECT * FROM oncebox.effect WHERE id = ANY (CAST(:ids AS bigint[]))"
    jobs = read_jobs(db, effects, ids=id_array(effect_ids))
    # The newest catalog alone says who is notified, and it has no loop.
    kinds = {name: catalogs.newest_kind(db, name) for name in {job.kind for job in jobs}}
    if ended := [j for j in jobs if j.state in ENDED and kinds[j.kind].is_ordered]:
        ordering.wake_those_behind(db, ended)
    for job in jobs:
        _notify(db, job, kinds[job.kind])


def ended_scope(job: Job, kind: Kind) -> Scope:
    standing = {
        "id": job.id,
        "state": job.state,
        "reason": job.reason or "",
        "revision": job.revision,
    }
    return job_scope(job, kind).plus(effect=standing, result=job.result)


def _notify(db: Db, job: Job, kind: Kind) -> None:
    for place, notification in enumerate(kind.notify):
        if job.state not in notification.on:
            continue
        occasion = f"{job.id}.{job.revision}.{job.generation}.{job.attempt}.{place}"
        payload = notification.payload
        try:
            fields = _default(job) if payload is None else render(payload, ended_scope(job, kind))
            record_for(db, job, notification.kind, f"{job.state}-{occasion}", fields, NOTIFIER)
        except (ExpressionError, InvalidInput) as error:  # It must not undo the change of state.
            reason = storable(f"Could not record {notification.kind}: {error}")
            note(db, job.id, "notify_failed", NOTIFIER, reason)


def _default(job: Job) -> dict[str, Any]:
    standing = {"state": job.state, "reason": job.reason, "result": job.result}
    return {"effect_id": job.id, "kind": job.kind, "key": job.key, **standing}


def record_for(db: Db, job: Job, kind: str, suffix: str, payload: Any, actor: str) -> Receipt:
    """Record an effect that follows from `job`, under a key of its own and in the same run."""
    run = {name: value for name, value in (job.run or {}).items() if name in ("id", "traceparent")}
    entry = Entry(kind, checked_json("payload", payload), f"{job.key[:120]}#{suffix}", run or None)
    try:
        receipt = recording.record(db, entry, actor)
    except Refusal as refusal:
        raise InvalidInput(refusal.reason) from None
    db.values(
        """UPDATE oncebox.effect SET follows_key = (
               SELECT coalesce(follows_key, :key) FROM oncebox.effect WHERE id = :source)
           WHERE id = :id AND :created""",
        id=receipt.id,
        created=receipt.created,
        source=job.id,
        key=job.key,
    )
    return receipt
