import re
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import MetaData

import oncebox
from oncebox.shared import transactions
from oncebox.shared.database import NEEDED_REVISION
from oncebox_core.effects import holds
from oncebox_service import postgres
from tests.support.box import Box, run_cli
from tests.support.kinds import http_kind
from tests.support.paths import ROOT
from tests.support.waiting import until


def test_two_migrations_at_once_both_succeed(empty_url, tmp_path):
    with Box(empty_url, tmp_path) as box:
        box.sql("CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
        # Both must be waiting before either may begin.
        gate = box.connect()
        gate.execute("SELECT pg_advisory_xact_lock(x'6F6E6365626F78'::bigint)")
        processes = [box.spawn("migrate"), box.spawn("migrate")]

        def both_wait():
            assert [process.poll() for process in processes] == [None, None]
            return box.value("SELECT count(*) FROM pg_locks WHERE NOT granted") >= 2

        until(both_wait, lambda: [process.log for process in processes])
        gate.commit()
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda process: process.wait(), processes)) == [0, 0]
        assert sorted("up to date" in process.log for process in processes) == [False, True]
        assert box.value("TABLE oncebox.alembic_version") == NEEDED_REVISION
        assert box.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [
            ("alembic_version",)
        ]
        assert box.value("TABLE public.alembic_version") == "theirs"


def test_a_missing_schema_names_the_fix(empty_url, tmp_path):
    with Box(empty_url, tmp_path) as box:
        with pytest.raises(oncebox.SchemaOutdated, match="oncebox migrate"):
            box.record()
        dispatcher = box.spawn("dispatch")
        assert dispatcher.wait() == 1
        assert dispatcher.log == "This database has no outbox yet. Run `oncebox migrate`.\n"


def test_an_outdated_schema_names_the_fix_and_a_newer_one_works(box):
    box.sql("UPDATE oncebox.alembic_version SET version_num = '0000'")
    assert f"needs {NEEDED_REVISION}. Run `oncebox migrate`" in box.cli("list").err
    box.sql("UPDATE oncebox.alembic_version SET version_num = '9000'")
    assert box.cli("list").code == 0
    assert postgres.migrate(box.url) == ("9000", "9000")


def test_a_database_that_is_not_utf8_is_refused(box):
    box.connect(autocommit=True).execute(
        "CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'"
    )
    assert "encoded as LATIN1" in run_cli("migrate", url=box.url.rpartition("/")[0] + "/latin").err


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE oncebox.effect SET state = 'running'",
        "UPDATE oncebox.effect SET state = 'done'",
        "UPDATE oncebox.effect SET state = 'in_doubt', reason = 'x'",
        "UPDATE oncebox.effect SET state = 'waiting'",
        "UPDATE oncebox.effect SET state = 'lost', reason = 'x'",
        "UPDATE oncebox.effect SET state = 'cancelled', reason = 'x', finished_at = now(), "
        "doubt_since = now()",
        "UPDATE oncebox.history SET actor = 'someone else'",
        "DELETE FROM oncebox.history",
        "TRUNCATE oncebox.history",
        "DELETE FROM oncebox.intent",
    ],
)
def test_impossible_rows_are_refused(box, statement):
    box.apply(charge=http_kind())
    box.record()
    with pytest.raises(psycopg.IntegrityError):
        box.sql(statement)


def test_without_statistics_finding_an_event_does_not_read_its_whole_kind(box):
    """A crash makes PostgreSQL forget that a table is due to be analysed."""
    box.sql("ALTER TABLE oncebox.intent SET (autovacuum_enabled = off)")
    box.apply(charge=http_kind())
    box.record_numbered("charge", 3000)
    box.engine.dispose()
    with box.outbox.transaction() as tx:
        transactions.guard_transaction(tx, 30)
        keys = [f"K-{n}" for n in range(1, 51)]
        ranges = [holds.KeyRange("charge", key, key, f"{key}0") for key in keys]
        assert len(holds.relatives(tx, ranges)) == 50
        read = tx.value(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'intent'"
        )
    assert 50 <= read < 200


def test_the_documented_filter_keeps_alembics_autogenerate_off_the_outbox(box):
    (recipe,) = re.findall(
        r"(def include_name.*?)```", (ROOT / "docs/recording.md").read_text(), re.S
    )
    exec(recipe, names := {})
    with box.engine.connect() as connection:
        changes = [
            compare_metadata(
                MigrationContext.configure(connection, opts={"include_schemas": True} | more),
                MetaData(),
            )
            for more in ({}, {"include_name": names["include_name"]})
        ]
    assert ("remove_table" in str(changes[0]), changes[1]) == (True, [])
