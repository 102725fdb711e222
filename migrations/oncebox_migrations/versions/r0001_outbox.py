"""The outbox: its tables, its views and the functions that record."""

from oncebox_migrations import run_scripts

revision = "0001"
down_revision = None


def upgrade() -> None:
    run_scripts(
        "0001_tables.sql",
        "0001_access.sql",
        "0001_views.sql",
        "0001_limits.sql",
        "0001_record.sql",
        "0001_batches.sql",
    )
