"""`move`, which changes effects' states, and what that sets off in the same transaction."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from oncebox.errors import CatalogError, InvalidInput
from oncebox.shared import recording
from oncebox.shared.jsontext import dumps
from oncebox.shared.limits import checked_json, storable
from oncebox.shared.models import Entry, Receipt
from oncebox.shared.recording import Refusal
from oncebox.shared.schemas import describe_faults
from oncebox.shared.transactions import Transaction, id_array
from oncebox.states import ENDED, State
from oncebox_core import catalog
from oncebox_core.catalog import Asking, ExpressionError, Kind, MaskedValue, Notification, Scope
from oncebox_core.effects import holds, jobs
from oncebox_core.effects.history import note
from oncebox_core.effects.jobs import Job, is_open_refusal, read_by_ids, read_job, set_columns
from oncebox_core.effects.moves import Move, write_moves
from oncebox_core.effects.scopes import job_scope, stored_masks

NOTIFIER = "oncebox:notify"
_RAREST_LOOK_SECONDS = 15
_INHERITED = ("id", "traceparent", "conversation")


class Rendered(Struct, frozen=True):
    """A follow-up's payload. One that holds masked values is recorded, and the gate then holds it."""

    payload: Any
    masks: frozenset[str] = frozenset()


def follow_up(tx: Transaction, effect_ids: list[int]) -> None:
    jobs = read_by_ids(tx, effect_ids)
    wake_those_behind(tx, jobs)
    for name in {job.kind for job in jobs}:
        alike = [job for job in jobs if job.kind == name]
        try:
            notify(tx, name, alike)
        except (
            CatalogError
        ):  # Only a newer release can read the kind, and the move must still stand.
            _leave_pending(tx, "notify", alike)
    # An undo locks its whole event, which must not be done while one of its rows is held here.
    _leave_pending(tx, "undo", [job for job in jobs if job.is_being_undone])


def wake_those_behind(tx: Transaction, moved: list[Job]) -> None:
    ended = [job for job in moved if job.state in ENDED]
    rows = catalog.read_kinds(tx, {job.kind for job in ended}) if ended else {}
    keys = {key for job in ended for key in holds.released_by(job, rows[job.kind])}
    keys |= {str(job.id) for job in moved if job.state == State.AWAITING_APPROVAL}
    is_done = not keys or holds.release(tx, keys)
    is_done &= holds.wake_heads(tx, {job.subject for job in ended if job.subject})
    is_done &= holds.wake_lines(tx, {job.line for job in moved if job.line})
    if not is_done:
        _leave_pending(tx, "wake", moved)


def notify(tx: Transaction, name: str, jobs: list[Job]) -> None:
    """Record these effects' notifications by the newest catalog, since two versions could form a loop."""
    kind = catalog.newest_kind(tx, name)
    for job in jobs:
        if not any(job.state in each.states for each in kind.notify):
            continue
        if job.state == State.READY and (job.tries or not job.approvals):
            continue
        if job.state == State.FAILED and job.followed_by:
            continue
        if job.is_being_undone and job.state in (State.DONE, State.ACCEPTED):
            continue
        if job.state == State.FAILED and is_open_refusal(tx, job.id):
            # The agent may still correct it. Nothing announces when that chance ends, so look again later.
            age = (job.now - job.state_since).total_seconds()
            _leave_pending(tx, "notify", [job], min(age / 10, _RAREST_LOOK_SECONDS))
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
            doubt_follow_up(tx, receipt, job, is_reversal=False)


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
            tx, job, section.kind, suffix, _render_and_check(tx, job, kind, section, more), actor
        )
    empty = dict.fromkeys(catalog.newest_kind(tx, section.kind).one_per, "unmade")
    receipt = record_for(tx, job, section.kind, suffix, Rendered(empty), actor)
    if receipt.created:
        place = _sections(kind, job.state, section.kind, more).index(section)
        set_columns(
            tx, receipt.id, unmade={"id": job.id, "state": job.state, "place": place, "more": more}
        )
    return receipt


def render_again(tx: Transaction, held: Job) -> Rendered | None:
    """Render a held notification's payload again. None means that it is out of date or no longer wanted."""
    origin = held.unmade or {}
    job = read_job(tx, origin["id"])
    kind = catalog.newest_kind(tx, job.kind)
    sections = _sections(kind, job.state, held.kind, origin["more"])[origin["place"] :]
    if job.state != origin["state"] or not sections:
        return None
    return _render_and_check(tx, job, kind, sections[0], origin["more"])


