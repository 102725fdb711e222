"""Connections that Oncebox opens for itself."""

import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar
from urllib.parse import quote, unquote, unquote_plus, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.pool import ConnectionPoolEntry

from oncebox.errors import Forbidden, InvalidInput, SchemaOutdated
from oncebox.shared import transactions
from oncebox.shared.transactions import (
    AlchemyTransaction,
    AutocommitTransaction,
    Transaction,
    WithTimeout,
    _Steps,
)

P = ParamSpec("P")
T = TypeVar("T")

PRIVATE_FOLDER = Path(".oncebox")
PRIVATE_URL_FILE, CONSOLE_URL_FILE = "url", "console"
DATABASE_ERRORS = (DBAPIError, PoolTimeout, psycopg.Error)
PATIENCE_SECONDS = 30

# A server that vanishes without closing its sockets must not hang a dispatcher for hours.
_CONNECTION_DEFAULTS = {
    "application_name": "oncebox",
    "client_encoding": "utf8",
    "connect_timeout": str(transactions.CONNECTING_SECONDS),
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}


def find_url(given: str | None = None, file: Path | None = None) -> str:
    """The given URL or file, else ONCEBOX_DATABASE_URL, else the URL of `oncebox up` in this folder."""
    if url := given or (None if file else os.environ.get("ONCEBOX_DATABASE_URL")):
        return url
    try:
        return (file or PRIVATE_FOLDER / PRIVATE_URL_FILE).read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError):
        if file:
            raise InvalidInput(
                f"{file} cannot be read. It must hold the database's URL, in UTF-8."
            ) from None
        raise InvalidInput(
            "No database is set. Set ONCEBOX_DATABASE_URL to postgresql://USER@HOST/DATABASE, "
            "or run `oncebox up` in this folder, as this user, for a private one."
        ) from None


def connection_arguments(url: str) -> dict[str, Any]:
    # PgBouncer in transaction mode would lose prepared statements.
    return {**_CONNECTION_DEFAULTS, **parse_url(url), "prepare_threshold": None}


def connect(url: str, pool_size: int = 5) -> Engine:
    creator = partial(Connection.connect, **connection_arguments(url))
    options = _engine_options(pool_size)
    return _hardened(
        create_engine(_engine_url(url), creator=lambda: creator(), pool_pre_ping=True, **options)
    )


def connect_async(url: str, pool_size: int = 5, *, prepares: bool = False) -> AsyncEngine:
    """With `prepares`, connections that no pooler shares keep the plans of `Hot` queries."""
    creator = partial(AsyncConnection.connect, **connection_arguments(url))
    options = _engine_options(pool_size)
    engine = create_async_engine(_engine_url(url), async_creator=creator, **options)
    _hardened(engine.sync_engine)
    if prepares:
        event.listen(engine.sync_engine, "connect", _mark_if_direct)
    return engine


def _mark_if_direct(connection: Any, entry: ConnectionPoolEntry) -> None:
    entry.info[transactions.IS_DIRECT] = transactions.await_from_bridge(
        is_direct(connection.driver_connection)
    )
    connection.rollback()


async def is_direct(connection: psycopg.AsyncConnection[Any]) -> bool:
    """Whether no pooler stands in between. A pooler gives its clients a made-up process id."""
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
        transactions.set_patience(entry.driver_connection, None)

    @event.listens_for(engine, "checkin")
    def bound_the_pools_own_waits(_: Any, entry: ConnectionPoolEntry) -> None:
        transactions.set_patience(entry.driver_connection, transactions.CONNECTING_SECONDS)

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
        return await transactions.run_bridged(lambda: self.run(work, *args, **kwargs))

    async def close_async(self) -> None:
        await transactions.run_bridged(self.engine.dispose)


class AutocommitPool:
    """Connections on which each statement commits by itself. It opens one for each thread that asks at once."""

    def __init__(self, url: str) -> None:
        self._arguments = connection_arguments(url)
        self._idle: list[AutocommitTransaction] = []

    @contextmanager
    def statements(self) -> Iterator[Transaction]:
        try:
            tx = self._idle.pop()
        except IndexError:
            tx = AutocommitTransaction(Connection.connect(**self._arguments, autocommit=True))
            tx.connection.patience_seconds = PATIENCE_SECONDS
        try:
            yield tx
        except BaseException as error:
            if is_outage(error) or not transactions.is_idle(tx.connection):
                # Whatever ended this one has most likely ended the others.
                stale, self._idle = [tx, *self._idle], []
                for each in stale:
                    each.connection.close()
            raise
        finally:
            if not tx.connection.closed:
                self._idle.append(tx)


_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?://")
# SQLAlchemy lets a password hold anything but an @.
_LOGIN = re.compile(r"(?P<user>[^:/?]*)(?::(?P<password>[^@]*))?@")
# To libpq, an @ after the servers is part of the database's name or of a parameter.
_SERVERS_FIRST = re.compile(r"((\[[^]]*\]|[^:/?@,[]*+)(:\d+)?,?+)*+(/[^/?]*)?(\?\w+=.*)?")
_ADVICE = (
    "Write postgresql://USER:PASSWORD@HOST:5432/DATABASE, with an @ in the password as %40, "
    "or libpq's host=HOST user=USER dbname=DATABASE."
)
_DRIVERS_OWN = ("prepared_statement_cache_size", "statement_cache_size", "async_fallback")


