"""Let a database role record and read kinds, with no right on any table."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from oncebox._limits import checked_name
from oncebox._postgres.transactions import Transaction
from oncebox.errors import NotFound
from oncebox_core.store.kinds import require_limits


@dataclass(frozen=True, slots=True)
class Grant:
    """None stands for every kind, or for every tenant and none."""

    kind: str | None
    tenant: str | None
    settles: bool


def grant(
    tx: Transaction,
    role: str,
    kinds: Sequence[str] = (),
    tenants: Sequence[str] = (),
    *,
    settles: bool = False,
) -> None:
    """With no kinds, the grant covers every kind, now and later. Likewise with no tenants."""
    tx.values("SELECT oncebox.admit(CAST(:role AS regrole))::text", role=_quoted_role(tx, role))
    known, limited_to = require_limits(tx, kinds, tenants)
    for kind, tenant in product(known or (None,), limited_to or (None,)):
        tx.values(
            """INSERT INTO oncebox.role_grant AS given VALUES (:role, :kind, :tenant, :settles)
               ON CONFLICT (role, coalesce(kind, ''), coalesce(tenant, ''))
               DO UPDATE SET settles = given.settles OR excluded.settles""",
            settles=settles,
            role=role,
            kind=kind,
            tenant=tenant,
        )


def revoke(
    tx: Transaction,
    role: str,
    kinds: Sequence[str] = (),
    tenants: Sequence[str] = (),
    *,
    only_settling: bool = False,
) -> None:
    """With no kinds and no tenants, every grant of the role goes."""
    if not grants_of(tx, role):  # A role that has been dropped may still have grants.
        _quoted_role(tx, role)
    known, limited_to = require_limits(tx, kinds, tenants)
    change = (
        "UPDATE oncebox.role_grant SET settles = false"
        if only_settling
        else "DELETE FROM oncebox.role_grant"
    )
    tx.values(
        f"""{change} WHERE role = :role
            AND (CAST(:kinds AS text[]) = '{{}}' OR kind = ANY (CAST(:kinds AS text[])))
            AND (CAST(:tenants AS text[]) = '{{}}' OR tenant = ANY (CAST(:tenants AS text[])))""",
        role=role,
        kinds=known,
        tenants=limited_to,
    )


def grants_of(tx: Transaction, role: str) -> list[Grant]:
    sql = "SELECT * FROM oncebox.role_grant WHERE role = :role ORDER BY tenant NULLS FIRST, kind"
    return tx.objects(Grant, sql, role=checked_name("role", role))


def roles_of_tenant(tx: Transaction, tenant: str) -> list[str]:
    sql = "SELECT DISTINCT role::text FROM oncebox.role_grant WHERE tenant = :tenant ORDER BY 1"
    return tx.values(sql, tenant=tenant)


def can_bypass(tx: Transaction, role: str) -> bool:
    """Whether the role can write to the outbox's tables by some other right."""
    return bool(
        tx.value(
            """SELECT bool_or(has_table_privilege(:role, oid, 'INSERT, UPDATE, DELETE'))
               FROM pg_class WHERE relnamespace = 'oncebox'::regnamespace AND relkind = 'r'""",
            role=role,
        )
    )


def _quoted_role(tx: Transaction, role: str) -> str:
    quoted: str | None = tx.value(
        "SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = :role",
        role=checked_name("role", role),
    )
    if quoted is None:
        raise NotFound(f"The database has no role {role}. Create it first, with CREATE ROLE.")
    return quoted
