import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import oncebox
from oncebox import Intent
from tests.support.kinds import charge_kind, http_kind


@pytest.fixture(autouse=True)
def catalog(box, provider):
    box.apply(refund=charge_kind(), credit=charge_kind(), order=http_kind(one_per=["sku"]))


def decide(box, effects, **options):
    with box.engine.begin() as connection:
        return box.outbox.decide(connection, "TICKET-1", effects, **options)


@pytest.mark.parametrize("way", ["library", "sql"])
def test_batches_in_opposite_orders_do_not_deadlock(box, way):
    barrier = threading.Barrier(2)

    def record(batch):
        with psycopg.connect(box.url) as connection:
            barrier.wait()
            if way == "sql":
                query = "SELECT idempotency_key FROM oncebox.record_many(%s::jsonb)"
                return [key for (key,) in connection.execute(query, [json.dumps(batch)])]
            return [r.idempotency_key for r in box.outbox.record_many(connection, batch)]

    for event in ("A", "B", "C"):
        batch = [{"kind": "order", "key": event, "payload": {"sku": n}} for n in range(100)]
        with ThreadPoolExecutor() as pool:
            forwards, backwards = pool.map(record, [batch, batch[::-1]])
        assert forwards == backwards[::-1] == [f"{event}/{n}" for n in range(100)]
    assert box.counts() == {"proposed": 300}


def test_a_batch_is_recorded_whole_or_not_at_all(box):
    taken = box.record("refund", "Z", {"amount": 1})
    good = Intent("refund", {"amount": 1}, key="A")
    with box.engine.begin() as connection:
        for bad, error, message in [
            (Intent("refund", {"amount": 2}, key="Z"), oncebox.Conflict, "different amount"),
            (Intent("refund", {"amount": 2}, key="A"), oncebox.InvalidInput, "twice for one key"),
            (Intent("refund", {}, key="B"), oncebox.InvalidPayload, "amount: is required"),
            ({"kind": "refund", "paylod": {}}, oncebox.InvalidInput, "kind and payload"),
        ]:
            with pytest.raises(error, match=message):
                box.outbox.record_many(connection, [good, bad])
        assert box.outbox.record_many(connection, []) == []
    assert box.counts() == {"proposed": 1}
    assert box.events(taken) == ["recorded", "conflict"]


def test_a_call_takes_a_thousand_effects_and_no_more(box):
    batch = [{"kind": "order", "key": "E", "payload": {"sku": n}} for n in range(1001)]
    with box.engine.begin() as connection:
        with pytest.raises(oncebox.InvalidInput, match="at most 1,000"):
            box.outbox.record_many(connection, batch)
        with pytest.raises(oncebox.TooLarge, match="32 MiB"):
            box.outbox.record_many(connection, [Intent("refund", {"a": "x" * 250_000}, "K")] * 1000)
        assert len(box.outbox.record_many(connection, batch[:1000])) == 1000
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="at most 1,000"):
        box.sql("SELECT oncebox.record_many(%s::jsonb)", json.dumps(batch))


def test_a_rerun_that_chooses_other_effects_gets_the_first_decision(box, provider):
    assert box.outbox.decision("TICKET-1", "triage") is None
    first = decide(box, [Intent("refund", {"amount": 5})], name="triage", run={"id": "run-1"})
    box.drain()
    second = decide(box, [Intent("credit", {"amount": "?"})], name="triage", run={"id": "run-2"})
    box.drain()
    assert (first.created, second.created, second.run) == (True, False, {"id": "run-1"})
    assert [(r.kind, r.state, r.outcome) for r in second.effects] == [
        ("refund", "done", "duplicate")
    ]
    assert box.outbox.decision("TICKET-1", "triage") == second
    assert box.history(first.effects[0])[-1].run_id == "run-2"
    assert len(provider.requests) == 1


def test_deciding_to_do_nothing_is_a_decision(box):
    assert decide(box, []).created
    assert decide(box, [Intent("refund", {"amount": 5})]).effects == []
    assert decide(box, [Intent("refund", {"amount": 5})], name="another").created


def test_a_refused_decision_claims_nothing(box):
    with box.engine.begin() as connection, pytest.raises(oncebox.InvalidPayload):
        box.outbox.decide(connection, "T", [Intent("credit", {"amount": 5}), Intent("refund", {})])
    box.record("refund", "T", {"amount": 1})
    with box.engine.begin() as connection:
        with pytest.raises(oncebox.Conflict):
            box.outbox.decide(connection, "T", [Intent("refund", {"amount": 2})])
        assert box.outbox.decide(connection, "T", []).created
    assert box.counts() == {"proposed": 1}


def test_racing_decisions_have_one_winner(box):
    barrier = threading.Barrier(8)

    def race(number):
        with psycopg.connect(box.url) as connection:
            barrier.wait()
            return box.outbox.decide(connection, "T", [Intent("order", {"sku": number})])

    with ThreadPoolExecutor(8) as pool:
        decisions = list(pool.map(race, range(8)))
    assert sum(decision.created for decision in decisions) == 1
    assert len({decision.effects[0].id for decision in decisions}) == 1
    assert box.counts() == {"proposed": 1}


def test_decide_and_record_from_sql(box):
    effects = json.dumps([{"kind": "refund", "payload": {"amount": 5}}])
    query = "SELECT created, (effects[1]).kind FROM oncebox.decide('T', %s::jsonb)"
    assert box.sql(query, effects) + box.sql(query, "[]") == [(True, "refund"), (False, "refund")]
    (row,) = box.sql("""SELECT (oncebox.record('credit', 'T', '{"amount": 1}')).*""")
    assert row[1:5] == ("created", "proposed", [], None)
