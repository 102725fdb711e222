"""What hosts do to calls, what model APIs refuse, and what schema generators write."""

import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

import oncebox
from oncebox_core.catalog.document import subschemas
from tests.support.api import post
from tests.support.kinds import http_kind

FIELDS = {
    "qty": {"type": "integer"},
    "price": {"type": "number"},
    "gift": {"type": "boolean"},
    "zip": {"type": "string"},
    "tags": {"type": "array", "items": {"type": "integer"}},
}


def test_a_tool_call_is_read_by_the_schema_while_record_and_the_api_stay_strict(box, api):
    box.apply(charge=http_kind(schema={"properties": FIELDS, "additionalProperties": False}))
    tools = box.outbox.tools("ORD-1", wait=0)
    meant = {"qty": 3, "price": 19.9, "gift": True, "zip": "10115", "tags": [1, 2]}
    mangled = {"qty": "3", "price": "19.90", "gift": "true", "zip": 10115, "tags": '["1", 2]'}
    assert tools.call("charge", mangled | {"toolCallId": "a", "sessionId": "s"}).receipt.created
    assert box.get(1).payload == meant
    assert tools.call("charge", meant | {"toolCallId": "b"}).receipt.outcome == "duplicate"
    assert (
        box.outbox.tools("ORD-2", wait=0).call("charge", {"qty": None, "price": "", "zip": ""}).ok
    )
    assert box.outbox.get(kind="charge", key="ORD-2").payload == {"zip": ""}
    for lossy in ({"qty": "3.5"}, {"qty": "007"}, {"zip": 1.10}, {"qyt": 3}, {"sessionId": "s"}):
        assert "Nothing was recorded" in str(tools.call("charge", lossy))
    with pytest.raises(oncebox.InvalidPayload):
        box.record(key="strict", payload={"qty": "3"})
    assert post(api.client("agent"), payload={"qty": "3"}).status_code == 422


class Card(pydantic.BaseModel):
    way: Literal["card"]
    token: str


class Bank(pydantic.BaseModel):
    way: Literal["bank"]
    iban: str


class Task(pydantic.BaseModel):
    owner: str
    id: pydantic.UUID4
    amount: Decimal | None = None
    file: Path | None = None
    secret: pydantic.SecretStr | None = None
    host: pydantic.IPvAnyAddress | None = None
    pair: tuple[int, str] | None = None
    anything: list = []
    payment: Annotated[Card | Bank, pydantic.Field(discriminator="way")] | None = None
    steps: "list[Task]" = []


OPENAPI = {
    "$ref": "#/components/schemas/Pet",
    "components": {
        "schemas": {
            "Pet": {
                "type": "object",
                "xml": {"name": "pet"},
                "properties": {
                    "age": {
                        "type": "integer",
                        "format": "int32",
                        "minimum": 0,
                        "exclusiveMinimum": True,
                    },
                    "size": {"type": "string", "enum": ["s"], "nullable": True},
                    "friend": {"allOf": [{"$ref": "#/components/schemas/Pet"}], "nullable": True},
                },
            }
        }
    },
}
EITHER = {
    "anyOf": [
        {
            "properties": {"to": {"type": "string"}, "tone": {"enum": ["a"]}},
            "required": ["to", "tone"],
        },
        {
            "properties": {"to": {"type": "string"}, "files": {"type": "array"}},
            "required": ["to", "files"],
        },
    ]
}


@pytest.fixture
def tools(box):
    box.apply(
        task=http_kind(schema=Task.model_json_schema(), bound=["owner"]),
        pet=http_kind(schema=OPENAPI),
        either=http_kind(schema=EITHER),
    )
    return box.outbox.tools("E", {"owner": "ana"}, wait=0)


def test_the_models_copy_has_nothing_that_an_api_refuses(tools):
    copies = {tool.name: tool.parameters for tool in tools}
    for top in copies.values():
        assert (top["type"], top.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}) == (
            "object",
            set(),
        )
        for _, part in subschemas(top):
            assert not part.keys() & {"$ref", "$defs", "oneOf", "allOf", "const", "prefixItems"}
            assert "enum" not in part or "type" in part
            assert part.get("type") != "array" or part["items"]
    assert (list(copies["either"]["properties"]), copies["either"]["required"]) == (
        ["to", "tone", "files"],
        ["to"],
    )
    task = copies["task"]["properties"]
    assert ("owner" in task, "owner" in task["steps"]["items"]["properties"]) == (False, True)


def test_the_gate_keeps_the_whole_schema(box, tools):
    step = {"owner": "ben", "id": str(uuid.uuid4())}
    for name, wrong, right in [
        ("either", {"to": "x"}, {"to": "x", "files": []}),
        ("task", {"id": "no uuid"}, {"id": step["id"], "steps": [step], "amount": "1.50"}),
        ("pet", {"age": 0}, {"age": 1, "size": None, "friend": None}),
    ]:
        assert [tools.call(name, each).ok for each in (wrong, right)] == [False, True], name
    assert box.outbox.get(kind="task", key="E").payload["owner"] == "ana"
