"""What it takes to notice that the database has gone back in time. It reads no effect."""

from oncebox_migrations import run_scripts

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    run_scripts("0011_rewinds.sql")
