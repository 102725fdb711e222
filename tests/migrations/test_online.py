"""An upgrade goes on beside callers who record by SQL, and turns older releases away."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import psycopg
import pytest

from oncebox.shared.database import NEEDED_REVISION
from oncebox_migrations import upgrade
from oncebox_service import postgres
from tests.support.box import Box
from tests.support.waiting import until

RECORD = "SELECT to_json(oncebox.record('charge', %s, '{}'))::text"
DECIDE = """SELECT to_json(oncebox.decide(%s, '[{"kind": "charge", "payload": {}}]'))
    -> 'effects' ->> 0"""


@pytest.fixture
def box(empty_url, tmp_path):
    with Box(empty_url, tmp_path) as box:
        upgrade(box.engine, "0006")
        box.sql(
            """INSERT INTO oncebox.catalog VALUES (1, '{}', now(), 'test');
               INSERT INTO oncebox.kind_version VALUES ('charge', 1, '{}');
               INSERT INTO oncebox.kind VALUES ('charge', 1, '{}', '{}', '{}', false, '{}')"""
        )
        yield box


def test_callers_record_throughout_two_upgrades_at_once(box):
    finished = threading.Event()

    def record(connection, statement, key):
        """A call that is waiting for the lock while its function is replaced may fail."""
        for _ in range(3):
            with suppress(psycopg.ProgrammingError):
                return json.loads(connection.execute(statement, [key]).fetchone()[0])["outcome"]
        return None

    def keep_recording(statement, prefix):
        with psycopg.connect(box.url, autocommit=True, prepare_threshold=None) as connection:
            for number in count():
                for outcome in ("created", "duplicate"):
                    assert record(connection, statement, f"{prefix}-{number}") == outcome
                if finished.wait(0.005):
                    return number + 1

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_recording, *each) for each in ((RECORD, "r"), (DECIDE, "d"))]
        try:
            ends = [after for _, after in pool.map(postgres.migrate, [box.url] * 2)]
        finally:
            finished.set()
    assert ends == [NEEDED_REVISION] * 2
    assert box.counts() == {"proposed": sum(each.result() for each in callers)}


def test_an_open_transaction_delays_the_upgrade_and_not_other_callers(box):
    open_one = box.connect()
    open_one.execute(RECORD, ["open"])
    with ThreadPoolExecutor() as pool:
        migration = pool.submit(postgres.migrate, box.url)
        try:
            until(
                lambda: box.value(
                    "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation IS NOT NULL"
                )
            )
            assert json.loads(box.value(RECORD, "other"))["outcome"] == "created"
            assert not migration.done()
        finally:
            open_one.commit()
    assert migration.result() == ("0006", NEEDED_REVISION)


def test_an_index_that_was_left_half_built_is_built_again(box):
    upgrade(box.engine, "0008")
    box.sql(
        """CREATE INDEX intent_by_tenant ON oncebox.intent (kind);
           UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'oncebox.intent_by_tenant'::regclass"""
    )
    postgres.migrate(box.url)
    assert "(tenant, id)" in box.value(
        "SELECT pg_get_indexdef('oncebox.intent_by_tenant'::regclass)"
    )


def test_a_live_dispatcher_is_refused_or_drained_and_its_call_ends_first(box):
    for key in ("running", "next"):
        box.value(RECORD, key)
    claim = """UPDATE oncebox.effect SET state = 'running', lease_id = 1, due_at = now() + '1h'
               WHERE id = %s"""
    box.sql(claim, 1)
    box.sql("INSERT INTO oncebox.dispatcher (name, kinds, seen_at) VALUES ('old', '{}', now())")
    refused = box.cli("migrate")
    assert (refused.code, "older release are running: old." in refused.err) == (1, True)
    with ThreadPoolExecutor() as pool:
        migration = pool.submit(postgres.migrate, box.url, drain=True)
        try:
            until(
                lambda: box.value("SELECT count(*) FROM pg_trigger WHERE tgname = 'refuse_claims'")
            )
            with pytest.raises(psycopg.Error, match="being upgraded"):
                box.sql(claim, 2)
            assert json.loads(box.value(RECORD, "meanwhile"))["outcome"] == "created"
            assert box.value("TABLE oncebox.alembic_version") == "0006"
        finally:
            box.sql("UPDATE oncebox.effect SET due_at = now() WHERE id = 1")
    assert migration.result() == ("0006", NEEDED_REVISION)
    box.sql(claim, 2)
