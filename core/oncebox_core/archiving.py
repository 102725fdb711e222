"""Move old events to the archive's files, a batch at a time, and keep only what recognises a repeat.

An event goes whole, with its notifications and reversals. A batch is first marked, and is moved once every
transaction that may have missed the marks has ended. "The archive" in schema.sql has the other half.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from pathlib import Path

from msgspec import Struct, structs

from oncebox.errors import WrongState
from oncebox.shared.database import Database
from oncebox.shared.jsontext import dumps, encode
from oncebox.shared.reading import of_event
from oncebox.shared.transactions import Transaction, guard_transaction, id_array
from oncebox_core import archive_files, audit, catalog, failover, gate, stats
from oncebox_core.effects import search
from oncebox_core.effects.causes import CAUSES, OWN_HISTORY
from oncebox_core.effects.jobs import KEY_STEM_CHARACTERS
from oncebox_core.retention import ANY_PROGRESS, DIGESTS

BATCH, _PART = 5000, 200
PATIENCE_SECONDS = 60.0
_FROZEN_SECONDS, _LAST_SEAL_SECONDS = 120, 2


@dataclass(slots=True)
class Archived:
    """`left` counts the old effects that stay in the database, by a reason that follows "effects that"."""

    effects: int = 0
    notes: int = 0
    files: int = 0
    left: Counter[str] = field(default_factory=Counter)


def archive(database: Database, folder: Path, older_than: float) -> Archived:
    """It can be stopped at any moment, and then run again."""
    archive_files.make_folder(folder := folder.absolute())
    database.run(archive_files.tidy, folder)
    # History leaves only once it has been sealed and counted.
    audit.seal_everything(database, PATIENCE_SECONDS)
    while database.run(stats.count_batch, wait=True):
        pass
    limits, done, above = database.run(_limits, older_than), Archived(), 0
    seen: set[int] = set()
    while ids := database.run(_next_ids, limits, above):
        above, fresh = ids[-1], [each for each in ids if each not in seen]
        members = database.run(_members, fresh, limits)
        moved: list[int] = []
        if free := [each for each in members if each.stays is None]:
            marked_at = database.run(_mark, free)
            _await_older_transactions(database)
            moved = database.run(_move, folder, [each.id for each in free], limits, marked_at)
            database.run(archive_files.tidy, folder)
        done.effects, done.files = done.effects + len(moved), done.files + bool(moved)
        left = {each.id: each for each in members if each.is_old}.keys() - moved
        done.left.update(each.stays or _IN_USE for each in members if each.id in left)
        seen = {each for each in (*seen, *(member.id for member in members)) if each > above}
    while notes := database.run(_move_notes, folder, limits):
        database.run(archive_files.tidy, folder)
        done.notes, done.files = done.notes + notes, done.files + 1
    database.run(_sweep, limits)
    if done.effects:
        database.run(gate.forget_totals)
    archive_files.erase_due(database, folder, by_age=True)
    audit.seal_everything(database, _LAST_SEAL_SECONDS)  # This covers the new files' digests.
    return done


class _Limits(Struct, frozen=True):
    """The seconds for which each kind's `similar`, and each budget, looks back are given as JSON."""

    before: datetime
    similar: str
    budgets: str


def _limits(tx: Transaction, older_than: float) -> _Limits:
    before = tx.value("SELECT now() - make_interval(secs => :seconds)", seconds=float(older_than))
    kinds = catalog.newest_kinds(tx)
    similar = {name: kind.similar.within for name, kind in kinds.items() if kind.similar}
    budgets = sorted((each.name, each.period) for kind in kinds.values() for each in kind.budgets)
    return _Limits(before, dumps(similar), dumps(dict(budgets)))


def _begin(tx: Transaction) -> None:
    tx.allow(3600)
    guard_transaction(tx, _FROZEN_SECONDS)
    if failover.is_rewound(tx):
        raise WrongState(
            "The database may have gone back in time, so nothing is archived. Run `oncebox recover` first."
        )


def _next_ids(tx: Transaction, limits: _Limits, above: int) -> list[int]:
    _begin(tx)
    return search.matching_ids(tx, search.Filter(until=limits.before), BATCH, above)


