"""The catalog's MCP servers, and keys for hosts that can pass none."""

from oncebox_migrations import run_scripts

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    run_scripts("0009_mcp.sql")
