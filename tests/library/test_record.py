import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

import oncebox
from tests.support.kinds import CHARGE_SCHEMA, charge_kind, http_kind


@pytest.fixture(autouse=True)
def catalog(box, provider):
    box.apply(charge=charge_kind(), refund=charge_kind(), order=http_kind(one_per=["sku", "size"]))


def test_a_rolled_back_transaction_sends_nothing(box, provider):
    with Session(box.engine) as session:
        lost = box.outbox.record(session, "charge", key="ORD-1", payload={"amount": 1})
        box.drain()
        session.rollback()
    box.record(key="ORD-2", payload={"amount": 2})
    box.drain()
    assert box.get(lost) is None
    assert [effect.json for effect in provider.effects] == [{"amount": 2}]


def test_twenty_racing_transactions_create_one_effect(box, provider):
    barrier = threading.Barrier(20)

    def race(_):
        with psycopg.connect(box.url) as connection:
            barrier.wait()
            return box.outbox.record(connection, "charge", "ORD-1", {"amount": 5})

    with ThreadPoolExecutor(20) as pool:
        receipts = list(pool.map(race, range(20)))
    box.drain()
    assert sorted(r.outcome for r in receipts) == ["created"] + ["duplicate"] * 19
    assert len({r.id for r in receipts}) == 1
    assert len(provider.requests) == 1


def test_a_racer_takes_over_when_the_first_rolls_back(box):
    first = box.connect()
    box.outbox.record(first, "charge", "ORD-1", {"amount": 1})
    with ThreadPoolExecutor() as pool:
        second = pool.submit(box.record, payload={"amount": 2})
        first.rollback()
    assert second.result().created
    assert box.get(second.result()).payload == {"amount": 2}


def test_a_duplicate_gets_the_first_payload_state_and_result(box):
    first = box.record(payload={"amount": 1780, "note": "first"})
    box.drain()
    again = box.record(payload={"note": "reworded", "amount": Decimal("1780.00")})
    assert (again.id, again.outcome, again.state) == (first.id, "duplicate", "done")
    assert (again.created, again.ok, again.result, again.differs) == (
        False,
        True,
        {"id": 1},
        ["note"],
    )
    assert box.get(first).payload["note"] == "first"
    assert box.history(first)[-1].detail["differs"] == {"note": "reworded"}


def test_a_conflict_names_its_fields_and_leaves_the_transaction_usable(box):
    first = box.record(payload={"amount": 5})
    with box.engine.begin() as connection:
        with pytest.raises(oncebox.Conflict, match="different amount, customer") as conflict:
            box.outbox.record(
                connection, "charge", "ORD-1", {"amount": 6, "customer": "C", "note": ""}
            )
        assert connection.scalar(text("SELECT 1")) == 1
    assert conflict.value.fields == ["amount", "customer"]
    assert pickle.loads(pickle.dumps(conflict.value)).receipt.id == first.id
    assert box.get(first).payload == {"amount": 5}


def test_one_key_for_two_kinds_gives_two_provider_keys(box, provider):
    assert box.record("charge").id != box.record("refund").id
    box.drain()
    assert len({effect.key for effect in provider.effects}) == 2


def test_one_per_escapes_its_fields_and_compares_numbers_by_value(box):
    def key(sku, size):
        return box.record("order", "EVT-9", {"sku": sku, "size": size})

    assert key("ABC-123", 1).idempotency_key == "EVT-9/ABC-123/1"
    assert key("ABC-123", Decimal("1.0")).outcome == "duplicate"
    keys = [key(*fields).idempotency_key for fields in [("a/b", "c"), ("a", "b/c"), ("a%2Fb", "c")]]
    assert keys == ["EVT-9/a%2Fb/c", "EVT-9/a/b%2Fc", "EVT-9/a%252Fb/c"]
    with pytest.raises(oncebox.InvalidInput, match="once per sku and size"):
        box.record("order", "EVT-9", {"sku": "ABC"})


def test_the_library_validates_first(box):
    with pytest.raises(oncebox.InvalidPayload) as refusal:
        box.record(payload={"amount": -1, "amout": 3})
    assert set(refusal.value.fields) == {"amount", "amout"}
    assert box.counts() == {}


