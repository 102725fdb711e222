"""Build a revision's indexes ahead of it, without holding up anyone who writes."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine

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
