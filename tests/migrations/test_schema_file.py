import re

import psycopg

from tests.support.dumps import dump
from tests.support.paths import ROOT


def test_the_schema_file_is_what_the_revisions_build(box, empty_url):
    with psycopg.connect(empty_url) as connection:
        connection.execute((ROOT / "migrations/oncebox_migrations/schema.sql").read_text())
    # PostgreSQL 18 names each NOT NULL, and a renamed table keeps the old names.
    from_file, migrated = (
        re.sub(r"CONSTRAINT \w+ (?=NOT NULL)", "", dump(url, "--schema-only")).splitlines()
        for url in (empty_url, box.url)
    )
    assert "CREATE TABLE oncebox.effect (" in migrated
    assert from_file == migrated