class _Member(Struct, frozen=True):
    """An effect of the event `root`, or one that follows from such an effect. `names` are its marks."""

    id: int
    root: str
    names: list[str]
    is_old: bool
    stays: str | None


_NEED_A_PERSON = "need a person, or belong to an event that does"
_IN_USE = "belong to an event that is unfinished or still in use"
_STEM = "oncebox.stem_of(oncebox.tenants_key(i.tenant, i.event_key))"
_CONVERSATION = "CASE WHEN e.follows_key IS NULL THEN i.run ->> 'conversation' END"
_IS_UNHANDLED = " OR ".join(
    f"({CAUSES[each].condition})" for each in ("failed", "duplicate", "flagged")
)
# A conversation's calls are compared for an hour, and a later upsert warns of sending an earlier one.
_IS_IN_USE = f"""(e.finished_at < least(CAST(:before AS timestamptz), now() - make_interval(secs => greatest(
            (CAST(:similar AS jsonb) ->> e.kind)::float8,
            CASE WHEN {_CONVERSATION} IS NOT NULL THEN 3600 END)))) IS NOT TRUE
    OR (SELECT bool_or(h.at >= :before AND h.event <> 'erased' OR h.id > (SELECT max(upto) FROM oncebox.seal)
                       OR (SELECT uncounted FROM oncebox.tally_cursor) @> h.id) {OWN_HISTORY})
    OR NOT EXISTS (SELECT FROM oncebox.seal)
    OR EXISTS (SELECT FROM oncebox.spending s WHERE s.effect_id = e.id
               AND s.at > now() - make_interval(secs => (CAST(:budgets AS jsonb) ->> s.budget)::float8))
    OR e.id IN (SELECT effect_id FROM oncebox.pending_follow_up
                UNION ALL SELECT effect_id FROM oncebox.observation WHERE look_at IS NOT NULL
                UNION ALL SELECT unnest(twins) FROM oncebox.stopped_call WHERE review_at IS NOT NULL
                UNION ALL SELECT unnest(twins) FROM oncebox.effect WHERE state = 'awaiting_approval')
    OR (i.event_key, i.tenant) IN (SELECT event_key, tenant FROM oncebox.undo_request WHERE is_open)
    OR (i.kind, i.idempotency_key) IN (SELECT kind, key FROM oncebox.lost_claim)
    OR e.line IS NOT NULL AND (
        EXISTS (SELECT FROM oncebox.effect o WHERE o.line = e.line AND o.id < e.id AND o.finished_at IS NULL)
        OR e.line IN (SELECT line FROM oncebox.effect e
                      WHERE line IS NOT NULL AND {CAUSES["failed"].condition}))"""
_MEMBERS = f"""WITH own AS MATERIALIZED (
        SELECT oncebox.tenants_key(asked.tenant, asked.event_key) AS root, i.*
        FROM (SELECT DISTINCT i.tenant, i.event_key FROM oncebox.intent i
              WHERE i.id = ANY (CAST(:ids AS bigint[]))
                AND (SELECT follows_key IS NULL FROM oncebox.effect WHERE id = i.id)) asked,
        LATERAL (SELECT i.id, i.idempotency_key AS key, i.tenant FROM oncebox.intent i
                 WHERE {of_event("asked.event_key", "asked.tenant")} OFFSET 0) i
    ), member AS MATERIALIZED (
        SELECT root, id FROM own
        UNION SELECT root, i.id FROM own,
            left(own.key, {KEY_STEM_CHARACTERS} + length(oncebox.tenants_key(own.tenant, ''))) stem, LATERAL (
            SELECT id FROM oncebox.intent i
            WHERE idempotency_key >= stem || '#' AND idempotency_key < stem || '$'
              AND (SELECT follows_key = own.key FROM oncebox.effect WHERE id = i.id) OFFSET 0) i)
    SELECT e.id, root, (e.finished_at < :before) IS TRUE AS is_old,
           array_remove(ARRAY[oncebox.archive_name({_STEM}),
                              oncebox.archive_name(chr(31) || {_CONVERSATION})], NULL) AS names,
           CASE WHEN bool_or({_IS_UNHANDLED}) OVER event THEN '{_NEED_A_PERSON}'
                WHEN bool_or({_IS_IN_USE}) OVER event THEN '{_IN_USE}' END AS stays
    FROM member, LATERAL (SELECT * FROM oncebox.intent WHERE id = member.id OFFSET 0) i,
         LATERAL (SELECT * FROM oncebox.effect WHERE id = member.id OFFSET 0) e
    WINDOW event AS (PARTITION BY root)"""


