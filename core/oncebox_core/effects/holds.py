"""What held effects wait for, and how they are woken."""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import combinations
from typing import Any, NamedTuple

from msgspec import Struct

from oncebox.shared.jsontext import dumps, encode, loads
from oncebox.shared.tenants import scoped, tenants_key
from oncebox.shared.transactions import Transaction, id_array
from oncebox_core.catalog import KindRow
from oncebox_core.effects.jobs import IN_LINE, Event, Job, read_batch
from oncebox_core.effects.moves import Held, HoldType
from oncebox_core.effects.queue import IN_TENANT_QUEUE

MOST_WOKEN = 1000


def prolong(tx: Transaction, holds: Sequence[Held]) -> None:
    """Set the next recheck of effects that are still held for the same reason. It adds no history."""
    if holds:
        tx.values(
            f"""UPDATE oncebox.effect e SET {Held.CHANGES}
                FROM jsonb_to_recordset(CAST(:holds AS jsonb))
                    AS m (id bigint, to_state text, delay float8, hold_type text, hold_key text)
                WHERE e.id = m.id""",
            holds=dumps(holds),
        )


def nth_last_recheck(
    tx: Transaction, kind: str, keys: Sequence[str | None], nth: int
) -> list[float | None]:
    """Seconds until the nth latest recheck among effects with each hold key. None stands for the whole kind."""
    if not keys:
        return []
    look = """(SELECT due_at FROM oncebox.effect WHERE state = 'waiting' AND {}
               ORDER BY due_at DESC OFFSET :skipped LIMIT 1)"""
    return tx.values(
        f"""SELECT date_part('epoch', CASE WHEN key IS NULL
                THEN {look.format("kind = :kind AND finished_at IS NULL AND hold_key IS NOT NULL")}
                ELSE {look.format("hold_key = key")} END - clock_timestamp())
            FROM json_array_elements_text(CAST(:keys AS json)) WITH ORDINALITY AS asked (key, place)
            ORDER BY place""",
        kind=kind,
        keys=dumps(keys),
        skipped=nth - 1,
    )


def release(tx: Transaction, keys: Collection[str]) -> bool:
    """Make those with these keys due. Returns False if some were locked, or were too many."""
    held = f"""SELECT id FROM unnest(CAST(:keys AS text[])) key, LATERAL (
                   SELECT id FROM oncebox.effect WHERE state = 'waiting' AND hold_key = key
                   LIMIT {MOST_WOKEN}) held LIMIT {MOST_WOKEN}"""
    found, woken = wake(tx, held, is_released=True, keys=list(keys))
    if woken:
        tx.nudge_after_commit(())
    return found == woken < MOST_WOKEN


def wake_next(tx: Transaction, key: str, count: int) -> None:
    """Make the next few with this key due now."""
    held = """SELECT id FROM oncebox.effect
              WHERE state = 'waiting' AND hold_key = :key AND due_at > now()
              ORDER BY due_at LIMIT :count"""
    wake(tx, held, key=key, count=count)


def wake_unrendered(tx: Transaction) -> None:
    """Wake the notifications whose payload could not be rendered, since a new catalog may mend that."""
    held = f"SELECT id FROM oncebox.effect WHERE state = 'waiting' AND unmade IS NOT NULL LIMIT {MOST_WOKEN}"
    wake(tx, held)


def wake_recently_held(tx: Transaction, since: datetime) -> datetime | None:
    """Wake effects that began to wait for another effect after `since`. Returns the time, if there were any."""
    held = f"""SELECT id FROM oncebox.effect
               WHERE state = 'waiting' AND hold_type <> 'fault' AND state_since > :since
                 AND due_at BETWEEN now() AND now() + interval '2s' LIMIT {MOST_WOKEN}"""
    found, _ = wake(tx, held, since=since)
    return tx.value("SELECT now()") if found else None


def wake(
    tx: Transaction, ids: str, *, is_released: bool = False, **params: object
) -> tuple[int, int]:
    """`ids` is a query. Returns how many it found, and how many of those were not locked."""
    found, woken = tx.value(
        f"""WITH found AS MATERIALIZED ({ids}), woken AS (
                UPDATE oncebox.effect SET due_at = least(due_at, clock_timestamp()),
                    hold_key = CASE WHEN NOT {is_released} THEN hold_key END,
                    hold_type = CASE WHEN NOT {is_released} THEN hold_type END
                WHERE id = ANY (ARRAY(
                    SELECT id FROM oncebox.effect
                    WHERE id = ANY (ARRAY(SELECT id FROM found)) AND (state = 'waiting') IS TRUE
                    FOR NO KEY UPDATE SKIP LOCKED))
                RETURNING id)
            SELECT ARRAY[(SELECT count(*) FROM found), (SELECT count(*) FROM woken)]""",
        **params,
    )
    return found, woken


