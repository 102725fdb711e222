"""Alembic revisions for the `oncebox` schema."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.resources import files

from alembic import command, op
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

SCHEMA = "oncebox"
_MIGRATION_LOCK = 0x6F6E6365626F78  # "oncebox" in ASCII
_LOCK_MILLISECONDS, _PAUSE_SECONDS, _PATIENCE_SECONDS = 150, 0.5, 300
_LOCK_FAILURES = ("55P03", "40P01")  # These are a lock timeout and a deadlock.
_LIVE_DISPATCHERS = """SELECT string_agg(name, ', ') FROM oncebox.dispatcher
    WHERE seen_at > clock_timestamp() - interval '30s'"""
_ANY_LIVE_CALL = """SELECT EXISTS (SELECT FROM oncebox.effect
    WHERE state = 'running' AND finished_at IS NULL AND due_at > clock_timestamp())"""
_REFUSE_CLAIMS = """
    CREATE OR REPLACE FUNCTION oncebox.refuse_claims() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        RAISE 'The database is being upgraded, so this dispatcher must be too. If not, run `oncebox migrate`.';
    END $$;
    CREATE OR REPLACE TRIGGER refuse_claims BEFORE UPDATE ON oncebox.effect FOR EACH ROW
        WHEN (NEW.state = 'running' AND OLD.state <> 'running') EXECUTE FUNCTION oncebox.refuse_claims()"""
_ALLOW_CLAIMS = "DROP FUNCTION IF EXISTS oncebox.refuse_claims CASCADE"


class UnsuitableDatabase(Exception):
    """The database cannot hold an outbox, or cannot be upgraded now."""


def upgrade(
    engine: Engine, target: str = "head", *, drain: bool = False
) -> tuple[str | None, str | None]:
    """Upgrade the schema, and return its revision before and after.

    Concurrent runs take turns. A schema newer than this release is left alone. One that is in use
    gets a transaction for each revision, so that nothing stays locked for more than a moment.
    With `drain`, older dispatchers are made to stop claiming. Without it, a live one is an error.
    """
    # Whoever waited for the lock must see what its holder committed.
    engine = engine.execution_options(isolation_level="READ COMMITTED")
    with _turn(engine) as connection:
        if (before := _revision(connection)) is None:
            command.upgrade(_config(connection), target)
            return None, _revision(connection)
    scripts = ScriptDirectory.from_config(_config(None))
    is_known = before in {script.revision for script in scripts.walk_revisions()}
    if pending := list(scripts.iterate_revisions(target, before)) if is_known else []:
        with _no_claims(engine, drain=drain):
            for script in reversed(pending):
                if name := getattr(script.module, "prebuilt", None):
                    build_indexes(engine, _script(name))
                _impatiently(engine, partial(_apply, script.revision, script.down_revision))
    with _turn(engine) as connection:
        connection.exec_driver_sql(_ALLOW_CLAIMS)  # An earlier run may have been killed.
        return before, _revision(connection)


def _apply(revision: str, previous: object, connection: Connection) -> None:
    if _revision(connection) == previous:
        command.upgrade(_config(connection), revision)


@contextmanager
def _no_claims(engine: Engine, *, drain: bool) -> Iterator[None]:
    """An older dispatcher could not store a call's outcome in the new schema, so none may be under way."""
    with _turn(engine) as connection:
        if not drain and (names := connection.exec_driver_sql(_LIVE_DISPATCHERS).scalar()):
            raise UnsuitableDatabase(
                f"Dispatchers of an older release are running: {names}. Stop them and migrate again, "
                "or add --drain to make them stop sending. One that was killed counts for 30 seconds."
            )
    _impatiently(engine, lambda connection: connection.exec_driver_sql(_REFUSE_CLAIMS))
    try:
        while True:
            with _turn(engine) as connection:
                if not connection.exec_driver_sql(_ANY_LIVE_CALL).scalar():
                    break
            time.sleep(_PAUSE_SECONDS)
        yield
    finally:
        _impatiently(engine, lambda connection: connection.exec_driver_sql(_ALLOW_CLAIMS))


def _impatiently(engine: Engine, change: Callable[[Connection], object]) -> None:
    """While it waits for a lock, everyone else waits behind it. So it gives up soon, and tries again."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with _turn(engine) as connection:
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = {_LOCK_MILLISECONDS}")
                change(connection)
            return
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) not in _LOCK_FAILURES:
                raise
        if time.monotonic() > deadline:
            raise UnsuitableDatabase(
                "The migration could not get its locks, since some transaction that has used "
                "the outbox is still open. End it, which `oncebox doctor` helps with, and migrate again."
            )
        time.sleep(_PAUSE_SECONDS)


@contextmanager
def _turn(engine: Engine) -> Iterator[Connection]:
    with engine.begin() as connection:
        run = connection.exec_driver_sql
        if int(run("SHOW server_version_num").scalar_one()) < 140000:
            raise UnsuitableDatabase("Oncebox needs PostgreSQL 14 or later. Upgrade the server.")
        if (encoding := run("SHOW server_encoding").scalar_one()) != "UTF8":
            raise UnsuitableDatabase(
                f"The database is encoded as {encoding}, which cannot hold every payload. "
                "Use a database created with ENCODING 'UTF8'."
            )
        run(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        # IF NOT EXISTS would demand the CREATE right even where an administrator made the schema.
        if run(f"SELECT to_regnamespace('{SCHEMA}')").scalar() is None:
            run(f"CREATE SCHEMA {SCHEMA}")
        yield connection


def _revision(connection: Connection) -> str | None:
    options = {"version_table_schema": SCHEMA}
    return MigrationContext.configure(connection, opts=options).get_current_revision()


def _config(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "oncebox_migrations:.")
    return config


def _script(name: str) -> str:
    return files(__name__).joinpath("sql", name).read_text(encoding="utf-8")


def run_scripts(*names: str) -> None:
    """Run files from `sql/` as they are, inside the current revision."""
    for name in names:
        op.get_bind().exec_driver_sql(_script(name), execution_options={"no_parameters": True})


# A revision's indexes are built ahead of it, without holding up anyone who writes.
_BUILDING_LOCK = 0x6F6E6365626F79
_INDEX = re.compile(r"^(CREATE (?:UNIQUE )?INDEX) IF NOT EXISTS (\w+)([^;]*);", re.MULTILINE)


def build_indexes(engine: Engine, script: str) -> None:
    """These are the script's `CREATE INDEX IF NOT EXISTS` statements, which then find nothing to do."""
    with _alone(engine), engine.connect() as connection:
        run = connection.execution_options(
            isolation_level="AUTOCOMMIT", no_parameters=True
        ).exec_driver_sql
        for create, name, rest in _INDEX.findall(script):
            is_valid = run(
                f"SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('oncebox.{name}')"
            ).scalar()
            if is_valid is False:  # An earlier run was interrupted.
                run(f"DROP INDEX CONCURRENTLY oncebox.{name}")
            if not is_valid:
                run(f"{create} CONCURRENTLY {name}{rest}")


@contextmanager
def _alone(engine: Engine) -> Iterator[None]:
    """The lock is polled for. A statement that waited for it would be one that a build waits for."""
    with engine.begin() as connection:
        run = connection.exec_driver_sql
        run("SET LOCAL idle_in_transaction_session_timeout = 0")
        while not run(f"SELECT pg_try_advisory_xact_lock({_BUILDING_LOCK})").scalar():
            time.sleep(0.1)
        yield
