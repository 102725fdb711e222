"""What a change of state sets off, in the same transaction."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from oncebox._limits import checked_json, storable
from oncebox._payload_schema import describe_faults
from oncebox._postgres import recording
from oncebox._postgres.recording import Entry, Refusal
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput
from oncebox.models import Receipt
from oncebox.states import ENDED, State
from oncebox_core.catalog.expressions.errors import ExpressionError, MaskedValue
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Asking, Notification
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations import rewinding, waits
from oncebox_core.operations.masks import stored_masks
from oncebox_core.operations.scopes import job_scope
from oncebox_core.public_url import public_url
from oncebox_core.store import catalogs, kinds
from oncebox_core.store.audit.history import note
from oncebox_core.store.effects import holds, links, loose_ends, ordering
from oncebox_core.store.effects.jobs import Job, is_open_refusal, read_by_ids, read_job

NOTIFIER = "oncebox:notify"
_RAREST_LOOK_SECONDS = 15
_INHERITED = ("id", "traceparent", "conversation")


@dataclass(frozen=True, slots=True)
class Made:
    """A follow-up's payload. With masks in it, it is recorded all the same, and the gate holds it."""

    payload: Any
    masks: frozenset[str] = frozenset()


def follow_up(tx: Transaction, effect_ids: list[int]) -> None:
    jobs = read_by_ids(tx, effect_ids)
    wake_those_behind(tx, jobs)
    for name in {job.kind for job in jobs}:
        alike = [job for job in jobs if job.kind == name]
        try:
            notify(tx, name, alike)
        except catalogs.UnreadableKind:
            loose_ends.add(tx, "notify", alike)
    # An undo locks its whole event, which must not be done while one of its rows is held here.
    loose_ends.add(tx, "undo", [job for job in jobs if job.is_being_undone])


def wake_those_behind(tx: Transaction, moved: list[Job]) -> None:
    ended = [job for job in moved if job.state in ENDED]
    rows = kinds.read(tx, {job.kind for job in ended}) if ended else {}
    keys = {key for job in ended for key in waits.released_by(job, rows[job.kind])}
    keys |= {str(job.id) for job in moved if job.state == State.AWAITING_APPROVAL}
    is_done = not keys or holds.release(tx, keys)
    is_done &= ordering.wake_heads(tx, {job.subject for job in ended if job.subject})
    is_done &= ordering.wake_lines(tx, {job.line for job in moved if job.line})
    if not is_done:
        loose_ends.add(tx, "wake", moved)


def notify(tx: Transaction, name: str, jobs: list[Job]) -> None:
    """Only the newest catalog says who is notified. Two versions together could form a loop."""
    kind = catalogs.newest_kind(tx, name)
    for job in jobs:
        if not any(job.state in each.states for each in kind.notify):
            continue
        if job.state == State.FAILED and job.followed_by:
            continue
        if job.is_being_undone and job.state in (State.DONE, State.ACCEPTED):
            continue
        if job.state == State.FAILED and is_open_refusal(tx, job.id):
            # Time or a later event ends the chance to correct it, and nothing announces either.
            age = (job.now - job.state_since).total_seconds()
            loose_ends.add(tx, "notify", [job], min(age / 10, _RAREST_LOOK_SECONDS))
        else:
            _notify(tx, job, kind)


def _ended_scope(tx: Transaction, job: Job, kind: Kind) -> Scope:
    standing = {
        "id": job.id,
        "state": job.state,
        "reason": job.reason or "",
        "revision": job.revision,
        # Without the variable it is only a path, since a notification is worth more than its link.
        "url": f"{public_url()}/effects/{job.id}",
    }
    scope = job_scope(job, kind).plus(effect=standing, result=job.result)
    return scope.masked(scope.masks | _result_masks(tx, job))


def _result_masks(tx: Transaction, job: Job) -> frozenset[str]:
    return stored_masks(tx, job.result, job.kind, {job.catalog_version})


