"""Kinds that run in their caller's process, the archive, and budgets' totals. It reads no effect."""

from oncebox_migrations import run_scripts

revision = "0014"
down_revision = "0013"
prebuilt = "0014_guards.sql"


def upgrade() -> None:
    run_scripts("0014_guards.sql")