def _sections(
    kind: Kind, state: str, target: str, more: dict[str, str]
) -> list[Notification | Asking]:
    sections = (
        kind.askings.values() if "link" in more else (n for n in kind.notify if state in n.states)
    )
    return [each for each in sections if each.kind == target]


def _render_and_check(
    tx: Transaction, job: Job, kind: Kind, section: Notification | Asking, more: dict[str, str]
) -> Rendered:
    if section.payload is None:
        made = _default(tx, job)
    else:
        made = make_payload(tx, section.payload, job, kind, **more)
    payload = checked_json("payload", made.payload)
    if not made.masks and (faults := catalog.newest_kind(tx, section.kind).payload.faults(payload)):
        raise InvalidInput(describe_faults(section.kind, faults))
    return made


def _occasion(job: Job) -> str:
    """A name for this change of state. It avoids the effect's id, which a failover may change."""
    name = lasting_name(job.kind, job.key)
    if job.state == State.DONE:
        return name
    return f"{name}.{job.revision}.{job.generation}" + (
        "" if job.state in ENDED else f".{job.attempt}"
    )


def make_payload(tx: Transaction, template: Any, job: Job, kind: Kind, **more: str) -> Rendered:
    scope = _ended_scope(tx, job, kind).plus(**more)
    try:
        return Rendered(catalog.render(template, scope))
    except MaskedValue:
        return Rendered(catalog.render(template, scope.masked(frozenset())), scope.masks)


def _default(tx: Transaction, job: Job) -> Rendered:
    standing = {"state": job.state, "reason": job.reason, "result": job.result}
    payload = {"effect_id": job.id, "kind": job.kind, "key": job.plain_key, **standing}
    return Rendered(payload, _result_masks(tx, job))


def record_for(
    tx: Transaction, job: Job, kind: str, suffix: str, made: Rendered, actor: str
) -> Receipt:
    """Record an effect that follows from `job`, under a key of its own and in the same run."""
    run = {name: value for name, value in (job.run or {}).items() if name in _INHERITED}
    key = f"{job.plain_key[: jobs.KEY_STEM_CHARACTERS]}#{suffix}"
    entry = Entry(
        kind, checked_json("payload", made.payload), key, run or None, tenant=job.tenant or None
    )
    try:
        receipt = recording.record(tx, entry, actor)
    except Refusal as refusal:
        raise InvalidInput(refusal.reason) from None
    if receipt.created:
        # A follow-up of a follow-up names the first effect of the chain, so that `erase` finds it.
        first = tx.value("SELECT follows_key FROM oncebox.effect WHERE id = :id", id=job.id)
        masks = sorted(made.masks) or None
        set_columns(tx, receipt.id, follows_key=first or job.key, masks=masks)
    return receipt


def lasting_name(kind: str, key: str) -> str:
    """A name for an effect in its follow-ups' keys. Unlike its id, this survives a failover."""
    return hashlib.sha256(dumps([kind, key]).encode()).hexdigest()[:16]


def effects_that_had_id(tx: Transaction, effect_id: int) -> list[tuple[int, str, str]]:
    """The id, kind and key of the effect with this id, and of those that a failover may have renumbered."""
    return tx.decoded(
        list[tuple[int, str, str]],
        """SELECT coalesce(json_agg(json_build_array(id, kind, idempotency_key)), '[]')::text
           FROM oncebox.intent WHERE id = :id OR id = ANY (ARRAY(
               SELECT id FROM oncebox.effect WHERE state IN ('awaiting_approval', 'in_doubt')
                 AND waiting_since > (SELECT min(since) FROM oncebox.rewind) ORDER BY id DESC LIMIT 1000))""",
        id=effect_id,
    )


def reversals(tx: Transaction, effect_ids: list[int]) -> dict[int, int]:
    """For each of these that was undone, its reversal."""
    return tx.decoded(
        dict[int, int],
        """SELECT coalesce(json_object_agg(id, reversed_by), '{}')::text FROM oncebox.effect
           WHERE id = ANY (CAST(:ids AS bigint[])) AND reversed_by IS NOT NULL""",
        ids=id_array(effect_ids),
    )


