import json
import secrets
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import oncebox
from tests.support.kinds import http_kind

KIB_256 = 256 * 1024


@pytest.fixture(autouse=True)
def catalog(box):
    box.apply(charge=http_kind())


def nested(levels):
    return {"a": nested(levels - 1) if levels > 1 else 1}


def sized(size):
    """Compact JSON of exactly this many bytes, with many separators."""
    payload = {"list": [1] * 50_000, "pad": 'a "b" '}
    return payload | {"pad": payload["pad"] + " " * (size - len(compact(payload)))}


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def cyclic():
    payload = {}
    payload["self"] = payload
    return payload


BOTH_WAYS = [
    ({"key": ""}, "key is empty"),
    ({"key": "  "}, "key is empty"),
    ({"key": "k" * 256}, "256 characters; the limit is 255"),
    ({"payload": [1]}, "must be a JSON object"),
    ({"payload": nested(33)}, "more than 32 levels"),
    ({"payload": sized(KIB_256 + 1)}, "larger than 256 KiB"),
    ({"payload": {"a": "é" * (KIB_256 // 2)}}, "larger than 256 KiB"),
    ({"payload": {"a": [10**309]}}, "range of a double"),
    ({"run": {"thoughts": "..."}}, 'no field "thoughts"'),
    ({"run": {"cost": "cheap"}}, "run.cost must be a JSON number"),
    ({"run": {"id": "r" * 256}}, "run id has 256 characters"),
    ({"run": {"tools_used": [1]}}, "list of tool names"),
    ({"run": {"recommendations": [{"reasoning": "..."}]}}, "Each of run.recommendations"),
    ({"run": {"recommendations": ["buy"]}}, "Each of run.recommendations"),
]
LIBRARY_ONLY = [
    ({"key": None}, "key must be a string"),
    ({"key": "a\0b"}, "NUL"),
    ({"kind": "a\0b"}, "NUL"),
    ({"payload": {"a": "\0"}}, "NUL"),
    ({"payload": {"\ud800": 1}}, "lone surrogate"),
    ({"payload": {"a": float("nan")}}, "NaN"),
    ({"payload": {"a": Decimal("Infinity")}}, "NaN"),
    ({"payload": {"a": Decimal("1e-400")}}, "range of a double"),
    ({"payload": {"a": Decimal("0e-20000")}}, "range of a double"),
    ({"payload": {"a": b"bytes"}}, "has a bytes"),
    ({"payload": {1: 2}}, "not a string"),
    ({"payload": cyclic()}, "levels deep"),
    ({"payload": {"a": "x" * 10**7}}, "larger than 256 KiB"),
    ({"run_at": datetime(2030, 1, 1)}, "time zone"),  # noqa: DTZ001
    ({"run_at": datetime(1900, 1, 1, tzinfo=UTC)}, "1970"),
]


def test_each_refusal_names_its_cause_and_leaves_the_transaction_usable(box):
    connection = box.connect()
    for wrong, message in BOTH_WAYS + LIBRARY_ONLY:
        with pytest.raises(oncebox.InvalidInput, match=message):
            box.outbox.record(connection, **{"kind": "charge", "key": "K", "payload": {}} | wrong)
    box.outbox.record(connection, "charge", "K", {})
    connection.commit()
    assert box.counts() == {"proposed": 1}


def test_the_sql_function_enforces_the_same_limits(box):
    for wrong, message in BOTH_WAYS:
        given = {"key": "K", "payload": {}, "run": None} | wrong
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
            box.sql(
                "SELECT * FROM oncebox.record('charge', %s, %s::jsonb, run => %s::jsonb)",
                given["key"],
                json.dumps(given["payload"]),
                json.dumps(given["run"]),
            )
    assert box.counts() == {}


def test_values_at_the_limits_are_kept_whole(box):
    widest_key = "".join(chr(0x10000 + secrets.randbelow(0x10000)) for _ in range(255))
    for key, payload in [(widest_key, nested(32)), ("K", sized(KIB_256)), ("L", {"a": 1.7e308})]:
        stored = box.get(box.record(key=key, payload=payload))
        assert stored.idempotency_key == key
        assert json.loads(json.dumps(stored.payload), parse_int=float) == payload


def test_everyday_python_values_become_json(box):
    receipt = box.record(key=2041, payload={"on": date(2026, 3, 1), "id": UUID(int=1), "t": (1, 2)})
    assert receipt.idempotency_key == "2041"
    assert box.get(receipt).payload == {"on": "2026-03-01", "id": str(UUID(int=1)), "t": [1, 2]}


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e15, 1e15) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(suppress_health_check=list(HealthCheck))
@given(st.dictionaries(TEXT, VALUES, max_size=4))
def test_any_payload_comes_back_and_repeats_as_a_duplicate(box, payload):
    key = secrets.token_hex()
    assert box.get(box.record(key=key, payload=payload)).payload == payload
    assert box.record(key=key, payload=dict(reversed(payload.items()))).outcome == "duplicate"