def parse_url(url: str) -> dict[str, str]:
    """Returns libpq's parameters. No error quotes the URL, since it may hold a password."""
    url = url.strip()
    try:
        scheme = _SCHEME.match(url)
        parameters = _from_uri(url[scheme.end() :]) if scheme else _from_libpq(url)
    except (psycopg.ProgrammingError, ValueError):
        raise InvalidInput(f"The database URL cannot be read. {_ADVICE}") from None
    ports = parameters.get("port", "").replace(",", "")
    # An unescaped @ would put the rest of the password in the host, and so in error messages.
    if "@" in parameters.get("host", "")[1:] or (ports and not ports.isdecimal()):
        raise InvalidInput(f"The database URL's host or port cannot be read. {_ADVICE}")
    for name in parameters:
        try:
            make_conninfo(**{name: ""})
        except psycopg.ProgrammingError:
            raise InvalidInput(
                f"The database URL has the parameter {name[:40]!r}, which libpq lacks. Remove it."
            ) from None
    return parameters


def render_url(parameters: dict[str, str]) -> str:
    """A URL that libpq and SQLAlchemy both read as these parameters."""
    rest = dict(parameters)
    login = quote(rest.pop("user", ""), safe="")
    if login and "password" in rest:
        login += ":" + quote(rest.pop("password"), safe="")
    place = ""
    if re.fullmatch(r"[\w.-]+", rest.get("host", "")):
        place = ":".join(filter(None, (rest.pop("host"), rest.pop("port", ""))))
    database = quote(rest.pop("dbname", ""), safe="")
    query = "?" + urlencode(rest, quote_via=quote) if rest else ""
    return f"postgresql://{login}{'@' if login else ''}{place}/{database}{query}"


def _from_libpq(text: str) -> dict[str, str]:
    return {name: str(value) for name, value in conninfo_to_dict(text).items()}


def _from_uri(rest: str) -> dict[str, str]:
    login = None if _SERVERS_FIRST.fullmatch(rest) else _LOGIN.match(rest)
    place, _, query = rest[login.end() if login else 0 :].partition("?")
    if "@" in place.partition("/")[0] or (login and "@" in place):
        raise ValueError
    parameters = _from_libpq(f"postgresql://{place.replace(' ', '%20')}")
    for name, value in login.groupdict().items() if login else ():
        if value:
            parameters[name] = unquote(value)
    return parameters | _from_query(query)


def _from_query(query: str) -> dict[str, str]:
    parameters: dict[str, str] = {}
    hosts = []
    for pair in filter(None, query.split("&")):
        name, value = pair.split("=", 1)
        if name == "host":
            hosts.append(unquote(value))
        elif name == "ssl":  # This is asyncpg's and JDBC's name for sslmode.
            parameters["sslmode"] = {"true": "require", "false": "disable"}.get(value, value)
        elif name not in _DRIVERS_OWN:
            # SQLAlchemy writes a space as +, which libpq leaves as it is in a password or a path.
            is_spaced = name in ("options", "application_name") and "%20" not in value
            parameters[unquote(name)] = (unquote_plus if is_spaced else unquote)(value)
    # SQLAlchemy lists several servers as host=a:5432&host=b:5432.
    split = [re.fullmatch(r"([^:]*):(\d+)", host) or (host, host, "") for host in hosts]
    if hosts:
        parameters["host"] = ",".join(each[1] for each in split)
    if any(each[2] for each in split):
        parameters["port"] = ",".join(each[2] for each in split)
    return parameters


# Connections that give up on a server which has gone silent with its socket open. A frozen server still
# acknowledges packets, so neither keepalives nor its own timeouts would end the wait. psycopg does all its
# waiting in `wait`, so one deadline there covers every statement.
class Connection(WithTimeout, psycopg.Connection[Any]):
    def wait(self, gen: _Steps[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self.bounded(gen, self.fileno()), *args, **kwargs)


class AsyncConnection(WithTimeout, psycopg.AsyncConnection[Any]):
    async def wait(self, gen: _Steps[T], *args: Any, **kwargs: Any) -> T:
        return await super().wait(self.bounded(gen, self.fileno()), *args, **kwargs)


NEEDED_REVISION = "0014"

# Asks the system catalogs, since calling a missing function would abort the transaction.
_MAY_ASK = """
SELECT has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE')
FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
WHERE n.nspname = 'oncebox' AND p.proname = :function
"""


def require_schema(tx: Transaction) -> None:
    """Raise if the schema is too old. A newer one passes, unless it says that this release is too old."""
    if (found := schema_revision(tx)) < NEEDED_REVISION:
        raise SchemaOutdated(
            f"The outbox schema is at revision {found}; this release needs {NEEDED_REVISION}. "
            "Run `oncebox migrate`, then start this process again."
        )


def schema_revision(tx: Transaction) -> str:
    for function, arguments in (("revision_for", f"'{NEEDED_REVISION}'"), ("schema_revision", "")):
        if (may_ask := tx.value(_MAY_ASK, function=function)) is None:
            continue
        if not may_ask:
            role = tx.value("SELECT current_user::text")
            raise Forbidden(f"The role {role} may not use the outbox. Run `oncebox grant {role}`.")
        return str(tx.value(f"SELECT oncebox.{function}({arguments})"))
    raise SchemaOutdated("This database has no outbox yet. Run `oncebox migrate`.")
