"""The stored catalog: its versions, its kinds and its MCP servers."""

import json
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct
from pydantic import ValidationError

from oncebox.errors import CatalogError, InvalidInput, UnknownKind, suggest
from oncebox.shared.jsontext import differing, dumps, loads
from oncebox.shared.limits import storable
from oncebox.shared.tenants import checked_tenant, kinds_in_scope
from oncebox.shared.transactions import Transaction
from oncebox_core.catalog import check
from oncebox_core.catalog.document import Misplaced, Problem
from oncebox_core.catalog.kind import StoredKind, is_in_place
from oncebox_core.catalog.loading import Catalog, Definitions, validation_problems


class Published(Struct, frozen=True):
    name: str
    removed: bool
    one_per: list[str]
    per_tenant: bool
    definition: str
    in_place: bool
    # This is what the catalog says of it. A kind that only a guard has declared has none.
    entry: str | None


def lock_newest(tx: Transaction) -> int:
    """Returns the newest version, or 0. No other can be stored until this transaction ends."""
    tx.values("LOCK TABLE oncebox.catalog IN EXCLUSIVE MODE")
    return newest_version(tx)


def published(tx: Transaction) -> dict[str, Published]:
    kinds = tx.objects(
        Published,
        """SELECT k.name, k.removed, k.one_per, k.per_tenant, k.in_place, v.definition::text,
                  CASE WHEN k.in_place THEN p.entry WHEN NOT k.removed THEN v.definition END::text AS entry
           FROM oncebox.kind k JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)
           LEFT JOIN oncebox.in_place_kind p ON p.name = k.name""",
    )
    return {kind.name: kind for kind in kinds}


def with_declared(tx: Transaction, entries: Definitions, servers: Definitions) -> Definitions:
    """The kinds under a catalog with these entries and servers, with what guards have declared."""
    merged = tx.value(
        """SELECT coalesce(json_object_agg(coalesce(key, name), oncebox.with_declared(
               value, declared, CAST(:servers AS json) -> (declared -> 'tool' ->> 'server'))), '{}')::text
           FROM json_each(CAST(:entries AS json)) FULL JOIN oncebox.in_place_kind ON name = key
           WHERE value IS NOT NULL OR declared IS NOT NULL""",
        servers=dumps(servers),
        entries=dumps({name: entry for name, entry in entries.items() if is_in_place(entry)}),
    )
    return dict(json.loads(merged)) | {n: e for n, e in entries.items() if not is_in_place(e)}


def newest_version(tx: Transaction) -> int:
    return int(tx.value("SELECT coalesce(max(version), 0) FROM oncebox.catalog"))


def newest_stamp(tx: Transaction) -> str | None:
    """When the newest catalog was applied. Unlike a version number, a failover cannot reuse this."""
    return tx.maybe(
        str, "SELECT applied_at::text FROM oncebox.catalog ORDER BY version DESC LIMIT 1"
    )


def newest_document(tx: Transaction) -> dict[str, Any]:
    found = tx.value("SELECT document::text FROM oncebox.catalog ORDER BY version DESC LIMIT 1")
    return dict(json.loads(found or "{}"))


_STORE_IN_PLACE = "SELECT oncebox.store_in_place(:name, :version)::text"


def store_version(
    tx: Transaction, version: int, catalog: Catalog, changed: dict[str, dict[str, Any]], actor: str
) -> None:
    """`changed` has the definitions that are new in this version. A kind that it lacks is marked removed."""
    sql = """INSERT INTO oncebox.catalog (version, document, applied_by)
             VALUES (:version, CAST(:document AS json), :actor)"""
    tx.values(sql, version=version, document=dumps(catalog.document), actor=actor)
    servers = list(differing(read_servers(tx), catalog.servers))
    tx.values("DELETE FROM oncebox.mcp_server")
    sql = "INSERT INTO oncebox.mcp_server SELECT * FROM json_each(CAST(:servers AS json))"
    tx.values(sql, servers=dumps(catalog.servers))
    for name, definition in changed.items():
        _store_kind(tx, name, version, definition)
    # A kind that leaves the catalog goes on as its guard has declared it.
    sql = """UPDATE oncebox.in_place_kind SET entry = NULL
             WHERE entry IS NOT NULL AND name <> ALL (CAST(:live AS text[])) RETURNING name"""
    dropped = tx.values(sql, live=list(catalog.definitions))
    declared = tx.values("SELECT name FROM oncebox.in_place_kind WHERE declared IS NOT NULL")
    sql = """SELECT name FROM oncebox.in_place_kind
             WHERE declared -> 'tool' ->> 'server' = ANY (CAST(:names AS text[]))"""
    for name in {*dropped, *tx.values(sql, names=servers)} & {*declared}:
        tx.values(_STORE_IN_PLACE, name=name, version=version)
    kinds = (_parsed(dumps(definition)) for definition in catalog.definitions.values())
    flags = "(name <> ALL (CAST(:live AS text[])), name = ANY (CAST(:follow_ups AS text[])))"
    tx.values(
        f"UPDATE oncebox.kind SET (removed, is_follow_up) = {flags} WHERE (removed, is_follow_up) <> {flags}",
        live=[*catalog.definitions, *declared],
        follow_ups=[name for kind in kinds for name in kind.follow_up_kinds],
    )