def sweep(tx: Transaction, kind: str, version: int, after: datetime | None) -> datetime | None:
    """Make the next batch due that was held under another version of its kind.

    Without `after`, it is the first batch, whatever its version. Returns what to pass next time,
    or None at the end.
    """
    batch = f"""SELECT id, due_at, catalog_version FROM oncebox.effect
                WHERE kind = :kind AND state = 'waiting' AND finished_at IS NULL
                  AND due_at > coalesce(:after, now()) ORDER BY due_at LIMIT {MOST_WOKEN}"""
    last: datetime | None = tx.value(
        f"SELECT max(due_at) FROM ({batch}) batch HAVING count(*) = {MOST_WOKEN}",
        kind=kind,
        after=after,
    )
    stale = f"SELECT id FROM ({batch}) batch WHERE :is_first OR catalog_version IS DISTINCT FROM :version"
    wake(tx, stale, kind=kind, after=after, version=version, is_first=after is None)
    return last


def waiting_for(tx: Transaction, effect_id: int, limit: int) -> list[int]:
    sql = "SELECT id FROM oncebox.effect WHERE state = 'waiting' AND hold_key = :key LIMIT :limit"
    return tx.values(sql, key=str(effect_id), limit=limit)


class HoldKey(NamedTuple):
    type: HoldType
    key: str


SUBJECT = HoldKey("subject", "subject")


def ending_of(effect_id: int) -> HoldKey:
    return HoldKey("ending", str(effect_id))


def success_of(effect_id: int) -> HoldKey:
    """For an effect that has ended without success, and may be retried."""
    return HoldKey("success", str(effect_id))


def arrival_of(event: Event, kind: str, values: Mapping[str, str]) -> HoldKey:
    """For an effect that is not recorded yet, and has these among its `one_per` values."""
    return HoldKey(
        "arrival", _digest([scoped(event.tenant, event.key), kind, sorted(values.items())])
    )


def fault(job: Job, reason: str) -> HoldKey:
    """For a fault of the set-up or of a source, whose end nothing announces."""
    return HoldKey("fault", _digest([scoped(job.tenant, job.kind), re.sub(r"[0-9]+", "", reason)]))


def key_values(key: str, event: Event, kind: KindRow) -> dict[str, str]:
    """An effect's `one_per` values, as its key spells them."""
    added = kind.first_key(key)[len(tenants_key(event.tenant, event.key)) + 1 :]
    return dict(zip(kind.one_per, added.split("/"), strict=False))


def released_by(ended: Job, kind: KindRow) -> Iterator[str]:
    """The hold keys of the effects that may have waited for this one."""
    yield str(ended.id)
    values = key_values(ended.key, ended.event, kind).items()
    for count in range(len(values) + 1):
        for shared in combinations(values, count):
            yield arrival_of(ended.event, ended.kind, dict(shared)).key


def _digest(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:24]


_LINE_LOCK = (0x6F627804, 0)


class Relative(Struct, frozen=True):
    id: int
    kind: str
    event_key: str
    tenant: str
    key: str
    state: str
    erased: bool
    catalog_version: int | None
    was_corrected_by_model: bool


class KeyRange(Struct, frozen=True):
    """The effects of one event and kind whose keys are at least `low`, and below `high`."""

    kind: str
    event_key: str
    low: str
    high: str


def relatives(tx: Transaction, ranges: Collection[KeyRange]) -> list[Relative]:
    """The effects in these ranges, oldest first."""
    # OFFSET 0 forces one probe of the key's index for each range. Without statistics, the planner
    # would otherwise read the whole kind and join it to the ranges.
    return tx.objects(
        Relative,
        """SELECT DISTINCT ON (e.id) e.id, e.kind, i.event_key, i.idempotency_key AS key, e.state,
                  i.was_corrected_by_model,
                  e.erased, e.catalog_version, e.tenant
           FROM jsonb_to_recordset(CAST(:ranges AS jsonb))
               AS r (kind text, event_key text, low text, high text), LATERAL (
               SELECT id, event_key, idempotency_key,
                      replacements > 0 AND run ->> 'execution' IS NOT NULL AS was_corrected_by_model
               FROM oncebox.intent
               WHERE idempotency_key >= r.low AND idempotency_key < r.high
                 AND kind = r.kind AND event_key = r.event_key OFFSET 0) i
           JOIN oncebox.effect e ON e.id = i.id ORDER BY e.id""",
        ranges=dumps(list(ranges)),
    )


def results_of(tx: Transaction, effect_ids: list[int]) -> list[Any]:
    sql = """SELECT json_agg(result ORDER BY id)::text FROM oncebox.effect
             WHERE id = ANY (CAST(:ids AS bigint[]))"""
    return list(loads(tx.value(sql, ids=id_array(effect_ids))))


