"""Providers' reports, approval links and indexed search. It rewrites no table and reads no effect."""

from oncebox_migrations import run_scripts

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    run_scripts("0010_reports.sql")
