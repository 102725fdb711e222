"""Budgets, notes on runs, and the seals over the history."""

from oncebox_migrations import run_scripts

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    run_scripts("0003_audit.sql")
