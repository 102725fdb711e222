"""Limit a transaction to some tenants. Routes, pages, tools and commands all rely on this.

Each query that finds rows by what a caller gave includes `in_scope`. The SQL functions and the public
views read the same tenants from a setting. Once an effect is found, further queries go by its id.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput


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
    """With None, it is the database as it is."""
    return database if tenants is None else _ScopedDatabase(unscoped(database), tuple(tenants))


def unscoped(database: Database) -> Database:
    """For work that is everyone's, and shows its caller nothing."""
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
    """Whose key, run or conversation is meant. With no scope, it is one that has no tenant."""
    if tx.tenants is not None and len(tx.tenants) != 1:
        raise InvalidInput(
            "Each tenant has its own keys, runs and conversations, so say whose this is: "
            "choose a tenant, or send the header X-Oncebox-Tenant."
        )
    return tx.tenants[0] if tx.tenants else ""
