"""End what has waited too long, and erase what has been kept long enough."""

from dataclasses import dataclass

from oncebox._limits import checked_name
from oncebox._postgres.reading import OF_EVENT
from oncebox._postgres.transactions import Db, id_array
from oncebox.errors import NotFound
from oncebox_core.durations import format_duration
from oncebox_core.operations.interventions import Order
from oncebox_core.store.audit.seals import KEPT_REASON
from oncebox_core.store.effects import queue
from oncebox_core.store.effects.queue import Job, Stop

BATCH = 200
# Another effect of the event may yet read this one's result, and an undo may need its payload.
_NO_LONGER_NEEDED = f"""e.finished_at IS NOT NULL AND NOT e.erased
    AND NOT EXISTS (SELECT FROM oncebox.undo WHERE event_key = own.event_key)
    AND NOT EXISTS (SELECT FROM oncebox.intent i JOIN oncebox.effect other ON other.id = i.id
                    WHERE {OF_EVENT.format("own.event_key")} AND other.finished_at IS NULL)"""


def expiry(job: Job, expires_after: float) -> Stop | None:
    """Only what was never sent expires."""
    if job.frozen or (job.now - job.waiting_since).total_seconds() < expires_after:
        return None
    reason = f"Expired: it was not sent within {format_duration(expires_after)}. {job.reason or ''}"
    return Stop(**job.standing(), to_state="cancelled", event="expired", reason=reason.strip())


def expire(db: Db, kind: str, version: int, expires_after: float, actor: str) -> int:
    jobs = queue.read_jobs(
        db,
        """SELECT * FROM oncebox.effect
           WHERE kind = :kind AND state IN ('proposed', 'waiting', 'awaiting_approval', 'ready')
             AND finished_at IS NULL AND due_at < now() + interval '1 hour' AND doubt_since IS NULL
             AND progress IS NULL AND waiting_since < now() - make_interval(secs => :seconds)
           LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED""",
        kind=kind,
        seconds=expires_after,
        limit=BATCH,
    )
    stops = [stop for job in jobs if (stop := expiry(job, expires_after))]
    return len(queue.stop(db, stops, actor, version))


def prune(db: Db, kind: str, keep_for: float, actor: str) -> int:
    ids = db.values(
        f"""SELECT e.id FROM oncebox.effect e JOIN oncebox.intent own ON own.id = e.id
            WHERE e.kind = :kind AND e.finished_at < now() - make_interval(secs => :seconds)
              AND {_NO_LONGER_NEEDED}
            ORDER BY e.finished_at LIMIT :limit FOR NO KEY UPDATE OF e SKIP LOCKED""",
        kind=kind,
        seconds=keep_for,
        limit=BATCH,
    )
    _erase(db, ids, actor, f"Erased, {format_duration(keep_for)} after it ended.")
    return len(ids)


@dataclass(frozen=True, slots=True)
class Erased:
    erased: list[int]
    still_needed: list[int]


def erase(db: Db, key: str, order: Order) -> Erased:
    """An effect's key or an event's. Its notifications and reversals go too, as they quote it."""
    in_range = "{0}.idempotency_key >= :stem AND {0}.idempotency_key < :stem || chr(1114111)"
    rows = f"""FROM oncebox.effect e JOIN oncebox.intent own ON own.id = e.id
        WHERE {in_range.format("own")} AND (
            :key IN (own.idempotency_key, own.event_key) OR e.follows_key IN (
                SELECT idempotency_key FROM oncebox.intent source
                WHERE {in_range.format("source")} AND :key IN (idempotency_key, event_key)))"""
    keys = {"key": checked_name("key", key), "stem": key[:120]}
    if not db.values(f"SELECT e.id {rows} ORDER BY e.id FOR NO KEY UPDATE OF e", **keys):
        raise NotFound(f"No effect has the key {key}. `oncebox list` shows the keys.")
    ids = db.values(f"SELECT e.id {rows} AND {_NO_LONGER_NEEDED}", **keys)
    _erase(db, ids, order.actor, order.says("Erased"))
    return Erased(
        *(
            db.values(f"SELECT e.id {rows} AND {is_}e.erased ORDER BY 1", **keys)
            for is_ in ("", "NOT ")
        )
    )


def _erase(db: Db, ids: list[int], actor: str, reason: str) -> None:
    """The key stays, and a digest of each field, so that a repeat is still told from a conflict."""
    if not ids:
        return
    db.values(
        f"""WITH intents AS (
                UPDATE oncebox.intent i
                SET digests = jsonb_build_object(
                        'payload', oncebox.field_digests(i.id, i.payload),
                        'correction', oncebox.field_digests(i.id, e.correction)),
                    payload = NULL, run = i.run - 'recommendations'
                FROM oncebox.effect e WHERE e.id = i.id AND i.id = ANY (CAST(:ids AS bigint[]))
            ), entries AS (
                UPDATE oncebox.history h
                SET detail = NULL, reason = CASE WHEN {KEPT_REASON} THEN h.reason END
                WHERE h.effect_id = ANY (CAST(:ids AS bigint[]))
                  AND (h.detail IS NOT NULL OR h.reason IS NOT NULL)
            ), effects AS (
                UPDATE oncebox.effect
                SET erased = true, correctable = false, reason = :reason, correction = NULL,
                    facts = NULL, results = NULL, progress = NULL, reply = NULL, result = NULL,
                    provider_key = substring(provider_key FROM '^[0-9a-f-]{{36}}$'),
                    subject = NULL, verdict = verdict - 'budgets' - 'request'
                WHERE id = ANY (CAST(:ids AS bigint[])) RETURNING id, revision, attempt
            )
            INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason)
            SELECT *, 'erased', :actor, :reason FROM effects""",
        ids=id_array(ids),
        actor=actor,
        reason=reason,
    )
