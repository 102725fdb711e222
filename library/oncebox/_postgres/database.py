"""Connections that Oncebox opens for itself."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psycopg
from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from oncebox._postgres.bridge import run_bridged
from oncebox._postgres.drivers import AlchemyTransaction
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput

P = ParamSpec("P")
T = TypeVar("T")

PRIVATE_FOLDER = Path(".oncebox")
PRIVATE_URL_FILE = "url"
DATABASE_ERRORS = (DBAPIError, PoolTimeout, psycopg.Error)

# A server that vanishes without closing its sockets must not hang a dispatcher for hours.
_CONNECTION_DEFAULTS = {
    "application_name": "oncebox",
    "client_encoding": "utf8",
    "connect_timeout": "10",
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


def parse_url(url: str) -> URL:
    try:
        parsed = make_url(url.strip())
    except (ArgumentError, ValueError):
        parsed = None
    schemes = ("postgres", "postgresql", "postgresql+psycopg")
    # An unescaped @ would put the rest of the password in the host, and so in error messages.
    if parsed is None or parsed.drivername not in schemes or "@" in (parsed.host or ""):
        raise InvalidInput(
            "The database URL must look like postgresql://USER:PASSWORD@HOST:5432/DATABASE, "
            "with special characters in the password percent-encoded."
        )
    query = {**_CONNECTION_DEFAULTS, **parsed.query}
    return parsed.set(drivername="postgresql+psycopg", query=query)


def connect(url: str, pool_size: int = 5) -> Engine:
    return _hardened(
        create_engine(parse_url(url), pool_pre_ping=True, **_engine_options(pool_size))
    )


def connect_async(url: str, pool_size: int = 5) -> AsyncEngine:
    engine = create_async_engine(parse_url(url), **_engine_options(pool_size))
    _hardened(engine.sync_engine)
    return engine


def _engine_options(pool_size: int) -> dict[str, Any]:
    return {
        "pool_size": pool_size,
        "max_overflow": 0,
        "pool_timeout": 10,
        "pool_use_lifo": True,
        "hide_parameters": True,
        "isolation_level": "READ COMMITTED",
        # PgBouncer in transaction mode would lose prepared statements.
        "connect_args": {"prepare_threshold": None},
    }


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _hardened(engine: Engine) -> Engine:
    @event.listens_for(engine, "handle_error")
    def reconnect_when_demoted(context: ExceptionContext) -> None:
        # After a failover the old primary may keep its connections and refuse their writes.
        if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
            context.is_disconnect = True

    _engines.add(engine)
    return engine


def _leave_connections_to_parent() -> None:
    for engine in _engines:
        engine.dispose(close=False)


os.register_at_fork(after_in_child=_leave_connections_to_parent)


def sqlstate(error: BaseException) -> str:
    """Returns the error's SQLSTATE, or an empty string if the server gave none."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    return getattr(cause, "sqlstate", None) or ""


def blames_a_row(error: BaseException) -> bool:
    """Whether a row is at fault, not the server: its data, a constraint, a limit or a trigger."""
    return sqlstate(error).startswith(("22", "23", "54", "P0"))


def describe(error: BaseException) -> str:
    """A database error's own first line, without the statement or its values."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


class Database:
    """Runs store functions, each in a transaction of its own."""

    def __init__(self, engine: Engine | AsyncEngine) -> None:
        self.engine = engine.sync_engine if isinstance(engine, AsyncEngine) else engine

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with self.engine.begin() as connection:
            yield AlchemyTransaction(connection)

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
