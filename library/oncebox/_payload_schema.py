"""A kind's JSON Schema: validate payloads, and say what type each field has."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any

import jsonschema_rs

from oncebox._jsontext import parse_input
from oncebox.errors import InvalidInput

_LONGEST_FAULT = 240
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
        if self._validator.is_valid(payload):
            return {}
        errors = self._validator.iter_errors(payload)
        return dict(islice((fault for error in errors for fault in _faults(error)), limit))

    def read(self, field: str, given: Any) -> Any:
        if not isinstance(given, Typed):
            return given
        shape = self.shape.fields.get(field)
        if shape is None or "string" not in shape.types:
            with suppress(
                InvalidInput
            ):  # What is not JSON is taken as text, for the schema to judge.
                return parse_input(given, field)
        return str(given)


def _faults(error: jsonschema_rs.ValidationError) -> Iterator[tuple[str, str]]:
    def field(*more: str) -> str:
        return ".".join(map(str, [*error.instance_path, *more]))[:80] or "payload"

    if isinstance(error.kind, _Kind.Required):
        yield field(error.kind.property), "is required"
    elif isinstance(error.kind, _Kind.AdditionalProperties):
        for name in error.kind.unexpected:
            yield field(name), "is not a field of this kind, so leave it out"
    elif not error.instance_path:  # The message would quote the payload, bound fields and all.
        yield field(), f"does not meet the schema's {error.schema_path[-1]}"
    elif len(error.message) > _LONGEST_FAULT:
        # The message opens with the value and closes with the rule.
        yield field(), f"{error.message[:60]} ... {error.message[-120:]}"
    else:
        yield field(), error.message


def describe_faults(kind: str, faults: Mapping[str, str]) -> str:
    listed = "; ".join(f"{field}: {fault}" for field, fault in faults.items())
    return f"The payload does not fit the schema of {kind}: {listed}."


class Shape:
    """All that a schema says about one place in a payload."""

    def __init__(self, root: dict[str, Any], schemas: list[Any]) -> None:
        self._root = root
        self.schemas: list[dict[str, Any]] = []
        while schemas:
            schema, *schemas = schemas
            if isinstance(schema, dict) and not any(schema is seen for seen in self.schemas):
                self.schemas.append(schema)
                schemas += [
                    self._target(schema.get("$ref")),
                    schema.get("then"),
                    schema.get("else"),
                ]
                schemas += [s for word in ("allOf", "anyOf", "oneOf") for s in schema.get(word, [])]

    def _target(self, reference: str | None) -> Any:
        if reference is None or not reference.startswith("#"):
            return None
        found: Any = self._root
        for step in reference.split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
        return found

    @cached_property
    def types(self) -> frozenset[str]:
        found: set[str] = set()
        for schema in self.schemas:
            if declared := schema.get("type"):
                found.update([declared] if isinstance(declared, str) else declared)
            elif "enum" in schema or "const" in schema:
                found.update(map(_json_type, schema.get("enum", [schema.get("const")])))
        return frozenset(found - {"integer"} if "number" in found else found)

    @cached_property
    def fields(self) -> dict[str, "Shape"]:
        declared: dict[str, list[Any]] = {}
        for schema in self.schemas:
            for name, field in schema.get("properties", {}).items():
                declared.setdefault(name, []).append(field)
        return {name: Shape(self._root, schemas) for name, schemas in declared.items()}

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(name for schema in self.schemas for name in schema.get("required", []))

    @cached_property
    def names_every_field(self) -> bool:
        """Whether a field that it does not name is likely a slip."""
        is_closed = any(schema.get("additionalProperties") is False for schema in self.schemas)
        return (is_closed or bool(self.fields)) and not any(
            schema.get("patternProperties")
            or schema.get("additionalProperties", False) is not False
            for schema in self.schemas
        )

    @cached_property
    def other_fields(self) -> "Shape":
        schemas = [schema.get("additionalProperties") for schema in self.schemas]
        patterned = [s for each in self.schemas for s in each.get("patternProperties", {}).values()]
        return Shape(self._root, schemas + patterned)

    @cached_property
    def items(self) -> "Shape":
        leading = [s for schema in self.schemas for s in schema.get("prefixItems", [])]
        return Shape(self._root, [schema.get("items") for schema in self.schemas] + leading)

    def typed(self, value: Any) -> Any:
        """The value for CEL, where a number is an int only if the schema says integer."""
        if isinstance(value, dict):
            return {k: (self.fields.get(k) or self.other_fields).typed(v) for k, v in value.items()}
        if isinstance(value, list):
            return [self.items.typed(item) for item in value]
        if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
            return value
        whole = "integer" in self.types and -(2**63) <= value < 2**63
        return int(value) if whole else float(value)


def _json_type(value: object) -> str:
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return "null" if value is None else names.get(type(value), "number")