def test_an_unknown_kind_gets_the_nearest_name(box):
    with pytest.raises(oncebox.UnknownKind, match=r"Did you mean charge\?"):
        box.record("chrage")


def test_a_rejected_payload_may_be_replaced_five_times(box, provider):
    effect = box.record_raw("charge", "ORD-1", {"amount": 0})
    outcomes = []
    for amount in range(-1, -7, -1):
        box.drain()
        query = "SELECT outcome FROM oncebox.record('charge', 'ORD-1', jsonb_build_object('amount', %s))"
        outcomes.append(box.value(query, amount))
    assert outcomes == ["replaced"] * 5 + ["conflict"]
    assert (box.get(effect).state, box.get(effect).correctable) == ("rejected", False)
    assert provider.requests == []


def test_a_corrected_payload_is_sent_under_the_same_id(box, provider):
    effect = box.record_raw("charge", "ORD-1", {"amount": "five"})
    box.drain()
    same = box.record(payload={"amount": "five"})
    assert (same.outcome, same.ok) == ("duplicate", False)
    assert "correct the fields" in same.message
    corrected = box.record(payload={"amount": 5})
    box.drain()
    assert (corrected.id, corrected.outcome, box.get(effect).state) == (effect, "replaced", "done")
    assert [effect.json for effect in provider.effects] == [{"amount": 5}]
    assert box.history(effect)[-3].detail["previous_payload"] == {"amount": "five"}


def test_a_cancelled_effect_is_not_replaced(box):
    box.cli("cancel", box.record().id)
    assert box.record().ok is False
    with pytest.raises(oncebox.Conflict):
        box.record(payload={"amount": 6})


def test_a_new_schema_applies_at_once_but_an_old_repeat_is_still_a_duplicate(box):
    box.record()
    box.apply(charge=charge_kind(schema=CHARGE_SCHEMA | {"required": ["amount", "customer"]}))
    with pytest.raises(oncebox.InvalidPayload, match="customer: is required"):
        box.record(key="ORD-2")
    assert box.record().outcome == "duplicate"
    box.apply(refund=charge_kind())
    assert box.record().outcome == "duplicate"
    with pytest.raises(oncebox.UnknownKind, match="was removed"):
        box.record(key="ORD-2")


def test_every_run_is_linked(box):
    effect = box.record(run={"id": "run-1", "step": 3, "cost": 0.02, "tools_used": ["search"]})
    box.record(run={"id": "run-2"})
    assert box.get(effect).run["tools_used"] == ["search"]
    assert [entry.run_id for entry in box.history(effect)] == ["run-1", "run-2"]
    assert [e["id"] for e in box.cli("list", "--run", "run-2", "--json").json] == [effect.id]


def test_run_at_holds_an_effect_until_then(box, provider):
    later = box.record(key="later", run_at=datetime.now(UTC) + timedelta(days=1))
    moment = datetime.now(UTC) + timedelta(seconds=1)
    soon = box.record(key="soon", run_at=moment)
    box.dispatch()
    assert box.settles(soon).finished_at >= moment
    assert box.get(later).reason.startswith("Scheduled for")
    assert len(provider.requests) == 1


def test_a_repeat_under_repeatable_read_survives_the_dispatchers_updates(box):
    first = box.record()
    connection = box.connect()
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.execute("SELECT 1")
    box.drain()
    again = box.outbox.record(connection, "charge", "ORD-1", {"amount": 5})
    connection.commit()
    assert (again.id, again.outcome, box.get(first).state) == (first.id, "duplicate", "done")


def test_wait_says_why_it_gave_up(box):
    effect = box.record()
    box.cli("pause", "charge", "--reason", "audit")
    with pytest.raises(oncebox.WaitTimeout, match=r"still proposed.*paused.*audit"):
        box.outbox.wait(effect, timeout=0.05)
    with pytest.raises(oncebox.NotFound, match="has committed"):
        box.outbox.wait(999)
    assert box.outbox.get(kind="charge", key="ORD-1").id == effect.id
