"""The stored catalog: its versions, its kinds, and whether each is paused."""

import json
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct
from pydantic import ValidationError

from oncebox.errors import CatalogError, InvalidInput, UnknownKind, suggest
from oncebox.shared.jsontext import dumps, loads
from oncebox.shared.limits import storable
from oncebox.shared.tenants import checked_tenant, kinds_in_scope
from oncebox.shared.transactions import Transaction
from oncebox_core.catalog.kind import StoredKind


class Published(Struct, frozen=True):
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
    return tx.maybe(
        str, "SELECT applied_at::text FROM oncebox.catalog ORDER BY version DESC LIMIT 1"
    )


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
    same = ("one_per", "may_differ", "limits", "several", "may_correct", "per_tenant")
    derived = ("followed_on", "most_effects", "has_dependants", "ordered_by")
    columns = {column: getattr(kind, column) for column in (*same, *derived)} | {
        "version": version,
        "has_subject": kind.subject is not None,
        "breaker": kind.breaker_name(name),
        "each_call": kind.means_each_call,
        "removed": False,
    }
    names = ", ".join(columns)
    given = f"{names} FROM jsonb_populate_record(NULL::oncebox.kind, CAST(:columns AS jsonb))"
    tx.values(
        f"""WITH stored AS (
                INSERT INTO oncebox.kind_version VALUES (
                    :name, :version, CAST(:definition AS json), make_interval(secs => :remembered_for)))
            INSERT INTO oncebox.kind (name, {names}) SELECT :name, {given}
            ON CONFLICT (name) DO UPDATE SET ({names}) = (SELECT {given})""",
        name=name,
        version=version,
        definition=dumps(definition),
        remembered_for=kind.keyed.remembered_for if kind.keyed else None,
        columns=dumps(columns),
    )


def stored_kind(tx: Transaction, kind: str, version: int | None) -> StoredKind:
    """With no version, it is the newest."""
    sql = """SELECT definition::text FROM oncebox.kind_version WHERE kind = :kind
             AND version = coalesce(:version, (SELECT version FROM oncebox.kind WHERE name = :kind))"""
    try:
        return _parsed(tx.value(sql, kind=kind, version=version))
    except ValidationError:
        raise CatalogError(
            f"The kind {kind} needs a newer Oncebox. Upgrade this process."
        ) from None


def newest_kind(tx: Transaction, kind: str) -> StoredKind:
    return stored_kind(tx, kind, None)


def newest_kinds(tx: Transaction) -> dict[str, StoredKind]:
    """Removed kinds are included, since their effects remain."""
    return {name: stored_kind(tx, name, row.version) for name, row in read_kinds(tx).items()}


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


def require_kind(tx: Transaction, kind: str) -> str:
    """Removed kinds count, since their effects remain."""
    known = f"SELECT name FROM oncebox.kind WHERE {kinds_in_scope(tx)}"
    if not tx.value(f"{known} AND name = :kind", kind=storable(kind)):
        names = tx.values(f"{known} ORDER BY name")
        sort = "per_tenant kind" if tx.tenants else "kind"
        raise UnknownKind(f"The catalog has no {sort} {storable(kind)}. {suggest(kind, names)}")
    return kind


class KindRow(Struct, frozen=True):
    name: str
    version: int
    one_per: list[str]
    most_effects: int
    removed: bool
    per_tenant: bool

    def first_key(self, key: str) -> str:
        """An effect's key without the number that all but the first of its event have."""
        return re.sub(r"#[0-9]+\Z", "", key) if self.most_effects > 1 else key


def read_kinds(tx: Transaction, names: Collection[str] | None = None) -> dict[str, KindRow]:
    """These kinds, or else all. Removed ones are included."""
    chosen = kinds_in_scope(tx) if names is None else "name = ANY (CAST(:names AS text[]))"
    rows = tx.objects(
        KindRow, f"SELECT * FROM oncebox.kind WHERE {chosen}", names=list(names or ())
    )
    return {row.name: row for row in rows}


def set_paused(tx: Transaction, kind: str, paused: bool, actor: str, reason: str | None) -> bool:
    """Returns whether that changed anything."""
    switched = tx.values(
        """WITH switched AS (
               UPDATE oncebox.kind SET paused_by = CASE WHEN :paused THEN :actor END,
                                       pause_reason = CASE WHEN :paused THEN :reason END
               WHERE name = :kind AND (paused_by IS NULL) = :paused RETURNING name)
           INSERT INTO oncebox.kind_history (kind, event, actor, reason)
           SELECT name, :event, :actor, :reason FROM switched RETURNING id""",
        kind=kind,
        paused=paused,
        event="paused" if paused else "resumed",
        actor=actor,
        reason=reason,
    )
    return bool(switched)


def set_tenant_paused(
    tx: Transaction, tenant: str, kind: str | None, paused: bool, actor: str, reason: str | None
) -> bool:
    """With no kind, it is for all of the tenant's kinds. Returns whether that changed anything."""
    switch = (
        """INSERT INTO oncebox.tenant_pause VALUES (:tenant, coalesce(:kind, ''), :actor, :reason)
           ON CONFLICT DO NOTHING"""
        if paused
        else "DELETE FROM oncebox.tenant_pause WHERE tenant = :tenant AND coalesce(kind = :kind, true)"
    )
    switched = tx.values(
        f"""WITH switched AS ({switch} RETURNING kind)
            INSERT INTO oncebox.kind_history (kind, tenant, event, actor, reason)
            SELECT nullif(kind, ''), :tenant, :event, :actor, :reason FROM switched RETURNING id""",
        tenant=tenant,
        kind=kind,
        event="paused" if paused else "resumed",
        actor=actor,
        reason=reason,
    )
    return bool(switched)


class Switch(Struct, frozen=True):
    event: str
    actor: str
    reason: str | None


def last_switch(tx: Transaction, kind: str | None, tenant: str) -> Switch | None:
    sql = """SELECT * FROM oncebox.kind_history
             WHERE kind IS NOT DISTINCT FROM :kind AND tenant = :tenant ORDER BY id DESC LIMIT 1"""
    return tx.object(Switch, sql, kind=kind, tenant=tenant)


def paused_kinds(tx: Transaction, tenant: str) -> list[str]:
    """An empty name among them stands for all of the tenant's kinds."""
    return tx.values("SELECT kind FROM oncebox.tenant_pause WHERE tenant = :tenant", tenant=tenant)


def require_limits(
    tx: Transaction, kinds: Sequence[str], tenants: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The kinds and tenants that a token or a grant is to be limited to."""
    known = [require_kind(tx, kind) for kind in kinds]
    for row in read_kinds(tx, known).values() if tenants else ():
        if not row.per_tenant:
            raise InvalidInput(f"{row.name} is not a per_tenant kind. Leave it or --tenant out.")
    return known, sorted({checked_tenant(tenant) or "" for tenant in tenants})


def any_per_tenant(tx: Transaction) -> bool:
    return bool(tx.value("SELECT EXISTS (SELECT FROM oncebox.kind WHERE per_tenant)"))


def read_servers(tx: Transaction) -> dict[str, dict[str, Any]]:
    sql = "SELECT coalesce(json_object_agg(name, definition), '{}')::text FROM oncebox.mcp_server"
    return dict(loads(tx.value(sql)))


def replace_servers(tx: Transaction, servers: dict[str, dict[str, Any]]) -> None:
    tx.values("DELETE FROM oncebox.mcp_server")
    sql = "INSERT INTO oncebox.mcp_server SELECT * FROM json_each(CAST(:servers AS json))"
    tx.values(sql, servers=dumps(servers))
