"""The kinds that the outbox knows, and whether each is paused."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from oncebox._limits import storable
from oncebox._postgres.transactions import Transaction
from oncebox._tenants import checked_tenant
from oncebox.errors import InvalidInput, UnknownKind, suggest
from oncebox_core.store.access.confinement import kinds_in_scope


def require_kind(tx: Transaction, kind: str) -> str:
    """Removed kinds count, since their effects remain."""
    known = f"SELECT name FROM oncebox.kind WHERE {kinds_in_scope(tx)}"
    if not tx.value(f"{known} AND name = :kind", kind=storable(kind)):
        names = tx.values(f"{known} ORDER BY name")
        sort = "per_tenant kind" if tx.tenants else "kind"
        raise UnknownKind(f"The catalog has no {sort} {storable(kind)}. {suggest(kind, names)}")
    return kind


@dataclass(frozen=True, slots=True)
class KindRow:
    name: str
    version: int
    one_per: list[str]
    most_effects: int
    removed: bool
    per_tenant: bool

    def first_key(self, key: str) -> str:
        """An effect's key without the number that all but the first of its event have."""
        return re.sub(r"#[0-9]+\Z", "", key) if self.most_effects > 1 else key


def read(tx: Transaction, names: Collection[str] | None = None) -> dict[str, KindRow]:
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


@dataclass(frozen=True, slots=True)
class Switch:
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
    for row in read(tx, known).values() if tenants else ():
        if not row.per_tenant:
            raise InvalidInput(f"{row.name} is not a per_tenant kind. Leave it or --tenant out.")
    return known, sorted({checked_tenant(tenant) or "" for tenant in tenants})


def any_per_tenant(tx: Transaction) -> bool:
    return bool(tx.value("SELECT EXISTS (SELECT FROM oncebox.kind WHERE per_tenant)"))
