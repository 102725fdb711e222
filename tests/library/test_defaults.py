"""Leaving a field out says the same as its default."""

import json

import pydantic
import pytest

import oncebox
from oncebox.shared.schemas import Shape
from tests.support.kinds import http_kind, kind


class Line(pydantic.BaseModel):
    sku: str
    unit: str = "box"
    parts: "list[Line]" = []


class Order(pydantic.BaseModel):
    currency: str = "EUR"
    note: str | None = None
    first: Line | None = None
    lines: list[Line]


SCHEMA = Order.model_json_schema()
SCHEMA["properties"]["assignee"] = {"type": ["string", "null"]}
SHORT = {"lines": [{"sku": "A", "parts": [{"sku": "B"}]}], "first": {"sku": "C"}}
FULL = Order(**SHORT).model_dump()


def test_sql_and_python_fill_in_what_pydantic_does(box):
    box.apply(charge=http_kind(schema=SCHEMA))
    in_sql = box.value("SELECT oncebox.spelt_out('charge', %s::jsonb)", json.dumps(SHORT))
    assert in_sql == Shape(SCHEMA, [SCHEMA]).with_defaults(SHORT) == FULL


@pytest.mark.parametrize(("first", "again"), [(SHORT, FULL), (FULL, SHORT)])
def test_a_rerun_that_spells_them_out_is_a_duplicate_also_after_erasure(
    box, provider, first, again
):
    box.apply(charge=http_kind(schema=SCHEMA, fill_defaults=False))
    box.record(payload=first)
    box.drain()
    for _ in ("kept", "erased"):
        receipt = box.record(payload=again)
        assert (receipt.outcome, receipt.differs) == ("duplicate", [])
        for change in ({"currency": "USD"}, {"assignee": None}):
            with pytest.raises(oncebox.Conflict):
                box.record(payload=again | change)
        box.cli("erase", "ORD-1")
    assert [each.json for each in provider.effects] == [first]
    plan = box.outbox.plan("E")
    assert [plan.call("charge", each).ok for each in (first, again)] == [True, True]


def test_fill_defaults_uses_them_for_every_way_in_and_frees_what_was_held(box, provider, sdk):
    sdk.charge = lambda payload, key: payload
    kinds = {
        "whole": http_kind(schema=SCHEMA),
        "field": http_kind(schema=SCHEMA, http={"json": "{{ payload.currency }}"}),
        "function": kind("upsert", schema=SCHEMA, python="sdk:charge"),
    }
    box.apply(**{name: each | {"fill_defaults": False} for name, each in kinds.items()})
    held = box.record("field", payload=SHORT)
    box.drain()
    assert box.get(held).state == "waiting"
    box.apply(**{name: each | {"fill_defaults": True} for name, each in kinds.items()})
    box.drain()
    box.record_raw("whole", "K", SHORT)
    called = box.record("function", payload=SHORT)
    box.drain()
    assert ([each.json for each in provider.effects], box.get(called).result) == (
        ["EUR", FULL],
        FULL,
    )
