"""Tenants' names and keys, and transactions that are limited to some tenants."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from oncebox.errors import Forbidden, InvalidInput
from oncebox.shared.database import Database
from oncebox.shared.limits import checked_name
from oncebox.shared.models import Intent, Key
from oncebox.shared.transactions import Transaction

_TENANT = re.compile(r"(?!(undefined|null|None|NaN|\.+)\Z)[A-Za-z0-9._-]{1,64}")


def checked_tenant(given: Key | None) -> str | None:
    """None stands for no tenant, or for the one that the caller's token or grant fixes."""
    if given is None:
        return None
    if not _TENANT.fullmatch(tenant := checked_name("tenant", given)):
        raise InvalidInput(
            f"{tenant[:80]!a} is no tenant. Give the customer's own id, "
            "as 1 to 64 letters, digits or any of . _ -",
            {"tenant": "is not valid"},
        )
    return tenant


def tenants_key(tenant: str | None, key: str) -> str:
    """A key as `idempotency_key` holds it."""
    return f"{tenant}:{key}" if tenant else key


def without_tenant(intent: Intent) -> Intent:
    """A tenant's call of a kind that has no tenants. Its key becomes `@tenant:key`, which no other has."""
    if intent.tenant is None:
        return intent
    tenant, run = f"@{intent.tenant}", dict(intent.run or {})
    if conversation := run.get("conversation"):
        run["conversation"] = tenants_key(tenant, conversation)
    return replace(intent, key=tenants_key(tenant, str(intent.key)), run=run or None, tenant=None)


def plain_key(tenant: str | None, idempotency_key: str) -> str:
    return idempotency_key.removeprefix(tenants_key(tenant, ""))


def forbidden_tenant(tenant: str, allowed: Sequence[str]) -> Forbidden:
    """The error for a tenant that the caller may not use. It does not reveal whether that tenant exists."""
    listed = ", ".join(allowed[:10])
    return Forbidden(
        f"This token or grant is not for the tenant {tenant}. It is for {listed}. Case counts."
    )


# Limit a transaction to some tenants. Routes, pages, tools and commands all rely on this. Each query that
# finds rows by what a caller gave includes `in_scope`. The SQL functions and the public views read the same
# tenants from a setting. Once an effect is found, further queries go by its id.
class _ScopedDatabase(Database):
    def __init__(self, whole: Database, tenants: tuple[str, ...]) -> None:
        super().__init__(whole.engine)
        self.whole = whole
        self._tenants = tenants

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with self.whole.transaction() as tx:
            tx.tenants = self._tenants
            sql = "SELECT set_config('oncebox.tenants', CAST(:tenants AS text[])::text, true)"
            tx.values(sql, tenants=list(self._tenants))
            yield tx


def scoped_to(database: Database, tenants: Sequence[str] | None) -> Database:
    """The database limited to these tenants, or unlimited for None."""
    return database if tenants is None else _ScopedDatabase(unscoped(database), tuple(tenants))


def unscoped(database: Database) -> Database:
    """The database without its limit to tenants, for shared work whose results the caller never sees."""
    return database.whole if isinstance(database, _ScopedDatabase) else database


def in_scope(tx: Transaction, column: str = "tenant") -> str:
    """The SQL condition that a row belongs to one of the transaction's tenants."""
    if tx.tenants is None:
        return "true"
    return f"{column} <> '' AND {column} = ANY (current_setting('oncebox.tenants')::text[])"


def kinds_in_scope(tx: Transaction) -> str:
    """The SQL condition on `oncebox.kind`. Tenants see only the kinds that have tenants."""
    return "true" if tx.tenants is None else "per_tenant"


def the_tenant(tx: Transaction) -> str:
    """The one tenant whose key, run or conversation is meant. It is "" if the transaction has no scope."""
    if tx.tenants is not None and len(tx.tenants) != 1:
        raise InvalidInput(
            "Each tenant has its own keys, runs and conversations, so say whose this is: "
            "choose a tenant, or send the header X-Oncebox-Tenant."
        )
    return tx.tenants[0] if tx.tenants else ""


_MARK = "\x1f"


def scoped(tenant: str, name: str) -> str:
    """A name for a tenant's own breaker, limit or subject, which cannot collide with any other's.

    The view `effect_detail` spells a breaker's name in the same way.
    """
    if tenant:
        return f"{_MARK}{tenant}{_MARK}{name}"
    return _MARK + name if name.startswith(_MARK) else name


def tenant_and_name(scoped_name: str) -> tuple[str, str]:
    tenant, _, name = scoped_name.rpartition(_MARK)
    return tenant.removeprefix(_MARK), name
