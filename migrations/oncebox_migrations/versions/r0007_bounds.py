"""Bounds on batches and holds, defaults in repeats, grants by name, and a tighter erasure."""

from oncebox_migrations import run_scripts

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    run_scripts("0007_bounds.sql")
