"""Confine a transaction to some tenants. Routes, pages, tools and commands all rely on this alone.

Each table that a query names is swapped for a view of the tenants' own rows, and a table that has
no such view is refused. So a new query cannot forget the tenant. The SQL functions read the same
setting as the views do.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox._tenants import forbidden_tenant
from oncebox.errors import Forbidden, InvalidInput

_VIEWS = {
    name: f"own_{name}"
    for name in """intent effect effect_detail history decision run_note spending likeness loose_end
        breaker undo_request tenant_pause kind kind_history tally report term lost_claim lost_event
        stopped_call""".split()  # noqa: SIM905
}
_VIEWS["effects"] = "own_effect_detail"
# These hold nothing of any tenant, or mind the setting themselves.
_VIEWS |= {name: name for name in ("kinds", "kind_version", "dispatcher", "term_cursor", "rewind")}
# A name before a bracket is a function's, and one after a quote or a colon is not being read.
_RELATION = re.compile(r"(?<![':])\boncebox\.(\w+)\b(?!\()")


@lru_cache(maxsize=1024)
def _confined(sql: str) -> str:
    def view_of(relation: re.Match[str]) -> str:
        if relation[1] not in _VIEWS:
            raise Forbidden("This concerns every tenant, so it cannot be done for one of them.")
        return f"oncebox.{_VIEWS[relation[1]]}"

    return _RELATION.sub(view_of, sql)


class _ConfinedTransaction(Transaction):
    def __init__(self, whole: Transaction, tenants: tuple[str, ...]) -> None:
        self.tenants = tenants
        self.whole = whole
        sql = "SELECT set_config('oncebox.tenants', CAST(:tenants AS text[])::text, true)"
        whole.values(sql, tenants=list(tenants))

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        return self.whole.values(_confined(sql), **params)

    def commits_each_statement(self) -> bool:
        return self.whole.commits_each_statement()

    def nudge_after_commit(self, kinds: Iterable[str]) -> None:
        self.whole.nudge_after_commit(kinds)

    def allow(self, seconds: float) -> None:
        self.whole.allow(seconds)


class _ConfinedDatabase(Database):
    def __init__(self, whole: Database, tenants: tuple[str, ...]) -> None:
        super().__init__(whole.engine)
        self.whole = whole
        self._tenants = tenants

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with self.whole.transaction() as tx:
            yield _ConfinedTransaction(tx, self._tenants)


def confine(database: Database, tenants: Sequence[str] | None) -> Database:
    """With None, it is the database as it is."""
    return database if tenants is None else _ConfinedDatabase(whole(database), tuple(tenants))


def confine_transaction(tx: Transaction, tenant: str) -> Transaction:
    """From here on, the SQL functions treat the given transaction as this tenant's too."""
    if tx.tenants is not None and tenant not in tx.tenants:
        raise forbidden_tenant(tenant, tx.tenants)
    return _ConfinedTransaction(tx.whole if isinstance(tx, _ConfinedTransaction) else tx, (tenant,))


def whole(database: Database) -> Database:
    """For work that is everyone's, and shows its caller nothing."""
    return database.whole if isinstance(database, _ConfinedDatabase) else database


def the_tenant(tx: Transaction) -> str:
    """Whose key, run or conversation is meant. Unconfined, it is one that has no tenant."""
    if tx.tenants is not None and len(tx.tenants) != 1:
        raise InvalidInput(
            "Each tenant has its own keys, runs and conversations, so say whose this is: "
            "choose a tenant, or send the header X-Oncebox-Tenant."
        )
    return tx.tenants[0] if tx.tenants else ""
