"""End what has waited too long, and erase what has been kept long enough."""

from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct

from oncebox.errors import InvalidInput, NotFound
from oncebox.shared.jsontext import dumps
from oncebox.shared.limits import checked_name
from oncebox.shared.reading import of_event
from oncebox.shared.transactions import Transaction, guard_order, guard_transaction, id_array
from oncebox.states import State
from oncebox_core import archive_files, reports
from oncebox_core.effects import Event, Job, Move, move, queue, search
from oncebox_core.effects.history import KEPT_REASON
from oncebox_core.effects.jobs import (
    ERASED_REASON,
    IS_PARTIAL,
    KEY_ADVICE,
    OF_THE_EVENT,
    is_full,
    restore_archived,
)
from oncebox_core.interventions import Order
from oncebox_core.times import format_duration

BATCH = 200
_FROZEN_SECONDS = 10


def expiry(job: Job, expires_after: float) -> Move | None:
    """Only what was never sent expires."""
    if job.frozen or (job.now - job.waiting_since).total_seconds() < expires_after:
        return None
    reason = f"Expired: it was not sent within {format_duration(expires_after)}. {job.reason or ''}"
    return Move.of(job, State.CANCELLED, "expired", reason.strip())


def expire(tx: Transaction, kind: str, expires_after: float, actor: str) -> bool:
    """Cancel one batch. Returns whether there may be more."""
    guard_transaction(tx, _FROZEN_SECONDS)
    jobs = queue.lock_waiting_longer(tx, kind, expires_after, BATCH)
    moved = move(tx, filter(None, (expiry(job, expires_after) for job in jobs)), actor)
    return bool(moved) and is_full(jobs, BATCH)


def prune(
    tx: Transaction, kind: str, keep_for: float, actor: str, since: datetime | None
) -> datetime | None:
    """Erase one batch of those that ended after `since`. Returns where to go on, if there is more."""
    guard_transaction(tx, _FROZEN_SECONDS)
    sql = f"""SELECT id, finished_at {_KEPT_LONGER.format(kind=":kind", seconds=":seconds")}
                AND finished_at > coalesce(CAST(:since AS timestamptz), '-infinity')
              ORDER BY finished_at LIMIT {BATCH}"""
    kept = tx.objects(Kept, sql, kind=kind, seconds=keep_for, since=since)
    ids = lock_no_longer_needed(tx, [each.id for each in kept])
    erase_effects(tx, ids, actor, f"Erased, {format_duration(keep_for)} after it ended.")
    return kept[-1].finished_at if len(kept) == BATCH else None


class Erased(Struct, frozen=True):
    erased: list[int]
    still_needed: list[int]


def erase(tx: Transaction, key: str, order: Order) -> Erased:
    """`key` is an effect's or an event's. Notifications and reversals go too, as they quote it.

    So do the kept reports that have it as their reference or provider key. What the archive's files
    have of it is left for `archive_files.erase_due`.
    """
    guard_order(tx)
    restore_archived(tx, event := Event.named(tx, key))
    ids = lock_under_key(tx, event)
    archive_files.order_erasure(tx, ids, order)
    search.erase_stops_that_name(tx, ids)
    had_stops = search.erase_stops_of_event(tx, event, ids)
    had_reports = reports.drop_naming(tx, event.tenant, key)
    if not (erase_decisions(tx, event) or ids or had_stops or had_reports):
        raise NotFound(f"No effect has the key {key}. {KEY_ADVICE}")
    erase_effects(tx, lock_no_longer_needed(tx, ids), order.actor, order.says("Erased"))
    sql = "SELECT id FROM oncebox.effect WHERE id = ANY (CAST(:ids AS bigint[])) AND erased ORDER BY 1"
    erased = tx.values(sql, ids=id_array(ids))
    return Erased(erased, sorted({*ids} - {*erased}))


def erase_reports(tx: Transaction, text: str) -> int:
    """Reports that settled nothing belong to no effect, so they are found by any text in them."""
    guard_order(tx)
    if not checked_name("text", text).strip():
        raise InvalidInput("Give a text that the reports hold, such as a name.")
    return reports.drop_holding(tx, text)


# Another effect of the event may yet read this one's result, and an undo may need its payload.
_NO_LONGER_NEEDED = f"""e.finished_at IS NOT NULL AND NOT e.erased
    AND NOT EXISTS (SELECT FROM oncebox.undo_request
                    WHERE event_key = own.event_key AND tenant = own.tenant AND is_open)
    AND NOT EXISTS (SELECT FROM oncebox.intent i JOIN oncebox.effect other ON other.id = i.id
                    WHERE {of_event("own.event_key", "own.tenant")} AND other.finished_at IS NULL)"""

# What tells a repeat from a conflict once an effect's words are erased or archived.
DIGESTS = """jsonb_strip_nulls(jsonb_build_object(
    'payload', oncebox.field_digests(i.id, i.payload),
    'spelt_out', oncebox.field_digests(i.id, nullif(oncebox.as_sent(e, i.payload), i.payload)),
    'correction', oncebox.field_digests(i.id, e.correction),
    'correction_spelt_out', oncebox.field_digests(
        i.id, nullif(oncebox.as_sent(e, e.correction), e.correction))))"""
# What stays of an effect's progress is only that a part was delivered.
ANY_PROGRESS = f"CASE WHEN {IS_PARTIAL} THEN jsonb_build_object() END"