def own_namespace(tx: Transaction) -> str:
    """The database's own namespace for provider keys. One that 0.1.0 created has an empty one."""
    return str(tx.value("SELECT namespace FROM oncebox.installation"))


def has_effects(tx: Transaction, kind: str) -> bool:
    sql = """SELECT (SELECT true FROM oncebox.intent WHERE kind COLLATE "C" = :kind ORDER BY id LIMIT 1)
                    OR EXISTS (SELECT FROM oncebox.archived_shape WHERE kind = :kind)"""
    return bool(tx.value(sql, kind=kind))


def lock_and_find_effects(tx: Transaction, kind: str) -> bool:
    """Whether the kind has effects. It waits for open transactions that record, and bars new ones."""
    tx.values("SET LOCAL lock_timeout = '5s'")
    tx.values("LOCK TABLE oncebox.intent IN SHARE MODE")
    tx.values("SELECT name FROM oncebox.kind WHERE name = :kind FOR UPDATE", kind=kind)
    return has_effects(tx, kind)


def _store_kind(tx: Transaction, name: str, version: int, definition: dict[str, Any]) -> None:
    """What SQL needs to know of a definition goes in columns of its own."""
    kind = _parsed(dumps(definition))
    same = ("one_per", "may_differ", "limits", "several", "may_correct", "per_tenant")
    derived = ("followed_on", "most_effects", "has_dependants", "ordered_by")
    columns = {column: getattr(kind, column) for column in (*same, *derived)} | {
        "version": version,
        "has_subject": kind.subject is not None,
        "breaker": kind.breaker_name(name),
        "each_call": kind.means_each_call,
        **dict.fromkeys(("removed", "in_place", "is_gated", "observe"), False),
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
    if not kind.in_place:
        tx.values("DELETE FROM oncebox.in_place_kind WHERE name = :name", name=name)
        return
    sql = """INSERT INTO oncebox.in_place_kind VALUES (:name, CAST(:entry AS json))
             ON CONFLICT (name) DO UPDATE SET entry = excluded.entry"""
    tx.values(sql, name=name, entry=dumps(definition))
    tx.values(_STORE_IN_PLACE, name=name, version=version)


def stored_kind(tx: Transaction, kind: str, version: int | None) -> StoredKind:
    """One stored version of a kind, or the newest if `version` is None."""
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
    return parse_kind(json.loads(definition))


_DECLARED_RULES = frozenset({"checks", "policy", "budgets", "similar", "subject"})


def parse_kind(definition: dict[str, Any]) -> StoredKind:
    """No `check` has seen what a guard declares, and one guard's mistake must not stop a dispatcher."""
    if not (declared := {*definition.get("declared", ())}):
        return StoredKind.model_validate(definition)
    problems: list[Problem]
    try:
        problems = list(check.review(kind := StoredKind.model_validate(definition)))
    except Misplaced as error:
        problems, kind = error.problems, None
    except ValidationError as error:
        problems, kind = list(validation_problems(error)), None
    if (
        kind is None
        and "schema" in declared
        and any(each.place[:1] == ("schema",) for each in problems)
    ):
        return parse_kind(definition | {"schema": {"type": "object"}})
    rules = declared & _DECLARED_RULES
    if not (own := [each for each in problems if each.place and each.place[0] in rules]):
        return kind or StoredKind.model_validate(definition)
    fault = (
        f"Its guard's {'.'.join(map(str, own[0].place))} is wrong. {own[0].message} Mend the guard."
    )
    return StoredKind.model_validate(
        {n: v for n, v in definition.items() if n not in rules} | {"fault": fault}
    )


def kinds_of_server(tx: Transaction, server: str) -> tuple[str, ...]:
    """Those that a gateway has run for it, and those that dispatchers send to it."""
    kinds = tx.values(
        "SELECT name FROM oncebox.kinds WHERE server = :server ORDER BY 1", server=server
    )
    if not kinds:
        known = tx.values("SELECT DISTINCT server FROM oncebox.kinds WHERE server IS NOT NULL")
        raise UnknownKind(
            f"No kind belongs to an MCP server named {server}. {suggest(server, known)}"
        )
    return tuple(kinds)


def require_kind(tx: Transaction, kind: str) -> str:
    """Raise unless the kind is known. A removed kind is still known, since its effects remain."""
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
