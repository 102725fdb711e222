"""Publish a catalog, and read back the definitions that it stored."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Db
from oncebox.errors import CatalogError
from oncebox_core.catalog.loading import Catalog
from oncebox_core.catalog.model.kind import StoredKind


@dataclass(frozen=True, slots=True)
class Applied:
    version: int
    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    @property
    def is_new(self) -> bool:
        return bool(self.added or self.changed or self.removed)


@dataclass(frozen=True, slots=True)
class _Stored:
    name: str
    removed: bool
    one_per: list[str]
    definition: str


def apply(db: Db, catalog: Catalog, actor: str) -> Applied:
    """Store the catalog as a new version, unless it says what the newest says."""
    db.values("LOCK TABLE oncebox.catalog IN EXCLUSIVE MODE")
    newest: int = db.value("SELECT coalesce(max(version), 0) FROM oncebox.catalog")
    stored = {
        kind.name: kind
        for kind in db.objects(
            _Stored,
            """SELECT k.name, k.removed, k.one_per, v.definition::text
               FROM oncebox.kind k
               JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)""",
        )
    }
    live = {name: kind.definition for name, kind in stored.items() if not kind.removed}
    wanted = catalog.definitions
    applied = Applied(
        newest + 1,
        added=[name for name in wanted if name not in live],
        changed=[name for name in wanted if name in live and live[name] != dumps(wanted[name])],
        removed=[name for name in live if name not in wanted],
    )
    if not applied.is_new:
        return Applied(newest)
    db.values(
        "INSERT INTO oncebox.catalog (version, document, applied_by) "
        "VALUES (:version, CAST(:document AS json), :actor)",
        version=applied.version,
        document=dumps(catalog.document),
        actor=actor,
    )
    for name in applied.added + applied.changed:
        if name in stored and stored[name].one_per != wanted[name].get("one_per", []):
            _require_no_effects(db, name)
        _store_kind(db, name, applied.version, wanted[name])
    for name in applied.removed:
        db.values("UPDATE oncebox.kind SET removed = true WHERE name = :name", name=name)
    wake_held(db, applied.added + applied.changed)
    return applied


def _require_no_effects(db: Db, kind: str) -> None:
    # Waits for transactions that are recording under the old rule.
    db.values("SET LOCAL lock_timeout = '5s'")
    db.values("LOCK TABLE oncebox.intent IN SHARE MODE")
    db.values("SELECT name FROM oncebox.kind WHERE name = :kind FOR UPDATE", kind=kind)
    if db.value("SELECT EXISTS (SELECT FROM oncebox.intent WHERE kind = :kind)", kind=kind):
        raise CatalogError(
            f"one_per of {kind} cannot change, because the kind has effects: a repeat of one "
            "would get a new key and run again. Add a kind under a new name instead."
        )


def _store_kind(db: Db, name: str, version: int, definition: dict[str, Any]) -> None:
    """What SQL needs to know of a definition goes in columns of its own."""
    kind = _parsed(dumps(definition))
    db.values(
        """WITH stored AS (
               INSERT INTO oncebox.kind_version VALUES (
                   :name, :version, CAST(:definition AS json), make_interval(secs => :remembered_for)))
           INSERT INTO oncebox.kind
               (name, version, one_per, may_differ, followed_on, has_subject, limits, breaker)
           VALUES (:name, :version, CAST(:one_per AS text[]), CAST(:may_differ AS text[]),
                   CAST(:followed_on AS text[]), :has_subject, CAST(:limits AS text[]), :breaker)
           ON CONFLICT (name) DO UPDATE
           SET (version, one_per, may_differ, followed_on, has_subject, limits, breaker, removed)
               = (excluded.version, excluded.one_per, excluded.may_differ, excluded.followed_on,
                  excluded.has_subject, excluded.limits, excluded.breaker, false)""",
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
    )


def wake_held(db: Db, kinds: list[str]) -> None:
    """Have held effects looked at now, since what held them may be mended."""
    db.values(
        """UPDATE oncebox.effect SET due_at = clock_timestamp()
           WHERE id IN (
               SELECT id FROM oncebox.effect
               WHERE kind = ANY (CAST(:kinds AS text[])) AND state = 'waiting'
                 AND finished_at IS NULL AND due_at > now()
               FOR NO KEY UPDATE SKIP LOCKED)""",
        kinds=kinds,
    )


def stored_kind(db: Db, kind: str, version: int) -> StoredKind:
    """Raises pydantic's `ValidationError` for a definition that only a newer release can read."""
    sql = "SELECT definition::text FROM oncebox.kind_version WHERE kind = :kind AND version = :version"
    return _parsed(db.value(sql, kind=kind, version=version))


def newest_kind(db: Db, kind: str) -> StoredKind:
    return stored_kind(
        db, kind, db.value("SELECT version FROM oncebox.kind WHERE name = :kind", kind=kind)
    )


def newest_definitions(db: Db) -> dict[str, dict[str, Any]]:
    """As they were written, of the kinds that the catalog has."""
    found = db.value(
        """SELECT coalesce(json_object_agg(k.name, v.definition), '{}')::text FROM oncebox.kind k
           JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version) WHERE NOT k.removed"""
    )
    return dict(json.loads(found))


@lru_cache(maxsize=256)
def _parsed(definition: str) -> StoredKind:
    return StoredKind.model_validate(json.loads(definition))
