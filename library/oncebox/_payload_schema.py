"""Validate payloads against a kind's JSON Schema."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import jsonschema_rs

from oncebox._jsontext import parse_input
from oncebox._shapes import Shape
from oncebox.errors import InvalidInput

_LONGEST_FAULT = 240
_UNDECLARED = "is not a field of this kind, so leave it out"
_Kind = jsonschema_rs.ValidationErrorKind


class Typed(str):
    """A field's value as a person typed it. The schema says whether it is text or JSON."""


class PayloadSchema:
    def __init__(self, document: dict[str, Any]) -> None:
        self.document = document
        self.shape = Shape(document, [document])
        self._validator = jsonschema_rs.validator_for(
            document, validate_formats=True, ignore_unknown_formats=False, offline=True
        )

    def faults(self, payload: Any, limit: int = 10) -> dict[str, str]:
        """What is wrong with a payload, by field. Empty if it fits."""
        errors = () if self._validator.is_valid(payload) else self._validator.iter_errors(payload)
        found = chain(
            (fault for error in errors for fault in _faults(error)),
            ((".".join(path)[:80], _UNDECLARED) for path in self.shape.undeclared(payload)),
        )
        return dict(islice(found, limit))

    def read(self, field: str, given: Any) -> Any:
        if not isinstance(given, Typed):
            return given
        shape = self.shape.fields.get(field)
        if shape is None or "string" not in shape.types:
            # What is not JSON is taken as text, for the schema to judge.
            with suppress(InvalidInput):
                return parse_input(given, field)
        return str(given)


def _faults(error: jsonschema_rs.ValidationError) -> Iterator[tuple[str, str]]:
    def field(*more: str) -> str:
        return ".".join(map(str, [*error.instance_path, *more]))[:80] or "payload"

    if isinstance(error.kind, _Kind.Required):
        yield field(error.kind.property), "is required"
    elif isinstance(error.kind, _Kind.AdditionalProperties):
        for name in error.kind.unexpected:
            yield field(name), _UNDECLARED
    elif isinstance(error.kind, _Kind.AnyOf | _Kind.OneOfNotValid) and (meant := _meant(error)):
        yield from (fault for each in meant for fault in _faults(each))
    elif not error.instance_path:  # The message would quote the payload, bound fields and all.
        yield field(), f"does not meet the schema's {error.schema_path[-1]}"
    elif len(error.message) > _LONGEST_FAULT:
        # The message opens with the value and closes with the rule.
        yield field(), f"{error.message[:60]} ... {error.message[-120:]}"
    else:
        yield field(), error.message


def _meant(error: Any) -> list[jsonschema_rs.ValidationError]:
    """The faults under the choice that the value comes nearest to. A choice of another type is far."""

    def distance(faults: list[Any]) -> tuple[bool, int]:
        is_other = any(
            isinstance(each.kind, _Kind.Constant)
            or (isinstance(each.kind, _Kind.Type) and each.instance_path == error.instance_path)
            for each in faults
        )
        return is_other, len(faults)

    return min(error.kind.context, key=distance, default=[])


def describe_faults(kind: str, faults: Mapping[str, str]) -> str:
    listed = "; ".join(f"{field}: {fault}" for field, fault in faults.items())
    return f"The payload does not fit the schema of {kind}: {listed}."