def _members(tx: Transaction, ids: list[int], limits: _Limits) -> list[_Member]:
    """Every effect that would have to go with one of these."""
    _begin(tx)
    return tx.objects(_Member, _MEMBERS, ids=id_array(ids), **structs.asdict(limits))


def _mark(tx: Transaction, members: list[_Member]) -> datetime:
    """Returns the time, by which this run tells its own marks from another's."""
    _begin(tx)
    tx.values(
        """INSERT INTO oncebox.archive_mark SELECT name, now() FROM unnest(CAST(:names AS uuid[])) name
           ORDER BY 1 ON CONFLICT (name) DO UPDATE SET at = excluded.at""",
        names=list({name for each in members for name in each.names}),
    )
    marked_at: datetime = tx.value("SELECT now()")
    return marked_at


def _open_transactions(tx: Transaction) -> set[str]:
    """Those that record, and those that have a snapshot in which they still could."""
    return set(
        tx.values(
            """SELECT coalesce(l.pid || ' ' || l.virtualtransaction, 'prepared ' || l.virtualtransaction)
               FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
               WHERE l.pid IS DISTINCT FROM pg_backend_pid() AND (
                   l.relation = 'oncebox.intent'::regclass AND l.mode = 'RowExclusiveLock'
                       AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
                   OR l.locktype = 'virtualxid' AND a.datname = current_database()
                       AND a.usesysid IS NOT NULL AND a.backend_xmin IS NOT NULL)"""
        )
    )


def _await_older_transactions(database: Database) -> None:
    # One that shows neither sign now will take its snapshot after the marks, and so sees them.
    awaited, deadline = database.run(_open_transactions), time.monotonic() + PATIENCE_SECONDS
    while awaited := awaited and awaited & database.run(_open_transactions):
        if time.monotonic() > deadline:
            raise WrongState(
                f"A transaction has been open for {PATIENCE_SECONDS:g} seconds, and could still repeat an old "
                f"event. Its process id is {min(awaited).split()[0]}. Run this again once it has ended."
            )
        time.sleep(0.05)


def _move(
    tx: Transaction, folder: Path, ids: list[int], limits: _Limits, marked_at: datetime
) -> list[int]:
    """Returns the effects that it moved. It passes over an event that anything has touched meanwhile."""
    archive_files.lock(tx)
    _begin(tx)
    search.hold_off_indexing(tx)
    marks = tx.values(
        """DELETE FROM oncebox.archive_mark WHERE name = ANY (ARRAY(
               SELECT name FROM oncebox.archive_mark WHERE at = :at FOR UPDATE SKIP LOCKED))
           RETURNING name::text""",
        at=marked_at,
    )
    locked = tx.values(
        "SELECT id FROM oncebox.effect WHERE id = ANY (CAST(:ids AS bigint[])) FOR UPDATE SKIP LOCKED",
        ids=id_array(ids),
    )
    ours, members = {*marks, *locked}, _members(tx, ids, limits)
    busy = {each.root for each in members if each.stays or not ours >= {each.id, *each.names}}
    if not (ids := sorted(each.id for each in members if each.root not in busy)):
        return []
    tx.values("SELECT set_config('oncebox.archiving', 'on', true)")
    rows = tx.values(
        "SELECT id FROM oncebox.history WHERE effect_id = ANY (CAST(:ids AS bigint[]))",
        ids=id_array(ids),
    )
    lines = chain(_lines(tx, ids), map(encode, audit.take_entries(tx, rows)))
    _keep_traces(tx, ids, archive_files.add(tx, folder, lines, min(rows, default=0)))
    tx.values(_REMOVE, ids=id_array(ids))
    return ids


_OF_THE_EVENT = "(s.event_key, s.tenant) = (i.event_key, i.tenant)"
# A call that another event's effect stopped quotes that effect. It stays, where erasing that one finds it.
_OWN_STOPS = f"""{_OF_THE_EVENT} AND s.event_key = ALL (
    SELECT (SELECT event_key FROM oncebox.intent WHERE id = twin) FROM unnest(s.twins) twin)"""