def erase_effects(tx: Transaction, ids: list[int], actor: str, reason: str) -> None:
    """Erase payloads and results. Keys and field digests stay."""
    if not ids:
        return
    search.hold_off_indexing(tx)
    # This comes first, in a statement of its own. It waits for repeats that are committing, so that
    # the next one sees what they wrote. Any later repeat finds the digests and drops its own text.
    tx.values(
        f"""UPDATE oncebox.intent i
            SET digests = {DIGESTS}, payload = NULL, names = NULL, run = i.run - 'recommendations'
            FROM oncebox.effect e WHERE e.id = i.id AND i.id = ANY (CAST(:ids AS bigint[]))""",
        ids=id_array(ids),
    )
    tx.values(
        f"""WITH decisions AS (
                UPDATE oncebox.decision d SET run = d.run - 'recommendations'
                FROM oncebox.intent i
                WHERE i.id = ANY (CAST(:ids AS bigint[])) AND (d.key, d.tenant) = (i.event_key, i.tenant)
                  AND i.id = ANY (d.effect_ids) AND d.run ? 'recommendations'
            ), undos AS (
                UPDATE oncebox.undo_request u SET reason = NULL FROM oncebox.intent i
                WHERE i.id = ANY (CAST(:ids AS bigint[])) AND (u.event_key, u.tenant) = (i.event_key, i.tenant)
            ), terms AS (
                DELETE FROM oncebox.term WHERE effect_id = ANY (CAST(:ids AS bigint[]))
            ), reports AS (
                DELETE FROM oncebox.report
                WHERE effect_id = ANY (CAST(:ids AS bigint[])) AND flag IS NOT NULL
            ), entries AS (
                UPDATE oncebox.history h
                SET detail = NULL, reason = CASE WHEN {KEPT_REASON} THEN h.reason END
                WHERE h.effect_id = ANY (CAST(:ids AS bigint[]))
                  AND (h.detail IS NOT NULL OR h.reason IS NOT NULL)
            ), effects AS (
                UPDATE oncebox.effect
                SET erased = true, correctable = false, reason = {ERASED_REASON}, correction = NULL,
                    facts = NULL, results = NULL, progress = {ANY_PROGRESS}, reply = NULL, result = NULL,
                    provider_key = substring(provider_key FROM '^[0-9a-f-]{{36}}$'),
                    subject = NULL, hold_key = NULL, account = NULL, reference = NULL, ask = NULL,
                    verdict = verdict - 'budgets' - 'request' - 'account'
                WHERE id = ANY (CAST(:ids AS bigint[])) RETURNING id, revision, attempt
            )
            INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason)
            SELECT *, 'erased', :actor, :reason FROM effects""",
        ids=id_array(ids),
        actor=actor,
        reason=reason,
    )
    search.erase_stops_that_name(tx, ids)


def erase_decisions(tx: Transaction, event: Event) -> bool:
    """A decision may have no effect at all. Returns whether the event has any decision."""
    sql = """UPDATE oncebox.decision SET run = run - 'recommendations'
             WHERE key = :key AND tenant = :tenant RETURNING name"""
    return bool(tx.values(sql, **event.params))


def erase_tenants_decisions(tx: Transaction, tenant: str) -> None:
    tx.allow(3600)  # This scans the table, since an index would slow recording.
    sql = """UPDATE oncebox.decision SET run = run - 'recommendations'
             WHERE tenant = :tenant AND run ? 'recommendations'"""
    tx.values(sql, tenant=tenant)


class Kept(Struct, frozen=True):
    id: int
    finished_at: datetime


_KEPT_LONGER = """FROM oncebox.effect WHERE kind = {kind} AND NOT erased
    AND finished_at < now() - make_interval(secs => {seconds})"""


def kinds_kept_longer(tx: Transaction, seconds_by_kind: Mapping[str, float]) -> list[str]:
    kept = _KEPT_LONGER.format(kind="asked.key", seconds="asked.value::float8")
    return tx.values(
        f"""SELECT key FROM jsonb_each_text(CAST(:asked AS jsonb)) asked
            WHERE (SELECT true {kept} ORDER BY finished_at LIMIT 1)""",
        asked=dumps(seconds_by_kind),
    )


def lock_under_key(tx: Transaction, event: Event) -> list[int]:
    """The effects with this key or event key, and the notifications and reversals of those."""
    # A follow-up's key starts with the same stem, so one range of the key's index holds them all.
    in_range = "{0}.idempotency_key >= :stem AND {0}.idempotency_key < :stem || chr(1114111)"
    in_range += " AND {0}.tenant = :tenant"
    # A key names an event if there is one, and only otherwise one effect, such as another event's second.
    is_event = f"EXISTS (SELECT FROM oncebox.intent i WHERE {OF_THE_EVENT})"
    is_named = f"({{0}}.event_key = :key OR {{0}}.idempotency_key = :stored AND NOT {is_event})"
    return tx.values(
        f"""SELECT e.id FROM oncebox.effect e JOIN oncebox.intent own ON own.id = e.id
            WHERE {in_range.format("own")} AND ({is_named.format("own")} OR e.follows_key IN (
                SELECT idempotency_key FROM oncebox.intent source
                WHERE {in_range.format("source")} AND {is_named.format("source")}))
            ORDER BY e.id FOR NO KEY UPDATE OF e""",
        **event.params,
    )


def lock_no_longer_needed(tx: Transaction, ids: list[int]) -> list[int]:
    return tx.values(
        f"""SELECT e.id FROM oncebox.effect e JOIN oncebox.intent own ON own.id = e.id
            WHERE e.id = ANY (CAST(:ids AS bigint[])) AND {_NO_LONGER_NEEDED}
            FOR NO KEY UPDATE OF e SKIP LOCKED""",
        ids=id_array(ids),
    )
