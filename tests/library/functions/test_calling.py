import asyncio
import contextvars
import inspect
import logging
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pytest

import oncebox
from oncebox.client import Client
from tests.support.api import new_token
from tests.support.tools_files import apply_tools
from tests.support.waiting import PATIENCE_SECONDS

TOOLS = '''
sent = []

class CardError(Exception): ...

@oncebox.effect(repeat="at_most_once", bound=["customer_id"], refused=[CardError])
def refund(customer_id: str, charge: str, cents: int, currency: str = "EUR", *, call: oncebox.Call) -> dict:
    """Refund part of a charge.

    Args:
        customer_id: Whose charge it is.
            It comes from the ticket.
        charge: The charge's id.
        call: The attempt.
    """
    if cents > 1000:
        raise CardError("Only 1000 cents are left")
    sent.append((customer_id, charge, cents, currency))
    return {"id": f"re_{len(sent)}"}

@oncebox.effect(repeat="at_most_once", bound=["customer_id"], may_differ=["text"])
async def reply(customer_id: str, text: str):
    sent.append((customer_id, text))
'''
ANA = {"customer_id": "ANA"}


@pytest.fixture
def tools(box):
    return apply_tools(box, TOOLS)


def block(outbox, key="M-1", bound=ANA):
    return outbox.tools(key, bound, wait=PATIENCE_SECONDS)


def test_a_framework_sees_a_plain_function_without_the_bound_fields_or_the_call(tools):
    refund = tools.refund
    assert (
        str(inspect.signature(refund)) == "(charge: str, cents: int, currency: str = 'EUR') -> Any"
    )
    assert refund.__annotations__ == {"charge": str, "cents": int, "currency": str, "return": Any}
    assert refund.__doc__ == "Refund part of a charge.\n\nArgs:\n    charge: The charge's id."
    assert (inspect.isfunction(refund), hasattr(refund, "__wrapped__")) == (True, False)
    assert (inspect.iscoroutinefunction(tools.reply), tools.reply.__doc__) == (True, "Reply.")
    assert refund.body("ANA", "ch_1", 5, call=oncebox.Call()) == {"id": "re_1"}


def test_a_refusal_is_corrected_and_a_redelivery_sends_nothing(box, tools):
    box.dispatch()
    with block(box.outbox):
        refused, corrected = tools.refund("ch_1", 9000), tools.refund(charge="ch_1", cents="500")
    with block(box.outbox):
        refused_again, same = tools.refund("ch_1", 9000), tools.refund("ch_1", 500, "EUR")
        other = tools.refund("ch_1", 600)
    for each in (refused, refused_again):
        assert "Only 1000 cents are left); you may correct the fields" in each
    assert corrected == same == {"id": "re_1"}
    assert ("not carried out" in other, 'its result is {"id":"re_1"}' in other) == (True, True)
    assert [word for word in ("M-1", "ANA") if word in refused + refused_again + other] == []
    assert tools.sent == [("ANA", "ch_1", 500, "EUR")]


def test_a_models_mistakes_come_back_as_sentences(box, tools):
    with block(box.outbox):
        assert "cents: Input should be a valid integer" in tools.refund("ch_1", "five")
        assert "cents: is required" in tools.refund("ch_1")
        assert "note: is not a field" in tools.refund("ch_1", 5, note="x")
        assert "customer_id: is set for you" in tools.refund("ch_1", 5, customer_id="BOB")
        assert "each once" in tools.refund("ch_1", 5, charge="ch_2")
    assert box.counts() == {}


