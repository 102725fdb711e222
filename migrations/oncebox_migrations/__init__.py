"""Alembic revisions for the `oncebox` schema."""

from importlib.resources import files

from alembic import command, op
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Engine

SCHEMA = "oncebox"
_MIGRATION_LOCK = 0x6F6E6365626F78  # "oncebox" in ASCII


class UnsuitableDatabase(Exception):
    """The database cannot hold an outbox."""


def upgrade(engine: Engine, target: str = "head") -> tuple[str | None, str | None]:
    """Upgrade the schema in one transaction and return its revision before and after.

    Concurrent runs take turns. A schema newer than this release is left alone.
    """
    config = Config()
    config.set_main_option("script_location", "oncebox_migrations:.")
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    # Whoever waited for the lock must see what its holder committed.
    with engine.execution_options(isolation_level="READ COMMITTED").begin() as connection:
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
        context = MigrationContext.configure(connection, opts={"version_table_schema": SCHEMA})
        before = context.get_current_revision()
        if before is None or before in known:
            config.attributes["connection"] = connection
            command.upgrade(config, target)
        return before, context.get_current_revision()


def run_scripts(*names: str) -> None:
    """Run files from `sql/` as they are, inside the current revision."""
    for name in names:
        script = files(__name__).joinpath("sql", name).read_text(encoding="utf-8")
        op.get_bind().exec_driver_sql(script, execution_options={"no_parameters": True})
