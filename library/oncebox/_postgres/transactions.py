"""One way to run a query on whichever connection the caller has.

The store is written once, without `async`. Async callers run it in SQLAlchemy's greenlet bridge.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, TypeVar

import msgspec
import psycopg
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy import Connection, TextClause, event, text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.util import await_only

from oncebox._jsontext import natural_number
from oncebox._postgres import nudge

T = TypeVar("T")
PARAMETER = re.compile(r"(?<![:\w\\]):([a-z_]\w*)")

SyncHandle = Session | scoped_session[Any] | Connection | psycopg.Connection[Any]
AsyncHandle = (
    AsyncSession | async_scoped_session[Any] | AsyncConnection | psycopg.AsyncConnection[Any]
)


class Db(ABC):
    """Queries take `:name` parameters and return one column."""

    transaction_advice = "`with connection.transaction():`"

    @abstractmethod
    def values(self, sql: str, /, **params: Any) -> list[Any]: ...

    @abstractmethod
    def commits_each_statement(self) -> bool: ...

    def nudge_after_commit(self) -> None:  # noqa: B027
        """Where the driver has no hook for that, dispatchers find the work by polling."""

    def value(self, sql: str, /, **params: Any) -> Any:
        return next(iter(self.values(sql, **params)), None)

    def objects(self, shape: type[T], select: str, /, **params: Any) -> list[T]:
        """The rows of a SELECT. They travel as JSON text, which every driver leaves alone."""
        rows = self.values(f"SELECT to_json(found)::text FROM ({select}) found", **params)
        return [decode(shape, row) for row in rows]

    def object(self, shape: type[T], select: str, /, **params: Any) -> T | None:
        return next(iter(self.objects(shape, select, **params)), None)


def decode(shape: type[T], row: str) -> T:
    decoded: T = _decoder(shape).decode(row)  # type: ignore[arg-type]
    return decoded


def id_array(ids: Iterable[int]) -> str:
    """A parameter for `CAST(:ids AS bigint[])`, far cheaper to send than a list."""
    return "{" + ",".join(map(str, ids)) + "}"


@cache
def _decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape, float_hook=natural_number)


@cache
def _clause(sql: str) -> TextClause:
    return text(sql)


class AlchemyDb(Db):
    transaction_advice = "`with engine.begin():` on an engine without AUTOCOMMIT"

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        connection = self.connection
        driver = connection.connection.driver_connection
        is_plain = connection.in_transaction() and not connection.dispatch.before_cursor_execute
        if is_plain and isinstance(driver, psycopg.Connection | psycopg.AsyncConnection):
            # With no transaction to begin and no listener to tell, SQLAlchemy would only add time.
            try:
                return _query(driver, sql, params, prepare=None)
            except BaseException as error:  # It wraps the error, and drops a dead connection.
                connection._handle_dbapi_exception(error, sql, None, None, None)
        result = connection.execute(_clause(sql), params)
        return list(result.scalars().all()) if result.returns_rows else []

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
        if isinstance(driver, psycopg.Connection):  # One round trip, not three.
            if driver.pgconn.exec_(nudge.STATEMENT.encode()).status != ExecStatus.COMMAND_OK:
                entry.invalidate(soft=True)
        else:
            cursor = connection.cursor()
            cursor.execute(nudge.STATEMENT)
            cursor.close()
            connection.commit()
    except Exception as error:
        entry.invalidate(error, soft=True)


class PsycopgDb(Db):
    def __init__(self, connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any]) -> None:
        self.connection = connection

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        return _query(self.connection, sql, params, prepare=False)  # It may lead to PgBouncer.

    def commits_each_statement(self) -> bool:
        return self.connection.autocommit and is_idle(self.connection)


def _query(
    connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any],
    sql: str,
    params: dict[str, Any],
    prepare: bool | None,
) -> list[Any]:
    """On a cursor of our own, whatever factories the caller has set."""
    query, names = _numbered(sql)
    values = [params[name] for name in names]
    if isinstance(connection, psycopg.AsyncConnection):
        return await_only(_query_async(connection, query, values, prepare))
    cursor = psycopg.RawCursor(connection, row_factory=tuple_row)
    cursor.execute(query, values, prepare=prepare)
    return [] if cursor.rownumber is None else [row[0] for row in cursor.fetchall()]


async def _query_async(
    connection: psycopg.AsyncConnection[Any], query: str, values: list[Any], prepare: bool | None
) -> list[Any]:
    cursor = psycopg.AsyncRawCursor(connection, row_factory=tuple_row)
    await cursor.execute(query, values, prepare=prepare)
    return [] if cursor.rownumber is None else [row[0] for row in await cursor.fetchall()]


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> tuple[str, list[str]]:
    """With $1 and so on in place of the names, and the names in that order."""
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


def adapt(handle: SyncHandle | Db) -> Db:
    match handle:
        case Connection():
            return AlchemyDb(handle)
        case Session() | scoped_session():
            return AlchemyDb(handle.connection())
        case Db():
            return handle
        case psycopg.Connection():
            return PsycopgDb(handle)
    raise TypeError(_wrong_handle(handle, "Outbox", "AsyncOutbox takes the async ones"))


def adapt_async(handle: AsyncHandle) -> Db:
    """Call this, and use what it returns, inside `greenlet_spawn`."""
    match handle:
        case AsyncSession() | async_scoped_session():
            return adapt_async(await_only(handle.connection()))
        case AsyncConnection() if handle.sync_connection is not None:
            return AlchemyDb(handle.sync_connection)
        case psycopg.AsyncConnection():
            return PsycopgDb(handle)
    raise TypeError(_wrong_handle(handle, "AsyncOutbox", "Outbox takes the synchronous ones"))


def _wrong_handle(handle: object, taker: str, other: str) -> str:
    return (
        f"{taker} needs your open transaction, as a SQLAlchemy session or connection or a psycopg "
        f"connection, not {type(handle).__name__}. {other}."
    )
