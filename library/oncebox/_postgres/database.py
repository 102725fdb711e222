"""Connections that Oncebox opens for itself."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psycopg
from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.pool import ConnectionPoolEntry

from oncebox._postgres import deadlines
from oncebox._postgres.bridge import await_from_bridge, run_bridged
from oncebox._postgres.drivers import IS_DIRECT, AlchemyTransaction
from oncebox._postgres.transactions import Transaction
from oncebox._postgres.urls import parse_url, render_url
from oncebox.errors import InvalidInput

P = ParamSpec("P")
T = TypeVar("T")

PRIVATE_FOLDER = Path(".oncebox")
PRIVATE_URL_FILE = "url"
DATABASE_ERRORS = (DBAPIError, PoolTimeout, psycopg.Error)
PATIENCE_SECONDS = 30

# A server that vanishes without closing its sockets must not hang a dispatcher for hours.
_CONNECTION_DEFAULTS = {
    "application_name": "oncebox",
    "client_encoding": "utf8",
    "connect_timeout": str(deadlines.CONNECTING_SECONDS),
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}


def find_url(given: str | None = None) -> str:
    """The given URL, else ONCEBOX_DATABASE_URL, else that of `oncebox up` in this folder."""
    if url := given or os.environ.get("ONCEBOX_DATABASE_URL"):
        return url
    try:
        return (PRIVATE_FOLDER / PRIVATE_URL_FILE).read_text(encoding="utf-8").strip()
    except OSError:
        raise InvalidInput(
            "No database is set. Set ONCEBOX_DATABASE_URL to postgresql://USER@HOST/DATABASE, "
            "or run `oncebox up` in this folder, as this user, for a private one."
        ) from None


def connection_arguments(url: str) -> dict[str, Any]:
    # PgBouncer in transaction mode would lose prepared statements.
    return {**_CONNECTION_DEFAULTS, **parse_url(url), "prepare_threshold": None}


def connect(url: str, pool_size: int = 5) -> Engine:
    creator = partial(deadlines.Connection.connect, **connection_arguments(url))
    options = _engine_options(pool_size)
    return _hardened(
        create_engine(_engine_url(url), creator=lambda: creator(), pool_pre_ping=True, **options)
    )


def connect_async(url: str, pool_size: int = 5, *, prepares: bool = False) -> AsyncEngine:
    """With `prepares`, connections that no pooler shares keep the plans of `Hot` queries."""
    creator = partial(deadlines.AsyncConnection.connect, **connection_arguments(url))
    options = _engine_options(pool_size)
    engine = create_async_engine(_engine_url(url), async_creator=creator, **options)
    _hardened(engine.sync_engine)
    if prepares:
        event.listen(engine.sync_engine, "connect", _mark_if_direct)
    return engine


def _mark_if_direct(connection: Any, entry: ConnectionPoolEntry) -> None:
    entry.info[IS_DIRECT] = await_from_bridge(is_direct(connection.driver_connection))
    connection.rollback()


async def is_direct(connection: psycopg.AsyncConnection[Any]) -> bool:
    """A pooler makes up the process id that it gives a client."""
    backend = await (await connection.execute("SELECT pg_backend_pid()")).fetchone()
    return backend == (connection.info.backend_pid,)


def _engine_url(url: str) -> URL:
    """This chooses the dialect, and is what `engine.url` shows. Connections do not use it."""
    return make_url(render_url(parse_url(url))).set(drivername="postgresql+psycopg")


def url_of(engine: Engine) -> str:
    return engine.url.render_as_string(hide_password=False)


def _engine_options(pool_size: int) -> dict[str, Any]:
    return {
        "pool_size": pool_size,
        "max_overflow": 0,
        "pool_timeout": 10,
        "pool_use_lifo": True,
        "hide_parameters": True,
        "isolation_level": "READ COMMITTED",
    }


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _hardened(engine: Engine) -> Engine:
    @event.listens_for(engine, "handle_error")
    def reconnect_when_demoted(context: ExceptionContext) -> None:
        # After a failover the old primary may keep its connections and refuse their writes.
        if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
            context.is_disconnect = True

    @event.listens_for(engine, "checkout")
    def leave_waits_to_the_borrower(_: Any, entry: ConnectionPoolEntry, __: Any) -> None:
        # A program may run its own statements on this engine, and they may take any time.
        deadlines.set_patience(entry.driver_connection, None)

    @event.listens_for(engine, "checkin")
    def bound_the_pools_own_waits(_: Any, entry: ConnectionPoolEntry) -> None:
        deadlines.set_patience(entry.driver_connection, deadlines.CONNECTING_SECONDS)

    _engines.add(engine)
    return engine


def _leave_connections_to_parent() -> None:
    for engine in _engines:
        engine.dispose(close=False)


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_leave_connections_to_parent)


def sqlstate(error: BaseException) -> str:
    """Returns the error's SQLSTATE, or an empty string if the server gave none."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or ""


def is_outage(error: BaseException) -> bool:
    """Whether the server is away, full, shutting down or demoted, or no connection is free."""
    if code := sqlstate(error):
        return code.startswith(("08", "53300", "57P", "25006"))
    return isinstance(error, PoolTimeout) or any(
        each.__name__ in ("OperationalError", "InterfaceError") for each in type(error).__mro__
    )


def cause_of(error: BaseException) -> str:
    """A sentence on why the database did not do what was asked."""
    if is_outage(error):
        return "The database cannot be reached."
    return {
        "55P03": "Another transaction holds a lock that this needs, so nothing was changed.",
        "57014": "That took too long, so nothing was changed.",
        "40P01": "It clashed with another transaction, so nothing was changed.",
    }.get(sqlstate(error), "The database failed. Its log says why.")


def blames_a_row(error: BaseException) -> bool:
    """Whether a row is at fault, not the server: its data, a constraint, a limit or a trigger."""
    return sqlstate(error).startswith(("22", "23", "54", "P0"))


def describe(error: BaseException) -> str:
    """A database error's own first line, without the statement or its values."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


class Database:
    """Runs store functions, each in a transaction of its own.

    On an engine of Oncebox's making, a statement that takes longer than `patience_seconds` fails.
    """

    def __init__(
        self, engine: Engine | AsyncEngine, patience_seconds: float = PATIENCE_SECONDS
    ) -> None:
        self.engine = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
        self._patience_seconds = patience_seconds

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with self.engine.begin() as connection:
            tx = AlchemyTransaction(connection)
            tx.allow(self._patience_seconds)
            yield tx

    def run(
        self, work: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self.transaction() as tx:
            return work(tx, *args, **kwargs)

    async def run_async(
        self, work: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await run_bridged(lambda: self.run(work, *args, **kwargs))

    async def close_async(self) -> None:
        await run_bridged(self.engine.dispose)
