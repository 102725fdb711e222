"""Let a record that waits for the next revision go on under that revision's rules."""

from oncebox_migrations import run_scripts

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    run_scripts("0007_handover.sql")
