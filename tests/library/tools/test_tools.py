import asyncio
import json
from decimal import Decimal

import pytest
import shop
from sqlalchemy.ext.asyncio import AsyncSession

import oncebox
from tests.support.kinds import http_kind

BOUND = shop.bound(shop.ORDER)
NAME, CHARGE = shop.CHARGE


def test_no_definition_shows_the_key_or_a_bound_field(box, mail):
    plan = box.outbox.plan("ORD-2041", BOUND)
    chat, responses, anthropic = plan.openai(), plan.openai_responses(), plan.anthropic()
    assert (
        anthropic[0]["input_schema"]
        == chat[0]["function"]["parameters"]
        == responses[0]["parameters"]
    )
    assert (
        list(anthropic[0]["input_schema"]["properties"])
        == anthropic[0]["input_schema"]["required"]
        == ["amount", "currency"]
    )
    assert anthropic[0]["description"] == "Charge the customer for this order."
    for hidden in ("ORD-2041", "CUST-118", "customer_id", '"to"'):
        assert hidden not in json.dumps([chat, responses, anthropic])


def test_a_bound_field_is_hidden_behind_a_reference_too(box):
    base = {"properties": {"who": {"type": "string"}, "n": {}}, "required": ["who"]}
    box.apply(
        pay=http_kind(
            schema={"allOf": [{"$ref": "#/$defs/base"}], "$defs": {"base": base}}, bound=["who"]
        )
    )
    assert "who" not in json.dumps(box.outbox.plan("K", {"who": "me"}).openai())


def test_the_integrators_mistakes_are_raised_before_the_model_runs(box, mail):
    for arguments, options, message in [
        (("", BOUND), {}, "key is empty"),
        (("K", BOUND | {"customer": "C"}), {}, "Did you mean customer_id?"),
        (("K", BOUND | {"to": "not an address"}), {}, "A bound value is wrong"),
        (("K", {}), {}, "needs the bound field customer_id"),
        (("K", BOUND), {"kinds": ["charge"]}, "no kind named charge"),
    ]:
        with pytest.raises(oncebox.InvalidInput, match=message):
            box.outbox.tools(*arguments, **options)
    with pytest.warns(UserWarning, match=r"No tool for send_confirmation \(to\)"):
        assert [tool.name for tool in box.outbox.tools("K", {"customer_id": "C"})] == [NAME]


def test_any_field_can_be_fixed_for_one_kind(box, mail):
    tools = box.outbox.tools("K", BOUND | {"charge_customer.currency": "USD"}, wait=0)
    assert not tools.call(NAME, CHARGE).ok
    assert box.get(tools.call(NAME, '{"amount": 1}').receipt).payload["currency"] == "USD"


def test_a_plan_collects_without_touching_the_database(box):
    box.apply(order=http_kind(one_per=["sku"], may_differ=["note"]))
    plan = box.outbox.plan("EVT-9", run={"id": "r"})
    calls = [
        ({"sku": "A", "n": 19.99}, True),
        ({"sku": "A", "n": Decimal("19.990"), "note": "again"}, True),
        ({"sku": "A", "n": 2}, False),
        ({"sku": "B", "n": 2}, True),
        ({"n": 2}, False),
        ("{not json", False),
        ("[1]", False),
    ]
    assert [plan.call("order", arguments).ok for arguments, _ in calls] == [ok for _, ok in calls]
    assert "Did you mean order?" in str(plan.call("ordre", {}))
    assert box.counts() == {}
    with box.engine.begin() as connection:
        decision = plan.record(connection, run={"cost": 0.5})
    assert [receipt.idempotency_key for receipt in decision.effects] == ["EVT-9/A", "EVT-9/B"]
    assert decision.run == {"id": "r", "cost": 0.5}


def test_plans_and_tools_of_the_async_outbox(box, mail):
    async def scenario():
        outbox = oncebox.AsyncOutbox(box.url)
        plan = await outbox.plan("A", BOUND)
        await plan.acall(NAME, CHARGE)
        async with AsyncSession(outbox.engine) as session, session.begin():
            decision = await plan.record(session)
        tools = await outbox.tools("A", BOUND, wait=60)
        heard = await tools.langchain()[0].ainvoke(CHARGE)
        await outbox.engine.dispose()
        return decision.created, heard.endswith('Result: {"id":1}')

    box.dispatch()
    assert asyncio.run(scenario()) == (True, True)


def test_a_plan_refuses_at_the_call_what_it_could_not_record(box):
    box.apply(order=http_kind(one_per=["sku"]))
    plan = box.outbox.plan("EVT-9")
    results = [plan.call("order", {"sku": sku}) for sku in (1, "1", None, "/" * 90)]
    assert [result.ok for result in results] == [True, False, False, False]
    assert not any("key" in result.message for result in results)
    assert len(plan.record().effects) == 1
    with pytest.raises(oncebox.OnceboxError, match="no more calls"):
        plan.call("order", {"sku": 2})
    with pytest.raises(oncebox.InvalidInput, match="run_id"):
        box.outbox.tools("K", run={"run_id": "r"})


def test_langchain_passes_on_fields_named_like_its_own_arguments(box):
    box.apply(
        deploy=http_kind(schema={"properties": {"config": {}, "run_manager": {}, "self": {}}})
    )
    plan = box.outbox.plan("K")
    arguments = {"config": {"replicas": 3}, "run_manager": "a", "self": 1}
    plan.langchain()[0].invoke(arguments)
    assert plan.effects[0].payload == arguments


def test_a_schema_error_shows_no_bound_value(box):
    schema = {"properties": {"account": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    box.apply(pay=http_kind(schema=schema, bound=["account"]))
    assert "ACCT-1" not in str(box.outbox.plan("K", {"account": "ACCT-1"}).call("pay", {}))
