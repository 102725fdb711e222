"""Tokens for the API."""

from oncebox_migrations import run_scripts

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_scripts("0002_tokens.sql")
