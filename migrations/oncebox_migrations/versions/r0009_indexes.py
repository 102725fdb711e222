"""Indexes for the revision before, which are built while the outbox is in use."""

from oncebox_migrations import run_scripts

revision = "0009"
down_revision = "0008"
prebuilt = "0009_indexes.sql"


def upgrade() -> None:
    run_scripts("0009_indexes.sql")
