"""One way to run a query on whichever session or connection the caller has.

Queries are written once, without `async`. On async connections they run through SQLAlchemy's greenlet bridge.
"""

import os
import re
import socket
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache, lru_cache
from typing import Any, Protocol, TypeVar, cast

import msgspec
import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy import Connection, TextClause, column, event, table, text, update
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.util import await_only, greenlet_spawn

from oncebox.errors import InvalidInput
from oncebox.shared.jsontext import natural_number

T = TypeVar("T")
PARAMETER = re.compile(r"(?<![:\w\\]):([a-z_]\w*)")


class Hot(str):
    """A query that a dispatcher runs for every batch, and that takes longer to plan than to run.

    Its plan is kept where the connection allows. So it must have one good plan for any values.
    """

    __slots__ = ()


class Transaction(ABC):
    """An open transaction. Its queries take `:name` parameters and return one column."""

    transaction_advice = "`with connection.transaction():`"
    # These are the tenants that the transaction is limited to, or None for all.
    tenants: tuple[str, ...] | None = None

    @abstractmethod
    def values(self, sql: str, /, **params: Any) -> list[Any]: ...

    @abstractmethod
    def commits_each_statement(self) -> bool: ...

    def nudge_after_commit(self, kinds: Iterable[str]) -> None:  # noqa: B027
        """Notify dispatchers after the commit. If the driver cannot, they find the work by polling."""

    def allow(self, seconds: float) -> None:  # noqa: B027
        """Wait this long for each further statement. Only Oncebox's own connections have a bound."""

    def value(self, sql: str, /, **params: Any) -> Any:
        return next(iter(self.values(sql, **params)), None)

    def maybe(self, of_type: type[T], sql: str, /, **params: Any) -> T | None:
        """The one value of a query, or None if it finds nothing."""
        return cast("T | None", self.value(sql, **params))

    def decoded(self, shape: type[T], sql: str, /, **params: Any) -> T:
        """For a query whose one value is JSON text."""
        return decode(shape, self.value(sql, **params))

    def objects(self, shape: type[T], select: str, /, **params: Any) -> list[T]:
        """The rows of a SELECT. They travel as JSON text, which every driver leaves alone."""
        query = type(select)(f"SELECT to_json(found)::text FROM ({select}) found")
        rows = self.values(query, **params)
        return [decode(shape, row) for row in rows]

    def object(self, shape: type[T], select: str, /, **params: Any) -> T | None:
        return next(iter(self.objects(shape, select, **params)), None)


def decode(shape: type[T], row: str) -> T:
    decoded: T = _decoder(shape).decode(row)  # type: ignore[arg-type]
    return decoded


@lru_cache(maxsize=1024)
def numbered(sql: str) -> tuple[str, list[str]]:
    """Returns the query with $1, $2 and so on in place of its names, and the names in that order."""
    names = list(dict.fromkeys(PARAMETER.findall(sql)))
    query = PARAMETER.sub(lambda name: f"${names.index(name[1]) + 1}", sql)
    return query.replace("\\:", ":"), names


@lru_cache(maxsize=1024)
def percent_style(sql: str) -> str:
    return PARAMETER.sub(r"%(\1)s", sql.replace("%", "%%")).replace("\\:", ":")


def id_array(ids: Iterable[int]) -> str:
    """A parameter for `CAST(:ids AS bigint[])`, far cheaper to send than a list."""
    return "{" + ",".join(map(str, ids)) + "}"


@cache
def _decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape, float_hook=natural_number)


# Run synchronous query code from a coroutine, and await from within that code. Queries are written once,
# without `async`. SQLAlchemy's greenlet bridge, on which its own asyncio support rests, lets them run on
# async connections. This is the only module that imports it.
run_bridged = greenlet_spawn
await_from_bridge = await_only


# Tell dispatchers of new work once the caller's transaction is over. NOTIFY inside that transaction would
# make commits queue up across the whole cluster. A lost nudge costs one poll.
NUDGE_CHANNEL = "oncebox"
# NOTIFY takes no parameters, so kinds are named only if that needs no quoting.
_NAMES = re.compile(r"[A-Za-z0-9_. -]{1,1000}")
# A nudged dispatcher looks again after this long, so nudges in between add nothing.
QUIET_SECONDS = 0.02
_last_sent = 0.0


def nudge_statement(kinds: Collection[str]) -> str:
    """A dispatcher claims the kinds that it names at once, without first looking for what is due."""
    names = " ".join(kinds)
    return f"NOTIFY {NUDGE_CHANNEL}, '{names if _NAMES.fullmatch(names) else ''}'"


