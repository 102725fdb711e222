"""Conversations: several effects in one event, corrections of refusals, twins and cancelling."""

from oncebox_migrations import run_scripts

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    run_scripts("0008_conversations.sql")
