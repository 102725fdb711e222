"""Bounds, conversations, MCP servers and tenants. It rewrites no table and reads no effect."""

from oncebox_migrations import run_scripts

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    run_scripts("0008_features.sql")