def send_nudge(connection: Any, kinds: Collection[str]) -> None:
    """`connection` is any DB-API connection with no transaction open. Autocommit saves two round trips."""
    global _last_sent
    if time.monotonic() - _last_sent < QUIET_SECONDS:
        return
    _last_sent = time.monotonic()
    was_autocommit, connection.autocommit = connection.autocommit, True
    try:
        with closing(connection.cursor()) as cursor:
            cursor.execute(nudge_statement(kinds))
    finally:
        connection.autocommit = was_autocommit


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
        """This goes straight to the driver, which saves a fifth of a millisecond on each statement."""
        began, (query, names) = time.monotonic(), numbered(sql)
        driver: Any = self.connection.connection.driver_connection
        try:
            with self.preparing():
                values = await_from_bridge(
                    _query_async(driver, query, [params[name] for name in names], prepare=True)
                )
        except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction) as error:
            if driver.closed or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                self.connection.invalidate(error)
            raise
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
            send_nudge(connection, kinds)
    except Exception as error:
        entry.invalidate(error, soft=True)


class PsycopgTransaction(Transaction):
    def __init__(self, connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any]) -> None:
        self.connection = connection

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        return _query(self.connection, sql, params)

    def commits_each_statement(self) -> bool:
        return self.connection.autocommit and is_idle(self.connection)


class AutocommitTransaction(Transaction):
    """A connection of Oncebox's own that has no transaction open between its statements."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.connection: Any = connection
        # A cursor keeps its adapters only for as long as it runs one query.
        self._cursors = defaultdict[str, Any](lambda: psycopg.RawCursor(connection))
        backend = connection.execute("SELECT pg_backend_pid()").fetchone()
        # A pooler, which would lose what is prepared, gives its clients a made-up process id.
        if backend == (connection.info.backend_pid,):
            connection.prepare_threshold = 0

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        query, names = numbered(sql)
        rows = self._cursors[query].execute(query, [params[name] for name in names]).fetchall()
        return [row[0] for row in rows]

    def commits_each_statement(self) -> bool:
        return True

    def nudge_after_commit(self, kinds: Iterable[str]) -> None:
        with suppress(psycopg.Error):
            send_nudge(self.connection, set(kinds))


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
    connection: psycopg.AsyncConnection[Any],
    query: str,
    values: list[Any],
    *,
    prepare: bool = False,
) -> list[Any]:
    cursor = psycopg.AsyncRawCursor(connection, row_factory=tuple_row)
    await cursor.execute(query, values, prepare=prepare)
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
            send_nudge(self._connection.connection, kinds)


def is_idle(driver_connection: Any) -> bool:
    """Whether the server has no transaction open on a psycopg, psycopg2 or asyncpg connection."""
    if hasattr(driver_connection, "pgconn"):
        return bool(driver_connection.pgconn.transaction_status == TransactionStatus.IDLE)
    if hasattr(driver_connection, "is_in_transaction"):
        return not driver_connection.is_in_transaction()
    return bool(driver_connection.info.transaction_status == TransactionStatus.IDLE)


class Psycopg2Connection(Protocol):
    def get_dsn_parameters(self) -> Any: ...


class AsyncpgConnection(Protocol):
    def is_in_transaction(self) -> bool: ...


SyncHandle = (
    Session | scoped_session[Any] | Connection | psycopg.Connection[Any] | Psycopg2Connection
)
AsyncHandle = (
    AsyncSession
    | async_scoped_session[Any]
    | AsyncConnection
    | psycopg.AsyncConnection[Any]
    | AsyncpgConnection
)
_A_WRITE = update(table("effect", column("id"), schema="oncebox"))
_NAME_THE_ENGINE = (
    'Pass `session.connection(bind_arguments={"bind": engine})` in place of the session, '
    "with the engine that writes to the outbox's database."
)


def adapt(handle: SyncHandle | Transaction) -> Transaction:
    match handle:
        case Connection():
            return AlchemyTransaction(handle)
        case Session():
            return _of_session(handle)
        case scoped_session():
            return _of_session(handle())
        case Transaction():
            return handle
        case psycopg.Connection():
            return PsycopgTransaction(handle)
    if hasattr(handle, "in_atomic_block"):
        return DjangoTransaction(handle)
    if hasattr(handle, "get_dsn_parameters"):
        return Psycopg2Transaction(handle)
    raise TypeError(_wrong_handle(handle, "Outbox", "psycopg2", "AsyncOutbox takes the async ones"))


def is_async(handle: object) -> bool:
    kinds = (AsyncSession, async_scoped_session, AsyncConnection, psycopg.AsyncConnection)
    return isinstance(handle, kinds) or hasattr(handle, "is_in_transaction")


def adapt_async(handle: AsyncHandle) -> Transaction:
    """Call this, and use what it returns, inside `run_bridged`."""
    match handle:
        case AsyncSession():
            return _of_session(handle.sync_session)
        case async_scoped_session():
            return adapt_async(handle())
        case AsyncConnection() if handle.sync_connection is not None:
            return AlchemyTransaction(handle.sync_connection)
        case psycopg.AsyncConnection():
            return PsycopgTransaction(handle)
    if hasattr(handle, "is_in_transaction"):
        return AsyncpgTransaction(handle)
    raise TypeError(
        _wrong_handle(handle, "AsyncOutbox", "asyncpg", "Outbox takes the synchronous ones")
    )


def _of_session(session: Session) -> Transaction:
    """The connection on which the session would write."""
    try:
        engines = {session.get_bind(clause=_A_WRITE)}
    except UnboundExecutionError:
        engines = set(getattr(session, "binds", {}).values())
    except AttributeError:  # A session's own get_bind may expect to be given a mapper.
        engines = set()
    if len(engines) != 1:
        raise InvalidInput(f"This session has no one engine to record on. {_NAME_THE_ENGINE}")
    tx = AlchemyTransaction(session.connection(bind_arguments={"bind": engines.pop()}))
    is_routed = type(session).get_bind is not Session.get_bind
    if is_routed and tx.value("SELECT current_setting('transaction_read_only')") == "on":
        raise InvalidInput(f"This session chose a read-only connection. {_NAME_THE_ENGINE}")
    return tx


def _wrong_handle(handle: object, taker: str, driver: str, other: str) -> str:
    given = f"{type(handle).__module__}.{type(handle).__name__}".removeprefix("builtins.")
    return (
        f"{taker} needs your open transaction, as a SQLAlchemy session or connection, or a "
        f"psycopg or {driver} connection, not {given}. {other}."
    )


# With `local`, a commit would not wait for a synchronous standby, and a failover would forget it.
_DURABLE = """CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
                   THEN set_config('synchronous_commit', 'on', true) END"""


def guard_transaction(
    tx: Transaction, lease_seconds: float, question: str = "NULL", **params: Any
) -> Any:
    """Make the commit durable, and free the locked rows should this process freeze.

    A queue's statistics are always out of date, so the planner is held to index lookups.
    It returns the answer to `question`, which is SQL.
    """
    return tx.value(
        Hot(f"""SELECT {question},
                  set_config('idle_in_transaction_session_timeout', :lease_ms, true),
                  set_config('enable_seqscan', 'off', true),
                  set_config('enable_bitmapscan', 'off', true),
                  set_config('enable_hashjoin', 'off', true),
                  set_config('enable_mergejoin', 'off', true),
                  set_config('jit', 'off', true),
                  {_DURABLE}"""),
        lease_ms=str(int(max(lease_seconds, 5) * 1000)),
        **params,
    )


def guard_order(tx: Transaction) -> None:
    """Make a person's decision durable, and bound its wait for a row that an agent has locked."""
    tx.values(f"SELECT set_config('lock_timeout', '5s', true), {_DURABLE}")


