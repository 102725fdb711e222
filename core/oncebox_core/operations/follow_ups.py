"""What a change of state sets off, in the same transaction."""

from typing import Any

from oncebox._limits import checked_json, storable
from oncebox._postgres import recording
from oncebox._postgres.recording import Entry, Refusal
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput
from oncebox.models import Receipt
from oncebox.states import ENDED
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store import catalogs
from oncebox_core.store.audit.history import note
from oncebox_core.store.effects import links, ordering
from oncebox_core.store.effects.jobs import Job, read_by_ids

NOTIFIER = "oncebox:notify"


def follow_up(tx: Transaction, effect_ids: list[int]) -> None:
    jobs = read_by_ids(tx, effect_ids)
    # Only the newest catalog says who is notified. Two versions together could form a loop.
    kinds = {name: catalogs.newest_kind(tx, name) for name in {job.kind for job in jobs}}
    if ended := [j for j in jobs if j.state in ENDED and kinds[j.kind].is_ordered]:
        ordering.wake_those_behind(tx, ended)
    for job in jobs:
        _notify(tx, job, kinds[job.kind])


def ended_scope(job: Job, kind: Kind) -> Scope:
    standing = {
        "id": job.id,
        "state": job.state,
        "reason": job.reason or "",
        "revision": job.revision,
    }
    return job_scope(job, kind).plus(effect=standing, result=job.result)


def _notify(tx: Transaction, job: Job, kind: Kind) -> None:
    for place, notification in enumerate(kind.notify):
        if job.state not in notification.on:
            continue
        occasion = f"{job.id}.{job.revision}.{job.generation}.{job.attempt}.{place}"
        payload = notification.payload
        try:
            fields = _default(job) if payload is None else render(payload, ended_scope(job, kind))
            record_for(tx, job, notification.kind, f"{job.state}-{occasion}", fields, NOTIFIER)
        except (ExpressionError, InvalidInput) as error:  # The change of state must stand.
            reason = storable(f"Could not record {notification.kind}: {error}")
            note(tx, job.id, "notify_failed", NOTIFIER, reason)


def _default(job: Job) -> dict[str, Any]:
    standing = {"state": job.state, "reason": job.reason, "result": job.result}
    return {"effect_id": job.id, "kind": job.kind, "key": job.key, **standing}


def record_for(
    tx: Transaction, job: Job, kind: str, suffix: str, payload: Any, actor: str
) -> Receipt:
    """Record an effect that follows from `job`, under a key of its own and in the same run."""
    run = {name: value for name, value in (job.run or {}).items() if name in ("id", "traceparent")}
    key = f"{job.key[: links.KEY_STEM_CHARACTERS]}#{suffix}"
    entry = Entry(kind, checked_json("payload", payload), key, run or None)
    try:
        receipt = recording.record(tx, entry, actor)
    except Refusal as refusal:
        raise InvalidInput(refusal.reason) from None
    if receipt.created:
        links.mark_following(tx, receipt.id, job.id, job.key)
    return receipt
