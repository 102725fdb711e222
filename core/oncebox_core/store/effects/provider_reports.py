"""The names under which providers report on effects, and the reports that have settled nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, decode, id_array
from oncebox_core.store.access.confinement import in_scope

KEPT_DAYS = 7
_ADD = """INSERT INTO oncebox.handle (effect_id, generation, digest, since)
          SELECT e.id, {generation}, oncebox.handle_of(e.kind, e.tenant, {name}), {since}"""
_ADD_KEYS = _ADD.format(
    generation="e.generation",
    name="'key', e.provider_key",
    since="coalesce(e.doubt_since, e.state_since)",
)


@dataclass(frozen=True, slots=True)
class Naming:
    """The provider has given a reference to what was first sent at `since`."""

    id: int
    generation: int
    reference: str
    since: datetime


def add_keys(tx: Transaction, ids: list[int]) -> None:
    """These have just been claimed, or are taken to have been."""
    if ids:
        tx.values(
            f"""{_ADD_KEYS} FROM oncebox.effect e
                WHERE e.id = ANY (CAST(:ids AS bigint[])) AND e.provider_key IS NOT NULL
                ON CONFLICT DO NOTHING""",
            ids=id_array(ids),
        )


def add_keys_of_unsettled(tx: Transaction, kind: str) -> None:
    """Take in the effects that were sent before the kind took reports."""
    tx.values(
        f"""{_ADD_KEYS} FROM oncebox.effect e
            WHERE e.kind = :kind AND e.finished_at IS NULL AND e.provider_key IS NOT NULL
            ON CONFLICT DO NOTHING""",
        kind=kind,
    )


def add_references(tx: Transaction, namings: list[Naming]) -> None:
    """Any report that came ahead of one of these is then applied."""
    if not namings:
        return
    add = _ADD.format(generation="n.generation", name="'reference', n.reference", since="n.since")
    tx.values(
        f"""WITH n AS (
                SELECT * FROM jsonb_to_recordset(CAST(:namings AS jsonb))
                    AS n (id bigint, generation integer, reference text, since timestamptz)
            ), searched AS (
                INSERT INTO oncebox.term SELECT oncebox.term_of(to_jsonb(reference)), n.id
                FROM n JOIN oncebox.intent i ON i.id = n.id AND i.digests IS NULL ON CONFLICT DO NOTHING)
            {add} FROM n JOIN oncebox.effect e ON e.id = n.id ON CONFLICT DO NOTHING""",
        namings=dumps(namings),
    )
    names = [each.reference for each in namings]
    _apply(tx, "reference = ANY (CAST(:names AS text[])) AND flag IS NULL", names=names)


def apply_due(tx: Transaction, limit: int) -> int:
    """Look again at reports that were kept, and return how many."""
    return _apply(tx, "look_at <= statement_timestamp() ORDER BY look_at LIMIT :limit", limit=limit)


def _apply(tx: Transaction, which: str, **params: Any) -> int:
    sql = f"""WITH due AS MATERIALIZED (SELECT r FROM oncebox.report r WHERE {which} FOR UPDATE SKIP LOCKED)
              SELECT (oncebox.apply_report(r, false)).outcome FROM due"""
    return len(tx.values(sql, **params))


def drop_old(tx: Transaction, limit: int) -> int:
    sql = f"""DELETE FROM oncebox.report WHERE digest = ANY (ARRAY(
                  SELECT digest FROM oncebox.report WHERE at < now() - interval '{KEPT_DAYS} days'
                  ORDER BY at LIMIT :limit FOR UPDATE SKIP LOCKED)) RETURNING 1"""
    return len(tx.values(sql, limit=limit))


def drop_naming(tx: Transaction, tenant: str, name: str) -> bool:
    sql = "DELETE FROM oncebox.report WHERE tenant = :tenant AND :name IN (reference, provider_key) RETURNING 1"
    return bool(tx.values(sql, tenant=tenant, name=name))


def drop_holding(tx: Transaction, text: str) -> int:
    sql = f"""DELETE FROM oncebox.report WHERE {in_scope(tx)}
              AND strpos(lower(concat_ws(' ', reference, provider_key, reason, result)), lower(:text)) > 0
             RETURNING 1"""
    return len(tx.values(sql, text=text))


def drop_of_tenant(tx: Transaction, tenant: str) -> None:
    tx.values("DELETE FROM oncebox.report WHERE tenant = :tenant", tenant=tenant)


@dataclass(frozen=True, slots=True)
class Unapplied:
    """Without a `flag`, it fits no effect so far."""

    at: datetime
    kind: str
    tenant: str | None
    reference: str | None
    provider_key: str | None
    outcome: str
    reason: str | None
    actor: str
    flag: str | None
    effect_id: int | None


_OF_KINDS = "coalesce(kind = ANY (CAST(:kinds AS text[])), true)"


def unapplied(tx: Transaction, kinds: Sequence[str] | None, limit: int) -> list[Unapplied]:
    """The flagged ones come first, and among each sort the newest."""
    return tx.objects(
        Unapplied,
        f"""SELECT at, kind, nullif(tenant, '') AS tenant, reference, provider_key, outcome, reason,
                   actor, flag, effect_id
            FROM oncebox.report WHERE {_OF_KINDS} AND {in_scope(tx)}
            ORDER BY flag IS NULL, at DESC LIMIT :limit""",
        kinds=kinds and list(kinds),
        limit=limit,
    )


def flagged_by_kind(
    tx: Transaction, kinds: Sequence[str] | None, since: datetime
) -> dict[str, int]:
    found = tx.value(
        f"""SELECT coalesce(json_object_agg(kind, count), '{{}}')::text FROM (
                SELECT kind, count(*) FROM oncebox.report
                WHERE flag IS NOT NULL AND at >= :since AND {_OF_KINDS} AND {in_scope(tx)}
                GROUP BY kind) flagged""",
        kinds=kinds and list(kinds),
        since=since,
    )
    return decode(dict[str, int], found)
