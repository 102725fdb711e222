"""The tally behind reports and metrics, and what each dispatcher lacks."""

from oncebox_migrations import run_scripts

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    run_scripts("0005_measures.sql")
