"""The console's sessions, and indexes for its search."""

from oncebox_migrations import run_scripts

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    run_scripts("0006_console.sql")