class Correction(Struct, frozen=True):
    """A predecessor's payload as it was when its dependant was recorded, and as it is now."""

    id: int
    revision: int
    before: dict[str, Any]
    after: dict[str, Any]


def corrected_since(tx: Transaction, effect_ids: list[int], dependant: int) -> list[Correction]:
    """The predecessors that were corrected after the dependant was recorded, in another transaction."""
    return tx.objects(
        Correction,
        """SELECT DISTINCT ON (i.id) i.id, e.revision, h.detail -> 'previous_payload' AS before,
                  coalesce(e.correction, i.payload) AS after
           FROM oncebox.history h JOIN oncebox.intent i ON i.id = h.effect_id
           JOIN oncebox.effect e ON e.id = i.id
           WHERE h.effect_id = ANY (CAST(:ids AS bigint[])) AND h.event = 'replaced' AND NOT e.erased
             AND h.id > (SELECT max(id + 0) FROM oncebox.history
                         WHERE effect_id = :dependant AND event IN ('recorded', 'replaced'))
             AND h.detail ->> 'transaction' <> (
                 SELECT transaction_id::text FROM oncebox.intent WHERE id = :dependant)
           ORDER BY i.id, h.id""",
        ids=id_array(effect_ids),
        dependant=dependant,
    )


def unended_state(tx: Transaction, effect_id: int) -> str | None:
    return tx.maybe(
        str, "SELECT state FROM oncebox.effect WHERE id = :id AND finished_at IS NULL", id=effect_id
    )


def lock_subjects(tx: Transaction, *, per_tenant: bool) -> dict[str, int]:
    """One transaction at a time changes who is in line. Returns the kinds that may have newcomers."""
    tx.values("SELECT pg_advisory_xact_lock(:a, :b)::text", a=_LINE_LOCK[0], b=_LINE_LOCK[1])
    versions = tx.value(
        """SELECT coalesce(json_object_agg(name, version), '{}')::text FROM oncebox.kind k
           WHERE has_subject AND NOT removed AND per_tenant = :per_tenant AND (
               SELECT due_at FROM oncebox.effect
               WHERE kind = k.name AND state = 'proposed' AND finished_at IS NULL
               ORDER BY due_at LIMIT 1) <= statement_timestamp()""",
        per_tenant=per_tenant,
    )
    return dict(loads(versions))


def lock_newcomers(tx: Transaction, kind: str, limit: int) -> list[Job]:
    """Lock new effects that have no subject yet. A paused kind's count too, so that they keep their place."""
    return read_batch(
        tx,
        """SELECT * FROM oncebox.effect
           WHERE kind = :kind AND state = 'proposed' AND finished_at IS NULL AND subject IS NULL
             AND due_at <= statement_timestamp()
           ORDER BY due_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED""",
        kind=kind,
        limit=limit,
    )


def lock_tenants_newcomers(tx: Transaction, kind: str, tenants: list[str], each: int) -> list[Job]:
    return read_batch(
        tx,
        f"""SELECT own.* FROM unnest(CAST(:tenants AS text[])) turn (tenant), LATERAL (
                SELECT * FROM oncebox.effect
                WHERE kind = :kind AND state = 'proposed' AND tenant = turn.tenant AND {IN_TENANT_QUEUE}
                  AND subject IS NULL AND due_at <= statement_timestamp()
                ORDER BY due_at LIMIT :each FOR NO KEY UPDATE SKIP LOCKED) own""",
        kind=kind,
        tenants=tenants,
        each=each,
    )


def join_subjects(tx: Transaction, subjects: dict[int, str | None]) -> None:
    """An effect whose subject changes gives up its old turn. With None, it leaves the line."""
    if subjects:
        tx.values(
            """UPDATE oncebox.effect e SET subject = joined.value, has_turn = false
               FROM jsonb_each_text(CAST(:subjects AS jsonb)) joined WHERE e.id = joined.key::bigint""",
            subjects=dumps(subjects),
        )


_HEAD = """coalesce(
    (SELECT id FROM oncebox.effect WHERE subject = line.subject AND has_turn AND finished_at IS NULL),
    (SELECT id FROM oncebox.effect WHERE subject = line.subject AND finished_at IS NULL
     ORDER BY id LIMIT 1))"""


def subject_heads(tx: Transaction, subjects: set[str]) -> dict[str, int]:
    """For each subject, the effect that has the turn, or else the oldest."""
    if not subjects:
        return {}
    found = tx.value(
        f"""SELECT coalesce(json_object_agg(subject, {_HEAD}), '{{}}')::text
            FROM unnest(CAST(:subjects AS text[])) line (subject)""",
        subjects=list(subjects),
    )
    return dict(loads(found))


