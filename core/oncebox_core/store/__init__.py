"""Queries on the outbox's tables. They read and write in their caller's transaction."""
