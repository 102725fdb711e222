"""One rule for a model's repeats, with what it remembers. It reads no effect."""

from oncebox_migrations import run_scripts

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    run_scripts("0012_repeats.sql")