def _lines(tx: Transaction, ids: list[int]) -> Iterator[bytes]:
    for start in range(0, len(ids), _PART):
        yield from map(
            str.encode,
            tx.values(
                f"""SELECT (to_jsonb(i) || to_jsonb(e) || jsonb_build_object('type', 'effect',
                        'history', ARRAY(SELECT h {OWN_HISTORY} ORDER BY h.id + 0),
                        'stopped_calls', ARRAY(SELECT s FROM oncebox.stopped_call s WHERE {_OWN_STOPS}),
                        'budgets', ARRAY(SELECT s FROM oncebox.spending s WHERE s.effect_id = e.id)))::text
                    FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
                    WHERE i.id = ANY (CAST(:ids AS bigint[])) ORDER BY i.id""",
                ids=id_array(ids[start : start + _PART]),
            ),
        )


_TURN = "oncebox.digest(jsonb_build_array('event', i.tenant, i.event_key))"


_TRACES = f"""
    SELECT e.id, e.kind, e.tenant, e.finished_at, stem, fields.digests,
           coalesce((i.digests -> 'archive')::integer, :file) AS file,
           substr(i.idempotency_key, length(stem) + 1) AS suffix,
           least(i.created_at, (SELECT began_at FROM oncebox.turn WHERE digest = {_TURN})) AS began_at,
           jsonb_build_object(
               'state', e.state, 'reached', e.reached, 'recorded_by', i.recorded_by,
               'fields', fields.names, 'left_out', fields.left_out, 'run', jsonb_strip_nulls(jsonb_build_object(
                   'agent', i.run -> 'agent',
                   'execution', CASE WHEN i.run ->> 'execution' IS NOT NULL THEN 'archived' END))
           ) AS traits,
           jsonb_strip_nulls(jsonb_build_object(
               'tail', nullif(substr(oncebox.tenants_key(i.tenant, i.event_key), length(stem) + 1), ''),
               'followed_by', e.followed_by, 'reversed_by', e.reversed_by, 'given', fields.given,
               'conversation', {_CONVERSATION}, 'stem', CASE WHEN {_CONVERSATION} IS NOT NULL THEN stem END,
               'correction', oncebox.shortened(nullif(whole.digests -> 'correction', 'null')),
               'correction_spelt_out', oncebox.shortened(whole.digests -> 'correction_spelt_out'),
               'progress', {ANY_PROGRESS}
           )) AS rest
    FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id, {_STEM} stem,
    LATERAL (SELECT coalesce(i.digests, {DIGESTS}) AS digests OFFSET 0) whole, LATERAL (
        SELECT coalesce(jsonb_agg(key), '[]') AS names,
               coalesce(string_agg(decode(left(value, 8), 'base64'), ''), '') AS digests,
               coalesce(jsonb_agg(key) FILTER (WHERE NOT recorded ? key), '[]') AS left_out,
               jsonb_object_agg(key, left(recorded ->> key, 8))
                   FILTER (WHERE recorded ->> key <> value) AS given
        FROM jsonb_extract_path(whole.digests, 'payload') recorded,
             jsonb_each_text(coalesce(whole.digests -> 'spelt_out', recorded))) fields
    WHERE i.id = ANY (CAST(:ids AS bigint[]))"""


def _keep_traces(tx: Transaction, ids: list[int], file: int) -> None:
    tx.values(
        f"""WITH kept AS MATERIALIZED (
                SELECT *, oncebox.digest(jsonb_build_array(kind, tenant, traits)) AS digest
                FROM ({_TRACES}) each
            ), added AS (
                INSERT INTO oncebox.archived_shape (digest, kind, tenant, traits)
                SELECT DISTINCT ON (digest) digest, kind, tenant, traits FROM kept
                WHERE NOT EXISTS (SELECT FROM oncebox.archived_shape s WHERE s.digest = kept.digest)
                RETURNING id, digest
            ), new AS MATERIALIZED (SELECT jsonb_object_agg(digest::text, id) AS ids FROM added)
            INSERT INTO oncebox.archived_effect
            SELECT oncebox.archive_name(stem), id, began_at, finished_at, coalesce(
                       (SELECT s.id FROM oncebox.archived_shape s WHERE s.digest = kept.digest),
                       (new.ids -> digest::text)::integer),
                   file, suffix, digests, nullif(rest, '{{}}') FROM kept, new""",
        ids=id_array(ids),
        file=file,
    )