def _notify(tx: Transaction, job: Job, kind: Kind) -> None:
    for place, notification in enumerate(kind.notify):
        if job.state not in notification.states:
            continue
        suffix = f"{job.state}-{_occasion(job)}.{place}"
        try:  # The change of state must stand, whatever becomes of its notification.
            receipt = record_or_hold(tx, job, kind, notification, suffix, NOTIFIER)
        except InvalidInput as error:
            reason = storable(f"Could not record {notification.kind}: {error}")
            note(tx, job.id, "notify_failed", NOTIFIER, reason)
            continue
        if receipt.created and job.state in ENDED:
            rewinding.doubt_follow_up(tx, receipt, job, is_reversal=False)


def record_or_hold(
    tx: Transaction,
    job: Job,
    kind: Kind,
    section: Notification | Asking,
    suffix: str,
    actor: str,
    **more: str,
) -> Receipt:
    """If its payload cannot be made, it is recorded without one, and held until the catalog is mended."""
    with suppress(ExpressionError, InvalidInput):
        return record_for(
            tx, job, section.kind, suffix, _made_to_fit(tx, job, kind, section, more), actor
        )
    empty = dict.fromkeys(catalogs.newest_kind(tx, section.kind).one_per, "unmade")
    receipt = record_for(tx, job, section.kind, suffix, Made(empty), actor)
    if receipt.created:
        place = _sections(kind, job.state, section.kind, more).index(section)
        links.mark_unmade(
            tx, receipt.id, {"id": job.id, "state": job.state, "place": place, "more": more}
        )
    return receipt


def make_again(tx: Transaction, held: Job) -> Made | None:
    """Returns None if the news is out of date, or the catalog no longer asks for it."""
    origin = held.unmade or {}
    job = read_job(tx, origin["id"])
    kind = catalogs.newest_kind(tx, job.kind)
    sections = _sections(kind, job.state, held.kind, origin["more"])[origin["place"] :]
    if job.state != origin["state"] or not sections:
        return None
    return _made_to_fit(tx, job, kind, sections[0], origin["more"])


def _sections(
    kind: Kind, state: str, target: str, more: dict[str, str]
) -> list[Notification | Asking]:
    sections = (
        kind.askings.values() if "link" in more else (n for n in kind.notify if state in n.states)
    )
    return [each for each in sections if each.kind == target]


def _made_to_fit(
    tx: Transaction, job: Job, kind: Kind, section: Notification | Asking, more: dict[str, str]
) -> Made:
    if section.payload is None:
        made = _default(tx, job)
    else:
        made = make_payload(tx, section.payload, job, kind, **more)
    payload = checked_json("payload", made.payload)
    if not made.masks and (
        faults := catalogs.newest_kind(tx, section.kind).payload.faults(payload)
    ):
        raise InvalidInput(describe_faults(section.kind, faults))
    return made


def _occasion(job: Job) -> str:
    """It keeps its name through a failover, which may give the effect another id."""
    name = links.lasting_name(job.kind, job.key)
    if job.state == State.DONE:
        return name
    return f"{name}.{job.revision}.{job.generation}" + (
        "" if job.state in ENDED else f".{job.attempt}"
    )


def make_payload(tx: Transaction, template: Any, job: Job, kind: Kind, **more: str) -> Made:
    scope = _ended_scope(tx, job, kind).plus(**more)
    try:
        return Made(render(template, scope))
    except MaskedValue:
        return Made(render(template, scope.masked(frozenset())), scope.masks)


def _default(tx: Transaction, job: Job) -> Made:
    standing = {"state": job.state, "reason": job.reason, "result": job.result}
    payload = {"effect_id": job.id, "kind": job.kind, "key": job.plain_key, **standing}
    return Made(payload, _result_masks(tx, job))


def record_for(
    tx: Transaction, job: Job, kind: str, suffix: str, made: Made, actor: str
) -> Receipt:
    """Record an effect that follows from `job`, under a key of its own and in the same run."""
    run = {name: value for name, value in (job.run or {}).items() if name in _INHERITED}
    key = f"{job.plain_key[: links.KEY_STEM_CHARACTERS]}#{suffix}"
    entry = Entry(
        kind, checked_json("payload", made.payload), key, run or None, tenant=job.tenant or None
    )
    try:
        receipt = recording.record(tx, entry, actor)
    except Refusal as refusal:
        raise InvalidInput(refusal.reason) from None
    if receipt.created:
        links.mark_following(tx, receipt.id, job.id, job.key)
    if receipt.created and made.masks:
        links.mark_masked(tx, receipt.id, made.masks)
    return receipt
