"""Find the open transaction behind whatever a caller hands in: a session or a connection."""

from typing import Any, Protocol

import psycopg
from sqlalchemy import Connection, column, table, update
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from oncebox._postgres import drivers
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput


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
            return drivers.AlchemyTransaction(handle)
        case Session():
            return _of_session(handle)
        case scoped_session():
            return _of_session(handle())
        case Transaction():
            return handle
        case psycopg.Connection():
            return drivers.PsycopgTransaction(handle)
    if hasattr(handle, "in_atomic_block"):
        return drivers.DjangoTransaction(handle)
    if hasattr(handle, "get_dsn_parameters"):
        return drivers.Psycopg2Transaction(handle)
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
            return drivers.AlchemyTransaction(handle.sync_connection)
        case psycopg.AsyncConnection():
            return drivers.PsycopgTransaction(handle)
    if hasattr(handle, "is_in_transaction"):
        return drivers.AsyncpgTransaction(handle)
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
    tx = drivers.AlchemyTransaction(session.connection(bind_arguments={"bind": engines.pop()}))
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
