"""A `Transaction` for each database driver."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy import Connection, TextClause, event, text
from sqlalchemy.pool import ConnectionPoolEntry

from oncebox._postgres import nudge
from oncebox._postgres.bridge import await_from_bridge
from oncebox._postgres.deadlines import set_patience
from oncebox._postgres.transactions import Hot, Transaction, numbered, percent_style
from oncebox.errors import InvalidInput

# A pooled connection has this mark if no pooler stands between it and the server.
IS_DIRECT = "oncebox_is_direct"
_TO_NUDGE = "oncebox_kinds_to_nudge"
_SUSPECT_PLAN_SECONDS = 0.1


@lru_cache(maxsize=1024)
def _clause(sql: str) -> TextClause:
    return text(sql)


class AlchemyTransaction(Transaction):
    transaction_advice = "`with engine.begin():` on an engine without AUTOCOMMIT"

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        if self.connection.dialect.paramstyle != "pyformat":
            result = self.connection.execute(_clause(sql), params)
            return [row[0] for row in result.all()] if result.returns_rows else []
        if type(sql) is Hot and self.connection.info.get(IS_DIRECT):
            return self._run_prepared(sql, params)
        return self._run(sql, params)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Within this, statements are prepared if the connection is marked as direct."""
        driver = self.connection.connection.driver_connection
        if not (driver and self.connection.info.get(IS_DIRECT)):
            yield
            return
        driver.prepare_threshold = 0
        try:
            yield
        finally:
            driver.prepare_threshold = None

    def _run_prepared(self, sql: str, params: dict[str, Any]) -> list[Any]:
        began = time.monotonic()
        with self.preparing():
            values = self._run(sql, params)
        # A plan that was made for empty tables can be a poor one once they have filled.
        if time.monotonic() - began > _SUSPECT_PLAN_SECONDS:
            self._run("DISCARD PLANS", {})
        return values

    def _run(self, sql: str, params: dict[str, Any]) -> list[Any]:
        # Compiling the statement and wrapping its rows would add a tenth to the time of a record.
        with self.connection.exec_driver_sql(percent_style(sql), params) as result:
            return [row[0] for row in result.cursor.fetchall()] if result.returns_rows else []

    def commits_each_statement(self) -> bool:
        pooled = self.connection.connection
        if isinstance(driver := pooled.driver_connection, psycopg.Connection):
            return driver.autocommit and is_idle(driver)
        assert pooled.dbapi_connection is not None
        autocommit = self.connection.dialect.detect_autocommit_setting(pooled.dbapi_connection)
        return autocommit and is_idle(pooled.driver_connection)

    def allow(self, seconds: float) -> None:
        set_patience(self.connection.connection.driver_connection, seconds)

    def nudge_after_commit(self, kinds: Iterable[str]) -> None:
        """The connection is marked, and sends the nudge on its way back to the pool."""
        marks, pool = self.connection.info, self.connection.engine.pool
        if _TO_NUDGE not in marks and not event.contains(pool, "checkin", _nudge_if_marked):
            event.listen(pool, "checkin", _nudge_if_marked)
        marks.setdefault(_TO_NUDGE, set()).update(kinds)


def _nudge_if_marked(connection: Any, entry: ConnectionPoolEntry) -> None:
    if not (kinds := entry.info.get(_TO_NUDGE)) or connection is None:
        return
    entry.info[_TO_NUDGE] = set()
    # The caller's work is committed. Nothing that goes wrong here may look as if it were not.
    try:
        if is_idle(entry.driver_connection):
            nudge.send(connection, kinds)
    except Exception as error:
        entry.invalidate(error, soft=True)


class PsycopgTransaction(Transaction):
    def __init__(self, connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any]) -> None:
        self.connection = connection

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        return _query(self.connection, sql, params)

    def commits_each_statement(self) -> bool:
        return self.connection.autocommit and is_idle(self.connection)


def _query(
    connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any],
    sql: str,
    params: dict[str, Any],
) -> list[Any]:
    """Runs on a cursor of our own, since the caller may have set other row factories.

    Nothing is prepared, because PgBouncer in transaction mode would lose the statement.
    """
    query, names = numbered(sql)
    values = [params[name] for name in names]
    if isinstance(connection, psycopg.AsyncConnection):
        return await_from_bridge(_query_async(connection, query, values))
    cursor = psycopg.RawCursor(connection, row_factory=tuple_row)
    cursor.execute(query, values, prepare=False)
    return [] if cursor.rownumber is None else [row[0] for row in cursor.fetchall()]


async def _query_async(
    connection: psycopg.AsyncConnection[Any], query: str, values: list[Any]
) -> list[Any]:
    cursor = psycopg.AsyncRawCursor(connection, row_factory=tuple_row)
    await cursor.execute(query, values, prepare=False)
    return [] if cursor.rownumber is None else [row[0] for row in await cursor.fetchall()]


class Psycopg2Transaction(Transaction):
    transaction_advice = "one on a connection with `autocommit = False`"

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        with self.connection.cursor() as cursor:
            cursor.execute(percent_style(sql), params)
            rows = cursor.fetchall() if cursor.description else []
        # The caller may have asked for rows as dictionaries.
        return [next(iter(row.values() if isinstance(row, dict) else row)) for row in rows]

    def commits_each_statement(self) -> bool:
        return bool(self.connection.autocommit) and is_idle(self.connection)


class AsyncpgTransaction(Transaction):
    transaction_advice = "`async with connection.transaction():`"

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        # JSON goes as text, or a codec that the caller has set for jsonb would encode it again.
        query, names = numbered(sql.replace(" AS jsonb)", "::text AS jsonb)"))
        rows = await_from_bridge(self.connection.fetch(query, *(params[name] for name in names)))
        return [row[0] for row in rows]

    def commits_each_statement(self) -> bool:
        return is_idle(self.connection)


class DjangoTransaction(Transaction):
    transaction_advice = "`with transaction.atomic():`"

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        if self._connection.vendor != "postgresql":
            raise InvalidInput(
                f"The Django database {connection.alias} is not PostgreSQL. Name one with using()."
            )

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        with self._connection.cursor() as cursor:
            cursor.execute(percent_style(sql), params)
            return [row[0] for row in cursor.fetchall()] if cursor.description else []

    def commits_each_statement(self) -> bool:
        return bool(self._connection.get_autocommit())

    def nudge_after_commit(self, kinds: Iterable[str]) -> None:
        if self._connection.in_atomic_block:
            named = set(kinds)
            self._connection.on_commit(lambda: self._nudge(named), robust=True)

    def _nudge(self, kinds: set[str]) -> None:
        if self.commits_each_statement():
            nudge.send(self._connection.connection, kinds)


def is_idle(driver_connection: Any) -> bool:
    """Whether the server has no transaction open on a psycopg, psycopg2 or asyncpg connection."""
    if hasattr(driver_connection, "pgconn"):
        return bool(driver_connection.pgconn.transaction_status == TransactionStatus.IDLE)
    if hasattr(driver_connection, "is_in_transaction"):
        return not driver_connection.is_in_transaction()
    return bool(driver_connection.info.transaction_status == TransactionStatus.IDLE)