def test_outside_its_block_a_call_raises_and_logs(box, tools, caplog):
    with block(box.outbox), ThreadPoolExecutor(1) as thread:
        late = contextvars.copy_context()
        with pytest.raises(oncebox.NoBlock, match="outside a block"):
            thread.submit(tools.refund, "ch_1", 5).result()
    with pytest.raises(oncebox.NoBlock, match="after its block had ended"):
        late.run(tools.refund, "ch_1", 5)
    with box.outbox.tools("M-1", ANA, kinds=["reply"]), pytest.raises(oncebox.UnknownKind):
        tools.refund("ch_1", 5)
    errors = [each.message for each in caplog.records if each.levelno == logging.ERROR]
    assert [each.startswith("The tool refund failed") for each in errors] == [True] * 3
    assert (box.counts(), tools.sent) == ({}, [])


def test_a_plan_collects_and_commits_with_the_decision(box, tools):
    with box.outbox.plan("M-1", ANA) as plan:
        assert "is planned" in tools.refund("ch_1", 5)
        asyncio.run(tools.reply("Done."))
        assert 'stands instead: text = "Done."' in asyncio.run(tools.reply("All done."))
    assert box.counts() == {}
    with box.engine.begin() as connection:
        assert len(plan.record(connection).effects) == 2
    box.drain()
    assert sorted(tools.sent, key=len) == [("ANA", "Done."), ("ANA", "ch_1", 5, "EUR")]


def test_an_async_outbox_serves_sync_and_async_functions_of_two_events_at_once(box, tools):
    async def handle(outbox, name):
        async with block(outbox, f"M-{name}", {"customer_id": name}):
            on_the_loop = tools.refund("ch_1", 5)
            in_a_thread = await asyncio.to_thread(tools.refund, "ch_1", 5)
            return on_the_loop == in_a_thread.receipt.result, await tools.reply(name)

    async def both():
        outbox = oncebox.AsyncOutbox(box.url)
        answers = await asyncio.gather(handle(outbox, "A"), handle(outbox, "B"))
        await outbox.engine.dispose()
        return answers

    box.dispatch()
    assert asyncio.run(both()) == [(True, None)] * 2
    assert sorted(tools.sent) == [
        ("A", "A"),
        ("A", "ch_1", 5, "EUR"),
        ("B", "B"),
        ("B", "ch_1", 5, "EUR"),
    ]


def test_it_works_through_the_client(box, api, tools):
    box.dispatch()
    with Client(api.url, new_token(box, "agent")) as client:
        with client.tools("M-1", ANA, run={"conversation": "T-1"}, wait=PATIENCE_SECONDS):
            assert "you may correct" in tools.refund("ch_1", 9000)
            assert tools.refund("ch_1", 5) == {"id": "re_1"}
        assert tools.reply.record(
            client, "M-2", text="Hi", run={"conversation": "T-1"}, **ANA
        ).created
        kinds = [each.kind for each in client.effects(conversation="T-1")]
        assert kinds == ["refund", "refund", "reply"]


def test_record_needs_no_block_and_shares_its_callers_transaction(box, tools):
    async def record_async():
        outbox = oncebox.AsyncOutbox(box.url)
        async with outbox.engine.begin() as connection:
            receipt = await tools.refund.record(connection, key="B", charge="ch_1", cents=5, **ANA)
        await outbox.engine.dispose()
        return receipt

    with box.engine.connect() as connection:
        assert tools.refund.record(connection, "A", charge="ch_1", cents=5, **ANA).created
        with pytest.raises(oncebox.InvalidPayload, match="customer_id: is required"):
            tools.refund.record(connection, "A", charge="ch_1", cents=5)
        connection.rollback()
    assert box.get(asyncio.run(record_async())).payload["currency"] == "EUR"
    assert box.counts() == {"proposed": 1}


def test_a_call_for_later_does_not_wait_and_its_first_time_stands(box, tools):
    first = datetime(2099, 1, 1, tzinfo=UTC)
    for run_at in (first, first + timedelta(days=1)):
        with block(box.outbox):
            said = tools.refund.at(run_at, "ch_1", 5)
    assert "its time is 2099-01-01T00:00:00" in said
    assert box.get(1).run_at == first


