"""Find effects whose data is no longer needed, and erase it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from oncebox._jsontext import dumps
from oncebox._postgres.reading import of_event
from oncebox._postgres.transactions import Transaction, id_array
from oncebox_core.store.audit.seals import KEPT_REASON
from oncebox_core.store.effects import stopped_calls, terms
from oncebox_core.store.effects.events import OF_THE_EVENT, Event

# Another effect of the event may yet read this one's result, and an undo may need its payload.
_NO_LONGER_NEEDED = f"""e.finished_at IS NOT NULL AND NOT e.erased
    AND NOT EXISTS (SELECT FROM oncebox.undo_request
                    WHERE event_key = own.event_key AND tenant = own.tenant AND is_open)
    AND NOT EXISTS (SELECT FROM oncebox.intent i JOIN oncebox.effect other ON other.id = i.id
                    WHERE {of_event("own.event_key", "own.tenant")} AND other.finished_at IS NULL)"""


def erase(tx: Transaction, ids: list[int], actor: str, reason: str) -> None:
    """The key stays, and a digest of each field, so that a repeat is still told from a conflict."""
    if not ids:
        return
    terms.hold_off_indexing(tx)
    # This comes first, in a statement of its own. It waits for repeats that are committing, so that
    # the next one sees what they wrote. Any later repeat finds the digests and drops its own text.
    tx.values(
        """UPDATE oncebox.intent i
           SET digests = jsonb_build_object(
                   'payload', oncebox.field_digests(i.id, i.payload),
                   'correction', oncebox.field_digests(i.id, e.correction))
                   || jsonb_strip_nulls(jsonb_build_object('spelt_out', oncebox.field_digests(
                          i.id, nullif(oncebox.spelt_out(i.kind, i.payload), i.payload)))),
               payload = NULL, names = NULL, run = i.run - 'recommendations'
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
            ), likenesses AS (
                DELETE FROM oncebox.likeness WHERE effect_id = ANY (CAST(:ids AS bigint[]))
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
                SET erased = true, correctable = false, reason = :reason, correction = NULL,
                    facts = NULL, results = NULL, progress = NULL, reply = NULL, result = NULL,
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
    stopped_calls.erase_beside(tx, ids)


def erase_decisions(tx: Transaction, event: Event) -> bool:
    """A decision may have no effect at all. Returns whether the event has any decision."""
    sql = """UPDATE oncebox.decision SET run = run - 'recommendations'
             WHERE key = :key AND tenant = :tenant RETURNING name"""
    return bool(tx.values(sql, **event.params))


def erase_tenants_decisions(tx: Transaction, tenant: str) -> None:
    tx.allow(3600)  # No index serves this, which spares recording.
    sql = """UPDATE oncebox.decision SET run = run - 'recommendations'
             WHERE tenant = :tenant AND run ? 'recommendations'"""
    tx.values(sql, tenant=tenant)


@dataclass(frozen=True, slots=True)
class Kept:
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


def kept_longer(
    tx: Transaction, kind: str, seconds: float, since: datetime | None, limit: int
) -> list[Kept]:
    return tx.objects(
        Kept,
        f"""SELECT id, finished_at {_KEPT_LONGER.format(kind=":kind", seconds=":seconds")}
              AND finished_at > coalesce(CAST(:since AS timestamptz), '-infinity')
            ORDER BY finished_at LIMIT :limit""",
        kind=kind,
        seconds=seconds,
        since=since,
        limit=limit,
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


def already_erased(tx: Transaction, ids: list[int]) -> list[int]:
    sql = "SELECT id FROM oncebox.effect WHERE id = ANY (CAST(:ids AS bigint[])) AND erased ORDER BY 1"
    return tx.values(sql, ids=id_array(ids))
