"""A body gets the very values that its caller gave, or nothing is recorded."""

import pytest

import oncebox
from tests.support.tools_files import apply_tools

TOOLS = """
import decimal, typing
import pydantic
from pydantic import BaseModel, Field

got = []
Cents = typing.Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)]

class Patch(BaseModel):
    email: str | None = None
    phone: str | None = None
    dry_run: bool = Field(False, serialization_alias="dryRun")

class Cat(BaseModel):
    sort: typing.Literal["cat"] = "cat"

class Dog(BaseModel):
    sort: typing.Literal["dog"] = "dog"

class Hidden(BaseModel):
    note: str = Field("", exclude=True)

@oncebox.effect(repeat="upsert")
def update(
    patch: Patch | None = None, pet: Cat | Dog | None = None, hidden: Hidden | None = None,
    cents: Cents | None = None, price: decimal.Decimal = decimal.Decimal("1.50"),
):
    got.append((patch and patch.model_dump(exclude_unset=True), pet, price))
"""


@pytest.fixture
def tools(box):
    return apply_tools(box, TOOLS)


def test_unset_fields_stay_unset_and_aliases_and_unions_come_through(box, tools):
    tools.update.record(box.outbox, 1, patch=tools.Patch(email="a@example.com", dry_run=True))
    box.drain()
    tools.update.record(box.outbox, 2, pet=tools.Dog(), price="2.50")
    box.drain()
    assert tools.got == [
        ({"email": "a@example.com", "dry_run": True}, None, 1.5),
        (None, tools.Dog(), 2.5),
    ]


@pytest.mark.parametrize("fields", [{"cents": 5}, {"hidden": {"note": "hi"}}])
def test_a_value_that_would_change_on_its_way_is_refused(box, tools, fields):
    with pytest.raises(
        oncebox.InvalidFunction, match=f"{next(iter(fields))} would not reach the body"
    ):
        tools.update.record(box.outbox, 1, **fields)
    assert box.counts() == {}


def test_a_decimal_is_a_number_by_every_way_in(box, tools):
    with pytest.raises(oncebox.InvalidPayload, match="price"):
        box.record("update", 1, {"price": "25"})
    assert box.outbox.tools(2, wait=0).call("update", {"price": "25.00"}).ok
    assert box.record("update", 2, {"price": 25}).outcome == "duplicate"