def test_a_persons_correction_is_not_passed_off_as_the_calls_result(box):
    tools = apply_tools(
        box,
        """
        @oncebox.effect(repeat="upsert", policy=[])
        def pay(cents: int):
            return cents
        """,
    )

    def pay():
        with block(box.outbox, bound={}):
            return tools.pay(500)

    box.dispatch()
    assert "waits for a person's approval" in pay()
    box.cli("approve", 1, "--set", "cents=300")
    assert "stands instead: cents = 300. Result: 300" in pay()


def test_rich_types_reach_the_body_as_they_were_declared(box):
    tools = apply_tools(
        box,
        """
        import dataclasses, datetime, decimal, enum, typing, uuid
        import pydantic

        class Speed(enum.Enum):
            FAST = "fast"

        class Line(pydantic.BaseModel):
            sku: str = pydantic.Field(alias="SKU")
            price: decimal.Decimal

        @dataclasses.dataclass
        class Shipment:
            day: datetime.date
            lines: list[Line]

        @oncebox.effect(repeat="upsert", policy=[{"name": "a", "when": "payload.n < 9", "then": "allow"}])
        def ship(
            lines: "list[Line]", /, day: datetime.date, json: set[str], key: dict[int, uuid.UUID],
            speed: Speed = Speed.FAST, n: int = pydantic.Field(3, gt=0), note: str | None = None,
        ):
            global got
            got = lines, day, json, key, speed, n, note
            return Shipment(day, lines)
        """,
    )
    price, code = Decimal("0.12345678901234567891"), uuid.uuid4()
    line = tools.Line(SKU="A", price=price)
    box.dispatch()
    with block(box.outbox, bound={}):
        result = tools.ship([line], "2030-01-02", {"b", "a"}, {1: code})
        raw = [{"SKU": "A", "price": str(price)}]
        assert tools.ship(raw, date(2030, 1, 2), '["a", "b"]', {"1": str(code)}, n=None) == result
    assert tools.got == ([line], date(2030, 1, 2), {"a", "b"}, {1: code}, tools.Speed.FAST, 3, None)
    assert result == {"day": "2030-01-02", "lines": [{"sku": "A", "price": price}]}


def test_a_function_that_has_changed_since_it_was_applied_says_so_to_the_integrator(box, tools):
    @oncebox.effect(repeat="at_most_once", bound=["customer_id"])
    def refund(customer_id: str, charge: str, cents: int, reason: str = ""): ...

    with block(box.outbox), pytest.raises(oncebox.CatalogError, match=r"differ in reason\. Run"):
        refund("ch_1", 5)


def test_a_conflict_that_a_catalog_key_would_avoid_says_so_only_to_the_developer(
    box, tools, caplog
):
    def record(charge, run):
        payload = ANA | {"charge": charge, "cents": 5}
        try:
            box.outbox.commit(oncebox.Intent("refund", payload, "M-1", {"id": run}))
        except oncebox.Conflict as conflict:
            return conflict.receipt.message
        return None

    record("ch_1", "first")
    said = record("ch_2", "first")
    advice = "give the kind `one_per: [charge]` or `several: 2`"
    assert (advice in caplog.text, advice in box.cli("show", 1).out) == (True, True)
    assert "several" not in said
    caplog.clear()
    assert "that request stands" in record("ch_2", "rerun")
    assert caplog.text == ""


def test_streams_that_are_read_in_turn_keep_to_their_own_events(box, tools):
    def stream(customer, on_a_thread=False):
        with box.outbox.tools(customer, {"customer_id": customer}, wait=0):
            yield
            if on_a_thread:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(contextvars.copy_context().run, tools.refund, "ch", 1).result()
            yield tools.refund(customer, 1)

    list(zip(stream("ANA"), stream("BOB"), strict=True))
    with pytest.raises(oncebox.NoBlock, match="either event"), block(box.outbox, "M-9"):
        list(stream("CYD", on_a_thread=True))
    box.drain()
    assert sorted(each[:2] for each in tools.sent) == [("ANA", "ANA"), ("BOB", "BOB")]
