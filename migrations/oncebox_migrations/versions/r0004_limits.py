"""Shared rate limits, and requests to undo an event."""

from oncebox_migrations import run_scripts

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    run_scripts("0004_limits.sql")
