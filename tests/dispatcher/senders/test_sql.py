from datetime import date
from decimal import Decimal

import pytest

from tests.support.kinds import kind
from tests.support.waiting import until

COLUMNS = {"Note %s:x": "{{ payload.note }}", "total": "{{ payload.total }}", "due": "2026-03-01"}
COLUMNS |= {"tags": ["{{ kind }}"], "all": "{{ payload }}"}


@pytest.fixture(autouse=True)
def table(box):
    box.sql(
        """CREATE SCHEMA crm;
           CREATE TABLE crm.orders (id int PRIMARY KEY, "Note %s:x" text, due date, tags text[],
               total numeric CHECK (total > 0), "all" jsonb, theirs text DEFAULT 'kept')"""
    )
    target = {"table": "crm.orders", "key_column": "id", "columns": COLUMNS}
    box.apply(save=kind("upsert", sql=target, timeout="5m"))


def test_a_row_is_upserted_with_each_value_bound_and_converted(box):
    box.sql("INSERT INTO crm.orders (id, theirs) VALUES (7, 'mine')")
    note, total = "'); DROP TABLE crm.orders; --", Decimal("12345678901234567890.01")
    for key in (7, 8):
        box.record("save", key, {"note": note, "total": total})
    box.drain()
    rest = (note, date(2026, 3, 1), ["save"], total, note)
    query = """SELECT id, theirs, "Note %s:x", due, tags, total, "all" ->> 'note' FROM crm.orders ORDER BY 1"""
    assert box.sql(query) == [(7, "mine", *rest), (8, "kept", *rest)]
    assert box.sql("SELECT xmin::text FROM crm.orders WHERE id = 8") == box.sql(
        "SELECT xmin::text FROM oncebox.effect WHERE id = 2"
    )


def test_a_row_that_the_table_refuses_fails_alone(box):
    effects = [
        box.record("save", *given)
        for given in [
            (1, {"note": "", "total": -1}),
            ("x", {"note": "", "total": 1}),
            (3, {"note": "", "total": 1}),
        ]
    ]
    box.drain()
    assert [box.get(effect).state for effect in effects] == ["failed", "failed", "done"]
    assert "check constraint" in box.get(effects[0]).reply["body"]["message"]


def test_a_missing_table_is_waited_for(box):
    box.sql("ALTER TABLE crm.orders RENAME TO later")
    effect = box.record("save", 1, {"note": "", "total": 1})
    box.dispatch()
    until(lambda: "does not exist" in (box.get(effect).reason or ""))
    box.sql("ALTER TABLE crm.later RENAME TO orders")
    assert box.settles(effect).state == "done"


def test_a_lost_lease_rolls_the_row_back_and_leaves_no_doubt(box):
    locker = box.connect()
    locker.execute("LOCK TABLE crm.orders")
    effect = box.record("save", 1, {"note": "", "total": 1})
    box.dispatch(lease_seconds=3600)
    until(lambda: box.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
    box.cli("pause", "save")
    box.sql("UPDATE oncebox.effect SET due_at = now()")
    until(lambda: "lease_lost" in box.events(effect))
    locker.commit()
    until(lambda: "late_not_sent" in box.events(effect))
    assert (box.sql("TABLE crm.orders"), box.cli("cancel", effect.id, "--json").json["state"]) == (
        [],
        "cancelled",
    )


def test_a_table_may_share_its_name_with_a_built_in_type(box):
    box.sql("CREATE TABLE line (k text PRIMARY KEY, target text)")
    box.apply(save=kind("upsert", sql={"table": "line", "key_column": "k"}))
    box.record("save")
    box.drain()
    assert box.sql("TABLE line") == [("ORD-1", None)]


def test_a_partial_unique_index_is_named_by_where(box):
    box.sql(
        "CREATE TABLE notes (key text, gone date); CREATE UNIQUE INDEX ON notes (key) WHERE gone IS NULL"
    )
    target = {"table": "notes", "key_column": "key"}
    box.apply(note=kind("upsert", sql=target))
    effect = box.record("note")
    box.dispatch()
    until(lambda: "write its condition in `where`" in (box.get(effect).reason or ""))
    box.apply(note=kind("upsert", sql=target | {"where": "gone::date IS NULL"}))
    assert (box.settles(effect).state, box.sql("TABLE notes")) == ("done", [("ORD-1", None)])
