"""A `Transaction` for each kind of connection that a caller may hand in."""

from functools import lru_cache
from typing import Any

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy import Connection, TextClause, event, text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.pool import ConnectionPoolEntry

from oncebox._postgres import nudge
from oncebox._postgres.bridge import await_from_bridge
from oncebox._postgres.transactions import PARAMETER, Transaction

SyncHandle = Session | scoped_session[Any] | Connection | psycopg.Connection[Any]
AsyncHandle = (
    AsyncSession | async_scoped_session[Any] | AsyncConnection | psycopg.AsyncConnection[Any]
)


@lru_cache(maxsize=1024)
def _clause(sql: str) -> TextClause:
    return text(sql)


class AlchemyTransaction(Transaction):
    transaction_advice = "`with engine.begin():` on an engine without AUTOCOMMIT"

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        result = self.connection.execute(_clause(sql), params)
        return [row[0] for row in result.all()] if result.returns_rows else []

    def commits_each_statement(self) -> bool:
        pooled = self.connection.connection
        if isinstance(driver := pooled.driver_connection, psycopg.Connection):
            return driver.autocommit and is_idle(driver)
        assert pooled.dbapi_connection is not None
        autocommit = self.connection.dialect.detect_autocommit_setting(pooled.dbapi_connection)
        return autocommit and is_idle(pooled.driver_connection)

    def nudge_after_commit(self) -> None:
        """The connection is marked, and sends the nudge on its way back to the pool."""
        marks, pool = self.connection.info, self.connection.engine.pool
        if nudge.STATEMENT not in marks and not event.contains(pool, "checkin", _nudge_if_marked):
            event.listen(pool, "checkin", _nudge_if_marked)
        marks[nudge.STATEMENT] = True


def _nudge_if_marked(connection: Any, entry: ConnectionPoolEntry) -> None:
    if not entry.info.get(nudge.STATEMENT) or connection is None:
        return
    entry.info[nudge.STATEMENT] = False
    # The caller's work is committed. Nothing that goes wrong here may look as if it were not.
    try:
        if not (is_idle(driver := entry.driver_connection) and nudge.is_due()):
            return
        if isinstance(driver, psycopg.Connection):  # This takes one round trip, not three.
            if driver.pgconn.exec_(nudge.STATEMENT.encode()).status != ExecStatus.COMMAND_OK:
                entry.invalidate(soft=True)
        else:
            cursor = connection.cursor()
            cursor.execute(nudge.STATEMENT)
            cursor.close()
            connection.commit()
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
    query, names = _numbered(sql)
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


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> tuple[str, list[str]]:
    """Returns the query with $1, $2 and so on in place of its names, and the names in that order."""
    names = list(dict.fromkeys(PARAMETER.findall(sql)))
    query = PARAMETER.sub(lambda name: f"${names.index(name[1]) + 1}", sql)
    return query.replace("\\:", ":"), names


def is_idle(driver_connection: Any) -> bool:
    """Whether the server has no transaction open on a psycopg, psycopg2 or asyncpg connection."""
    if hasattr(driver_connection, "pgconn"):
        return bool(driver_connection.pgconn.transaction_status == TransactionStatus.IDLE)
    if hasattr(driver_connection, "is_in_transaction"):
        return not driver_connection.is_in_transaction()
    return bool(driver_connection.info.transaction_status == TransactionStatus.IDLE)


def adapt(handle: SyncHandle | Transaction) -> Transaction:
    match handle:
        case Connection():
            return AlchemyTransaction(handle)
        case Session() | scoped_session():
            return AlchemyTransaction(handle.connection())
        case Transaction():
            return handle
        case psycopg.Connection():
            return PsycopgTransaction(handle)
    raise TypeError(_wrong_handle(handle, "Outbox", "AsyncOutbox takes the async ones"))


def adapt_async(handle: AsyncHandle) -> Transaction:
    """Call this, and use what it returns, inside `run_bridged`."""
    match handle:
        case AsyncSession() | async_scoped_session():
            return adapt_async(await_from_bridge(handle.connection()))
        case AsyncConnection() if handle.sync_connection is not None:
            return AlchemyTransaction(handle.sync_connection)
        case psycopg.AsyncConnection():
            return PsycopgTransaction(handle)
    raise TypeError(_wrong_handle(handle, "AsyncOutbox", "Outbox takes the synchronous ones"))


def _wrong_handle(handle: object, taker: str, other: str) -> str:
    return (
        f"{taker} needs your open transaction, as a SQLAlchemy session or connection or a psycopg "
        f"connection, not {type(handle).__name__}. {other}."
    )
