"""What a caller and an operator meet when a function, or the code around it, goes wrong."""

from datetime import datetime
from decimal import Decimal

import pytest

import oncebox
from oncebox import _blocks
from tests.support.tools_files import apply_tools
from tests.support.waiting import until

TOOLS = """
import os
sent = []

@oncebox.effect(repeat="at_most_once", bound=["customer"])
def refund(customer: str, cents: int):
    if cents < 0:
        raise TypeError(f"No refund for {os.environ['SHOP_TOKEN']}")
    sent.append((customer, cents))
"""


@pytest.fixture
def tools(box, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok_secret")
    return apply_tools(box, TOOLS)


def test_an_exception_is_told_with_its_message_and_the_users_own_line(box, tools):
    dispatcher = box.spawn_dispatcher()
    with box.outbox.tools("M-1", {"customer": "ana"}):
        heard = tools.refund(-1)
    message = "No refund for ${SHOP_TOKEN}"
    assert f"TypeError: {message}" in heard
    assert f"{tools.__name__}.py:8: {message}" in " ".join(box.cli("show", 1).out.split())
    until(lambda: "Traceback" in dispatcher.log)
    assert "tok_secret" not in dispatcher.log + box.everything_stored()


def test_the_shells_last_folder_and_the_name_of_the_service_are_no_secrets(box, tools, monkeypatch):
    monkeypatch.setenv("OLDPWD", "No refund")
    dispatcher = box.spawn_dispatcher()
    with box.outbox.tools("M-1", {"customer": "ana"}):
        assert "No refund for ${SHOP_TOKEN}" in tools.refund(-1)
    until(lambda: "Traceback" in dispatcher.log)
    assert "oncebox_dispatcher" in dispatcher.log


def test_bad_payloads_do_not_stop_a_good_one(box, tools):
    box.dispatch()
    for n in range(6):
        box.settles(box.record("refund", n, {"customer": "ana", "cents": -1}))
    assert box.value("SELECT count(*) FROM oncebox.breaker WHERE open_until IS NOT NULL") == 0
    box.settles(box.record("refund", "good", {"customer": "bob", "cents": 5}))
    assert tools.sent == [("bob", 5)]


def test_a_call_after_a_half_read_generator_is_not_recorded_for_its_customer(
    box, tools, monkeypatch
):
    monkeypatch.setattr(_blocks, "_READER_PATIENCE_SECONDS", 0.05)

    def stream():
        with box.outbox.tools("M-1", {"customer": "ana"}, wait=0):
            yield tools.refund(1)
            yield tools.refund(2)

    next(left := stream())
    with pytest.raises(oncebox.NoBlock):
        tools.refund(900)
    assert len(list(left)) == 1
    box.drain()
    assert tools.sent == [("ana", 1)]  # The second names the same customer, and so is stopped.


def test_a_result_has_its_declared_type_and_parameters_are_taken_as_pydantic_takes_them(box):
    tools = apply_tools(
        box,
        """
        from dataclasses import dataclass
        from datetime import datetime
        from decimal import Decimal
        from typing import TYPE_CHECKING
        from pydantic import BaseModel, Field
        if TYPE_CHECKING:
            from oncebox import Call

        @dataclass
        class Booking:
            at: datetime
            price: Decimal

        class Guest(BaseModel):
            age: int = Field(ge=0)

        @oncebox.effect(repeat="at_most_once")
        def book(at: datetime, call: "Call", guest: Guest | None = None) -> Booking:
            return Booking(at, Decimal("1.50"))
        """,
    )
    box.dispatch()
    with box.outbox.tools("M-1"):
        booking = tools.book("2027-01-05T14:00:00")
        assert "guest.age: Input should be greater than" in tools.book(
            "2027-01-06T14:00:00", {"age": -1}
        )
    assert booking == tools.Booking(datetime.fromisoformat("2027-01-05T14:00"), Decimal("1.5"))
    assert isinstance(booking.price, Decimal)
