"""Many effects' SQL facts share a trip to the database, and none may suffer for that."""

from tests.support.kinds import http_kind
from tests.support.waiting import until


def apply(box, sql, **keys):
    source = {"sql": sql, "params": {"n": "{{ payload.n }}"}, **keys}
    body = {"n": "{{ payload.n }}", "fact": "{{ facts.it }}"}
    box.apply(charge=http_kind(facts={"it": source}, http={"json": body}))


def test_each_gets_its_own_answer_though_one_fails_and_one_hangs(box, provider):
    hangs = "CASE WHEN :n = 150 THEN pg_sleep(60)::text END"
    apply(box, f"select :n as n, 1 / (:n - 50) as quotient, {hangs} as nap", timeout="3s")
    box.record_numbered("charge", 300)
    box.dispatch()
    until(lambda: box.counts() == {"done": 298, "waiting": 2}, box.counts)
    assert provider.numbers() == [n for n in range(1, 301) if n not in (50, 150)]
    assert all(each.json["fact"]["n"] == each.json["n"] for each in provider.effects)


def test_a_table_that_gains_a_column_holds_no_effect(box, provider):
    box.sql("CREATE TABLE numbers AS SELECT generate_series(1, 50) AS n")
    apply(box, "select * from numbers where n = :n")
    box.record_numbered("charge", 20)
    box.dispatch()
    until(lambda: box.counts() == {"done": 20})
    box.sql("ALTER TABLE numbers ADD COLUMN note text")
    box.record_numbered("charge", 50)
    until(lambda: box.counts() == {"done": 50})
    assert box.value("SELECT count(*) FROM oncebox.history WHERE event = 'held'") == 0
