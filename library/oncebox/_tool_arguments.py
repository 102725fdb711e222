"""Read a tool call's arguments by the schema, undoing what a host did to them on the way.

A model cannot mend what its host mangles. Only readings that lose nothing are made.
"""

from contextlib import suppress
from decimal import Decimal
from typing import Any

from oncebox._jsontext import parse_input
from oncebox._shapes import Shape, json_type
from oncebox.errors import InvalidInput

_CALL_IDS = ("toolCallId", "tool_call_id")
# n8n adds the fields of its chat trigger beside the call's id.
_BESIDE_A_CALL_ID = ("sessionId", "action", "chatInput")


def read_arguments(arguments: dict[str, Any], shape: Shape) -> dict[str, Any]:
    if any(name in arguments and name not in shape.fields for name in _CALL_IDS):
        added = {*_CALL_IDS, *_BESIDE_A_CALL_ID} - shape.fields.keys()
        arguments = {name: value for name, value in arguments.items() if name not in added}
    return _read_object(arguments, shape)


def _read_object(given: dict[str, Any], shape: Shape) -> dict[str, Any]:
    fields = {}
    for name, value in given.items():
        field = shape.fields.get(name) or shape.other_fields
        value = _read(value, field)
        # Some hosts fill every field, and write a null or "" for one that the model left out.
        is_filler = value in (None, "") and not _fits(value, field)
        if name in shape.required or not is_filler:
            fields[name] = value
    return fields


def _read(value: Any, shape: Shape) -> Any:
    if not _fits(value, shape):
        value = next((each for each in _other_readings(value) if _fits(each, shape)), value)
    if isinstance(value, dict):
        return _read_object(value, shape)
    return [_read(item, shape.items) for item in value] if isinstance(value, list) else value


def _other_readings(value: Any) -> list[Any]:
    if isinstance(value, str):
        with suppress(InvalidInput):
            return [parse_input({"True": "true", "False": "false"}.get(value, value), "value")]
    # A number with a fraction is not made text, since its trailing zeros are gone by now.
    return [str(value)] if type(value) is int else []


def _fits(value: Any, shape: Shape) -> bool:
    if not shape.types or json_type(value) in shape.types:
        return True
    if type(value) is int:
        return "number" in shape.types
    return isinstance(value, float | Decimal) and "integer" in shape.types and value == int(value)
