"""The stored versions of the catalog, and of each kind's definition."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import ValidationError

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox.errors import CatalogError
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_core.store.access.confinement import kinds_in_scope


@dataclass(frozen=True, slots=True)
class Published:
    name: str
    removed: bool
    one_per: list[str]
    per_tenant: bool
    definition: str


def lock_newest(tx: Transaction) -> int:
    """Returns the newest version, or 0. No other can be stored until this transaction ends."""
    tx.values("LOCK TABLE oncebox.catalog IN EXCLUSIVE MODE")
    return newest_version(tx)


def published(tx: Transaction) -> dict[str, Published]:
    kinds = tx.objects(
        Published,
        """SELECT k.name, k.removed, k.one_per, k.per_tenant, v.definition::text FROM oncebox.kind k
           JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)""",
    )
    return {kind.name: kind for kind in kinds}


def newest_version(tx: Transaction) -> int:
    return int(tx.value("SELECT coalesce(max(version), 0) FROM oncebox.catalog"))


def newest_stamp(tx: Transaction) -> str | None:
    """Unlike a version number, this is not used again by a database that has gone back in time."""
    stamp: str | None = tx.value(
        "SELECT applied_at::text FROM oncebox.catalog ORDER BY version DESC LIMIT 1"
    )
    return stamp


def newest_document(tx: Transaction) -> dict[str, Any]:
    found = tx.value("SELECT document::text FROM oncebox.catalog ORDER BY version DESC LIMIT 1")
    return dict(json.loads(found or "{}"))


def store_document(tx: Transaction, version: int, document: dict[str, Any], actor: str) -> None:
    tx.values(
        "INSERT INTO oncebox.catalog (version, document, applied_by) "
        "VALUES (:version, CAST(:document AS json), :actor)",
        version=version,
        document=dumps(document),
        actor=actor,
    )


def mark_removed(tx: Transaction, kinds: list[str]) -> None:
    sql = "UPDATE oncebox.kind SET removed = true WHERE name = ANY (CAST(:kinds AS text[]))"
    tx.values(sql, kinds=kinds)


def mark_follow_ups(tx: Transaction) -> None:
    """Note which kinds another kind's `undo`, `notify` or `ask` names."""
    kinds = (_parsed(each.definition) for each in published(tx).values() if not each.removed)
    named = {name for kind in kinds for name in kind.follow_up_kinds}
    tx.values(
        """UPDATE oncebox.kind SET is_follow_up = NOT is_follow_up
           WHERE is_follow_up <> (name = ANY (CAST(:named AS text[])))""",
        named=list(named),
    )


def own_namespace(tx: Transaction) -> str:
    """It is empty for a database that had a catalog before databases made their own."""
    return str(tx.value("SELECT namespace FROM oncebox.installation"))


def has_effects(tx: Transaction, kind: str) -> bool:
    sql = """SELECT true FROM oncebox.intent WHERE kind COLLATE "C" = :kind ORDER BY id LIMIT 1"""
    return bool(tx.value(sql, kind=kind))


def lock_and_find_effects(tx: Transaction, kind: str) -> bool:
    """Whether the kind has effects. It waits for open transactions that record, and bars new ones."""
    tx.values("SET LOCAL lock_timeout = '5s'")
    tx.values("LOCK TABLE oncebox.intent IN SHARE MODE")
    tx.values("SELECT name FROM oncebox.kind WHERE name = :kind FOR UPDATE", kind=kind)
    return has_effects(tx, kind)


def store_kind(tx: Transaction, name: str, version: int, definition: dict[str, Any]) -> None:
    """What SQL needs to know of a definition goes in columns of its own."""
    kind = _parsed(dumps(definition))
    tx.values(
        """WITH stored AS (
               INSERT INTO oncebox.kind_version VALUES (
                   :name, :version, CAST(:definition AS json), make_interval(secs => :remembered_for)))
           INSERT INTO oncebox.kind
               (name, version, one_per, may_differ, followed_on, has_subject, limits, breaker,
                several, may_correct, per_tenant, most_effects, each_call, has_dependants, ordered_by)
           VALUES (:name, :version, CAST(:one_per AS text[]), CAST(:may_differ AS text[]),
                   CAST(:followed_on AS text[]), :has_subject, CAST(:limits AS text[]), :breaker,
                   :several, :may_correct, :per_tenant, :most_effects, :each_call, :has_dependants,
                   CAST(:ordered_by AS text[]))
           ON CONFLICT (name) DO UPDATE
           SET (version, one_per, may_differ, followed_on, has_subject, limits, breaker, several,
                may_correct, per_tenant, most_effects, each_call, has_dependants, ordered_by, removed)
               = (excluded.version, excluded.one_per, excluded.may_differ, excluded.followed_on,
                  excluded.has_subject, excluded.limits, excluded.breaker, excluded.several,
                  excluded.may_correct, excluded.per_tenant, excluded.most_effects,
                  excluded.each_call, excluded.has_dependants, excluded.ordered_by, false)""",
        name=name,
        version=version,
        definition=dumps(definition),
        remembered_for=kind.keyed.remembered_for if kind.keyed else None,
        one_per=kind.one_per,
        may_differ=kind.may_differ,
        followed_on=[str(state) for state in kind.followed_on],
        has_subject=kind.subject is not None,
        limits=kind.limits,
        breaker=kind.breaker_name(name),
        several=kind.several,
        may_correct=kind.may_correct,
        per_tenant=kind.per_tenant,
        most_effects=kind.most_effects,
        each_call=kind.means_each_call,
        has_dependants=kind.has_dependants,
        ordered_by=kind.ordered_by,
    )


class UnreadableKind(CatalogError):
    """The definition has a key that only a newer release knows."""


def stored_kind(tx: Transaction, kind: str, version: int) -> StoredKind:
    sql = "SELECT definition::text FROM oncebox.kind_version WHERE kind = :kind AND version = :version"
    try:
        return _parsed(tx.value(sql, kind=kind, version=version))
    except ValidationError:
        raise UnreadableKind(
            f"Version {version} of {kind} needs a newer Oncebox. Upgrade the dispatchers and the service."
        ) from None


def newest_kind(tx: Transaction, kind: str) -> StoredKind:
    return stored_kind(
        tx, kind, tx.value("SELECT version FROM oncebox.kind WHERE name = :kind", kind=kind)
    )


def newest_definitions(tx: Transaction) -> dict[str, dict[str, Any]]:
    """Returns the unparsed definition of each kind that the newest catalog has."""
    found = tx.value(
        f"""SELECT coalesce(json_object_agg(k.name, v.definition), '{{}}')::text FROM oncebox.kind k
            JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)
            WHERE NOT k.removed AND {kinds_in_scope(tx)}"""
    )
    return dict(json.loads(found))


@lru_cache(maxsize=256)
def _parsed(definition: str) -> StoredKind:
    return StoredKind.model_validate(json.loads(definition))