def limit_lock_waits(tx: Transaction, milliseconds: int) -> None:
    tx.values("SELECT set_config('lock_timeout', :limit, true)", limit=str(milliseconds))


def limit_statements(tx: Transaction, seconds: int) -> None:
    """Cancel any statement of this transaction that takes longer than this."""
    tx.values("SELECT set_config('statement_timeout', :limit, true)", limit=f"{seconds}s")


_Steps = Generator[Any, Any, T]
CONNECTING_SECONDS = 10


class NoAnswerInTime(psycopg.OperationalError):
    """The connection is closed. A commit that was under way may have gone through."""


class WithTimeout:
    """`patience_seconds` bounds each statement, and None lifts the bound."""

    patience_seconds: float | None = CONNECTING_SECONDS

    def bounded(self, steps: _Steps[T], descriptor: int) -> _Steps[T]:
        seconds, began, has_hung_up = self.patience_seconds, time.monotonic(), False
        try:
            wanted = next(steps)
            while True:
                ready = yield wanted
                if not ready and seconds is not None and time.monotonic() - began > seconds:
                    _hang_up(descriptor)
                    has_hung_up = True
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
        except psycopg.OperationalError:
            if has_hung_up:
                raise NoAnswerInTime(f"the database did not answer within {seconds:g}s") from None
            raise


def _hang_up(descriptor: int) -> None:
    """libpq then finds the connection closed, and cleans up as it does for any that is lost."""
    with socket.socket(fileno=os.dup(descriptor)) as ours, suppress(OSError):
        ours.shutdown(socket.SHUT_RDWR)


def set_patience(driver_connection: object, seconds: float | None) -> None:
    """A connection that the caller made is left as it is."""
    if isinstance(driver_connection, WithTimeout):
        driver_connection.patience_seconds = seconds
