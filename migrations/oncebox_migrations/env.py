"""Alembic's entry point. `oncebox_migrations.upgrade` supplies the connection."""

from alembic import context

from oncebox_migrations import SCHEMA

context.configure(connection=context.config.attributes["connection"], version_table_schema=SCHEMA)
context.run_migrations()