def give_subject_turns(tx: Transaction, effect_ids: list[int]) -> None:
    if not effect_ids:
        return
    tx.values(
        "UPDATE oncebox.effect SET has_turn = true "
        "WHERE id = ANY (CAST(:ids AS bigint[])) AND NOT has_turn",
        ids=id_array(effect_ids),
    )


def wake_heads(tx: Transaction, subjects: set[str]) -> bool:
    """Make the head of each line due, if it is held. Returns False if one was locked."""
    if not subjects:
        return True
    held = f"""SELECT id FROM oncebox.effect WHERE (state = 'waiting') IS TRUE AND id = ANY (ARRAY(
                   SELECT {_HEAD} FROM unnest(CAST(:subjects AS text[])) line (subject)))"""
    found, woken = wake(tx, held, subjects=list(subjects))
    return found == woken


def wake_lines(tx: Transaction, lines: set[int]) -> bool:
    """Make the next effect of each line due, unless it waits to be tried again. False if one was locked."""
    if not lines:
        return True
    found, woken = tx.value(
        f"""WITH next AS MATERIALIZED (
                SELECT first.id FROM unnest(CAST(:lines AS bigint[])) asked (own), LATERAL (
                    SELECT id, tries FROM oncebox.effect WHERE line = asked.own AND {IN_LINE}
                    ORDER BY line, id LIMIT 1) first WHERE first.tries = 0
            ), woken AS (
                UPDATE oncebox.effect SET due_at = least(due_at, clock_timestamp()) WHERE id = ANY (ARRAY(
                    SELECT id FROM oncebox.effect WHERE id = ANY (ARRAY(SELECT id FROM next)) AND tries = 0
                    FOR NO KEY UPDATE SKIP LOCKED)) RETURNING id)
            SELECT ARRAY[(SELECT count(*) FROM next), (SELECT count(*) FROM woken)]""",
        lines=id_array(lines),
    )
    if woken:
        tx.nudge_after_commit(())
    return bool(found == woken)


class TurnHolder(Struct, frozen=True):
    """The last effect that passed the gate on a fact."""

    digest: str
    id: int
    state: str
    attempt: int
    state_since: datetime


def lock_fact_turns(tx: Transaction, first_askers: dict[str, int]) -> list[TurnHolder]:
    """Lock each fact's turn. A new turn goes to its first asker. Returns the holders of the others."""
    taken = tx.values(
        """INSERT INTO oncebox.fact_turn AS t
           SELECT key, value::bigint FROM jsonb_each_text(CAST(:askers AS jsonb)) ORDER BY 1
           ON CONFLICT (digest) DO UPDATE SET effect_id = t.effect_id
           RETURNING CASE WHEN effect_id <> (CAST(:askers AS jsonb) ->> digest)::bigint THEN digest END""",
        askers=dumps(first_askers),
    )
    if not any(taken):
        return []
    return tx.objects(
        TurnHolder,
        # One that its caller has not come for in time must pass the gate again, so it holds no turn.
        """SELECT t.digest, e.id, e.attempt, e.state_since, CASE WHEN e.state = 'ready' AND EXISTS (
                      SELECT FROM oncebox.kind k, oncebox.kind_version v
                      WHERE (v.kind, v.version) = (k.name, k.version)
                        AND k.name = e.kind AND k.in_place AND e.gated_at < now() - make_interval(
                          secs => 5 + oncebox.seconds_of(coalesce(v.definition ->> 'facts_valid_for', '5m'))))
                  THEN 'proposed' ELSE e.state END AS state
           FROM oncebox.fact_turn t JOIN oncebox.effect e ON e.id = t.effect_id
           WHERE t.digest = ANY (CAST(:digests AS text[]))""",
        digests=list(filter(None, taken)),
    )


def give_fact_turns(tx: Transaction, holders: dict[str, int]) -> None:
    if holders:
        tx.values(
            """UPDATE oncebox.fact_turn t SET effect_id = given.value::bigint
               FROM jsonb_each_text(CAST(:holders AS jsonb)) given WHERE t.digest = given.key""",
            holders=dumps(holders),
        )


def drop_old_fact_turns(tx: Transaction) -> None:
    """Drop the turns of effects that ended so long ago that no fact being read can predate them."""
    tx.values(
        """DELETE FROM oncebox.fact_turn WHERE digest = ANY (ARRAY(
               SELECT digest FROM oncebox.fact_turn t
               WHERE (SELECT finished_at FROM oncebox.effect WHERE id = t.effect_id)
                     < now() - interval '10 minutes'
               LIMIT 100000 FOR UPDATE SKIP LOCKED))"""
    )
