"""Run, create and migrate PostgreSQL databases."""