_OF_AN_EFFECT = ", ".join(
    f"{name} AS (DELETE FROM oncebox.{name} WHERE effect_id = ANY (CAST(:ids AS bigint[])))"
    for name in ("history", "handle", "term", "likeness", "spending", "observation")
)
# A call may hold its event's turn while it waits for the mark, so a locked turn is left.
_REMOVE = f"""WITH i AS (DELETE FROM oncebox.intent WHERE id = ANY (CAST(:ids AS bigint[])) RETURNING *),
    {_OF_AN_EFFECT},
    stops AS (DELETE FROM oncebox.stopped_call s USING i WHERE {_OWN_STOPS}),
    executions AS (DELETE FROM oncebox.execution s USING i WHERE {_OF_THE_EVENT}),
    turns AS (DELETE FROM oncebox.turn WHERE digest = ANY (ARRAY(
        SELECT digest FROM oncebox.turn WHERE digest = ANY (ARRAY(
            SELECT unnest(ARRAY[{_TURN}, oncebox.digest(
                jsonb_build_array('conversation', i.tenant, i.run -> 'conversation'))]) FROM i))
        FOR UPDATE SKIP LOCKED))),
    undos AS (UPDATE oncebox.undo_request s SET reason = NULL FROM i
              WHERE {_OF_THE_EVENT} AND reason IS NOT NULL),
    decisions AS (UPDATE oncebox.decision d SET run = NULL FROM i
                  WHERE (d.key, d.tenant) = (i.event_key, i.tenant)
                    AND i.id = ANY (d.effect_ids) AND d.run = i.run)
    DELETE FROM oncebox.effect WHERE id = ANY (CAST(:ids AS bigint[]))"""


def _move_notes(tx: Transaction, folder: Path, limits: _Limits) -> int:
    """Move the old notes of runs that have no effect left."""
    archive_files.lock(tx)
    _begin(tx)
    notes = tx.values(
        f"""DELETE FROM oncebox.run_note gone WHERE id = ANY (ARRAY(
                SELECT id FROM oncebox.run_note n WHERE at < :before AND is_counted AND NOT EXISTS (
                    SELECT FROM oncebox.history WHERE run_id = n.run_id AND run_tenant = n.tenant)
                ORDER BY id LIMIT {BATCH}))
            RETURNING (to_jsonb(gone) - 'id' || '{{"type": "note"}}')::text""",
        before=limits.before,
    )
    if notes:
        archive_files.add(tx, folder, map(str.encode, notes), 0)
    return len(notes)


def _sweep(tx: Transaction, limits: _Limits) -> None:
    """These tables have no index by effect, which spares every call. So each is read once in a run."""
    tx.allow(3600)
    is_gone = "NOT EXISTS (SELECT FROM oncebox.effect e WHERE e.id = coalesce(own.effect_id, {}))"
    run_id = "regexp_replace(own.run_id, '^\\x1f[^\\x1f]*\\x1f', '')"
    for table, condition in {
        # Without its id, a call that was answered as a loop could pass for a further one.
        "call_id": f"own.outcome <> 'duplicate' AND {is_gone.format('own.twins[1]')}",
        "guarded_call": is_gone.format("0"),
        "fact_turn": is_gone.format("0"),
        "keyless_call": "own.is_answered AND own.at < least(:before, now() - interval '1 day')",
        "archive_mark": "own.at < now() - interval '1 hour'",
        "run_tally": f"""to_timestamp(own.minute * 60) < :before
            AND NOT EXISTS (SELECT FROM oncebox.history h WHERE h.run_id = {run_id})
            AND NOT EXISTS (SELECT FROM oncebox.run_note n WHERE n.run_id = {run_id})""",
    }.items():
        tx.values(
            f"""DELETE FROM oncebox.{table} WHERE ctid IN (
                    SELECT ctid FROM oncebox.{table} own WHERE {condition} FOR UPDATE SKIP LOCKED)""",
            before=limits.before,
        )
