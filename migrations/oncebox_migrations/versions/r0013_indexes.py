"""Indexes for the revision before, which are built while the outbox is in use."""

from oncebox_migrations import run_scripts

revision = "0013"
down_revision = "0012"
prebuilt = "0013_indexes.sql"


def upgrade() -> None:
    run_scripts("0013_indexes.sql")