Task = Literal["wake", "notify", "undo"]


class PendingFollowUp(Struct, frozen=True):
    id: int
    effect_id: int
    kind: str
    state: str
    task: Task
    attempt: int | None


def _leave_pending(
    tx: Transaction, task: Task, jobs: Iterable[Job], delay_seconds: float = 0
) -> None:
    if rows := [[job.id, job.kind, job.state, job.attempt] for job in jobs]:
        tx.values(
            """INSERT INTO oncebox.pending_follow_up (effect_id, kind, state, attempt, task, due_at)
               SELECT (each ->> 0)::bigint, each ->> 1, each ->> 2, (each ->> 3)::integer, :task,
                      clock_timestamp() + make_interval(secs => :delay)
               FROM jsonb_array_elements(CAST(:rows AS jsonb)) each""",
            rows=dumps(rows),
            delay=float(delay_seconds),
            task=task,
        )


def oldest_pending(tx: Transaction, limit: int) -> list[PendingFollowUp]:
    sql = """SELECT * FROM oncebox.pending_follow_up WHERE due_at <= statement_timestamp()
             ORDER BY due_at, id LIMIT :limit"""
    return tx.objects(PendingFollowUp, sql, limit=limit)


def take_pending(tx: Transaction, pending: PendingFollowUp) -> bool:
    """Remove it from the pending list. Returns False if another dispatcher is doing so."""
    return bool(
        tx.values(
            """DELETE FROM oncebox.pending_follow_up WHERE id = (
                   SELECT id FROM oncebox.pending_follow_up WHERE id = :id FOR UPDATE SKIP LOCKED)
               RETURNING id""",
            id=pending.id,
        )
    )


def move(tx: Transaction, moves: Iterable[Move], actor: str) -> set[int]:
    """Write the moves and whatever they set off, and return the ids of the effects that moved.

    An effect stays where it is if it has changed since it was judged, or if its row is locked.
    """
    by_class: dict[type[Move], list[Move]] = defaultdict(list)
    for each in moves:
        by_class[type(each)].append(each)
    moved: set[int] = set()
    for alike in by_class.values():
        written = write_moves(tx, alike, actor)
        moved |= written.moved
        if written.followed:
            follow_up(tx, written.followed)
        alike[0].after_writing(tx, [each for each in alike if each.id in written.moved])
    return moved


PUBLIC_URL_VARIABLE = "ONCEBOX_PUBLIC_URL"


def public_url() -> str:
    """The console's address with no slash at its end, or an empty string if it is not set."""
    return os.environ.get(PUBLIC_URL_VARIABLE, "").strip().rstrip("/")


def doubt_follow_up(tx: Transaction, recorded: Receipt, source: Job, *, is_reversal: bool) -> None:
    """Put a new follow-up in doubt if a failover may have lost an earlier send of it.

    That is so if its source was presumed sent, and has not been found absent since. Nothing shows which
    events were undone during the gap, so for a day it is also so for any reversal.
    """
    gap_id = tx.value(
        """SELECT min(r.id) FROM oncebox.rewind r
           WHERE r.verdict = 'doubt' AND r.is_partial
             AND r.ended_at > (SELECT created_at FROM oncebox.intent WHERE id = :id)
             AND (:is_reversal AND r.ended_at > now() - interval '1 day' OR (
                 SELECT event = 'rewound' AND at >= r.ended_at FROM oncebox.history
                 WHERE effect_id = :id AND (event = 'rewound' OR state = 'proposed')
                 ORDER BY id DESC LIMIT 1))""",
        id=source.id,
        is_reversal=is_reversal,
    )
    if gap_id and catalog.newest_kind(tx, recorded.kind).can_happen_twice:
        sql = f"""{PRESUME_SENT}, false FROM oncebox.effect e JOIN oncebox.intent i ON i.id = e.id
                  WHERE e.id = :id ON CONFLICT DO NOTHING"""
        tx.values(sql, gap=gap_id, id=recorded.id)


PRESUME_SENT = """INSERT INTO oncebox.lost_claim
        (kind, key, tenant, catalog_version, since, rewind, is_harmless)
    SELECT e.kind, i.idempotency_key, e.tenant, (SELECT version FROM oncebox.kind WHERE name = e.kind),
           (SELECT since FROM oncebox.rewind WHERE id = :gap), :gap"""
