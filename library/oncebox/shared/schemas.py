"""A payload's JSON Schema: what it declares, and what is wrong with a payload."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any
from urllib.parse import unquote

from oncebox.errors import InvalidInput
from oncebox.shared.jsontext import parse_input


class Shape:
    """All that a schema says about one place in a payload."""

    def __init__(self, root: dict[str, Any], schemas: list[Any]) -> None:
        self._root = root
        self._given = schemas
        self.schemas: list[dict[str, Any]] = []
        while schemas:
            schema, *schemas = schemas
            if isinstance(schema, dict) and not any(schema is seen for seen in self.schemas):
                self.schemas.append(schema)
                schemas += [
                    target_of(schema, root),
                    schema.get("then"),
                    schema.get("else"),
                    *schema.get("dependentSchemas", {}).values(),
                ]
                schemas += [s for word in ("allOf", "anyOf", "oneOf") for s in schema.get(word, [])]

    @cached_property
    def types(self) -> frozenset[str]:
        found: set[str] = set()
        for schema in self.schemas:
            if declared := schema.get("type"):
                found.update([declared] if isinstance(declared, str) else declared)
            elif "enum" in schema or "const" in schema:
                found.update(map(json_type, schema.get("enum", [schema.get("const")])))
        return frozenset(found - {"integer"} if "number" in found else found)

    @cached_property
    def fields(self) -> dict[str, "Shape"]:
        return self._fields_of(self.schemas)

    def _fields_of(self, parts: list[dict[str, Any]]) -> dict[str, "Shape"]:
        declared: dict[str, list[Any]] = {}
        for schema in parts:
            for name, field in schema.get("properties", {}).items():
                declared.setdefault(name, []).append(field)
        return {name: Shape(self._root, schemas) for name, schemas in declared.items()}

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(name for schema in self.schemas for name in schema.get("required", []))

    @cached_property
    def names_every_field(self) -> bool:
        """A schema that lists properties is closed, unless it says otherwise."""
        is_closed = any(schema.get("additionalProperties") is False for schema in self.schemas)
        choices = (c for s in self.schemas for word in ("anyOf", "oneOf") for c in s.get(word, []))
        return (
            (is_closed or bool(self.fields))
            and not any(choice in (True, {}, {"type": "object"}) for choice in choices)
            and not any(
                schema.get("patternProperties")
                or schema.get("additionalProperties", False) is not False
                or schema.get("unevaluatedProperties", False) is not False
                for schema in self.schemas
            )
        )

    def undeclared(self, value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
        """The paths of the fields that nobody declared, which no rule would have looked at."""
        if not self.schemas:
            return
        if isinstance(value, list):
            for place, item in enumerate(value):
                yield from self.items.undeclared(item, (*path, str(place)))
        for name, item in value.items() if isinstance(value, dict) else ():
            shape = self.fields.get(name)
            if shape is None and self.names_every_field and name not in self.required:
                yield (*path, name)
            elif isinstance(item, dict | list):
                yield from (shape or self.other_fields).undeclared(item, (*path, name))

    @cached_property
    def other_fields(self) -> "Shape":
        schemas = [schema.get("additionalProperties") for schema in self.schemas]
        patterned = [s for each in self.schemas for s in each.get("patternProperties", {}).values()]
        return Shape(self._root, schemas + patterned)

    @cached_property
    def items(self) -> "Shape":
        leading = [s for schema in self.schemas for s in schema.get("prefixItems", [])]
        return Shape(self._root, [schema.get("items") for schema in self.schemas] + leading)

    def with_defaults(self, value: Any, *, nulls: bool = True) -> Any:
        """The value with each field that it leaves out, and that has a default, filled in.

        The SQL function of this name does the same, in order to recognise a repeat.
        """
        if isinstance(value, list):
            return [self._certain_items.with_defaults(item, nulls=nulls) for item in value]
        if not isinstance(value, dict):
            return value
        filled = dict(value)
        for name, field in self._certain_fields.items():
            if name in value:
                filled[name] = field.with_defaults(value[name], nulls=nulls)
            elif defaults := [part["default"] for part in field.certain if "default" in part]:
                filled |= {name: defaults[0]} if nulls or defaults[0] is not None else {}
        return filled

    @cached_property
    def certain(self) -> list[dict[str, Any]]:
        """The schemas that apply whatever the value. An `anyOf` of one schema and null is that schema."""
        parts: list[dict[str, Any]] = []
        waiting = list(self._given)
        while waiting:
            if isinstance(part := waiting.pop(0), dict) and part not in parts:
                parts.append(part)
                choices = [*part.get("anyOf", []), *part.get("oneOf", [])]
                choices = [choice for choice in choices if choice != {"type": "null"}]
                waiting += [target_of(part, self._root), *part.get("allOf", [])]
                waiting += choices if len(choices) == 1 else []
        return parts

    @cached_property
    def _certain_fields(self) -> dict[str, "Shape"]:
        return self._fields_of(self.certain)

    @cached_property
    def _certain_items(self) -> "Shape":
        return Shape(self._root, [part.get("items") for part in self.certain])


def json_type(value: object) -> str:
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return "null" if value is None else names.get(type(value), "number")


def target_of(schema: dict[str, Any], root: dict[str, Any]) -> Any:
    """What the schema's `$ref` points to, or None."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(place): item for place, item in enumerate(found)}
        found = found.get(name) if isinstance(found, dict) else None
    return found


_LONGEST_FAULT = 240
_UNDECLARED = "is not a field of this kind, so leave it out"


class Typed(str):
    """A field's value as a person typed it. The schema says whether it is text or JSON."""


class PayloadSchema:
    def __init__(self, document: dict[str, Any]) -> None:
        # This is imported late, since it takes memory and a gateway checks no payload.
        import jsonschema_rs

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


def _faults(error: Any) -> Iterator[tuple[str, str]]:
    from jsonschema_rs import ValidationErrorKind as Kind

    def field(*more: str) -> str:
        return ".".join(map(str, [*error.instance_path, *more]))[:80] or "payload"

    if isinstance(error.kind, Kind.Required):
        yield field(error.kind.property), "is required"
    elif isinstance(error.kind, Kind.AdditionalProperties):
        for name in error.kind.unexpected:
            yield field(name), _UNDECLARED
    elif isinstance(error.kind, Kind.AnyOf | Kind.OneOfNotValid) and (
        meant := _nearest_choice(error)
    ):
        yield from (fault for each in meant for fault in _faults(each))
    elif not error.instance_path:  # The message would quote the payload, bound fields and all.
        yield field(), f"does not meet the schema's {error.schema_path[-1]}"
    elif len(error.message) > _LONGEST_FAULT:
        # The message opens with the value and closes with the rule.
        yield field(), f"{error.message[:60]} ... {error.message[-120:]}"
    else:
        yield field(), error.message


def _nearest_choice(error: Any) -> list[Any]:
    """The faults under the `anyOf` choice that fits the value best. A choice of another type fits worst."""
    from jsonschema_rs import ValidationErrorKind as Kind

    def distance(faults: list[Any]) -> tuple[bool, int]:
        is_other = any(
            isinstance(each.kind, Kind.Constant)
            or (isinstance(each.kind, Kind.Type) and each.instance_path == error.instance_path)
            for each in faults
        )
        return is_other, len(faults)

    return min(error.kind.context, key=distance, default=[])


def describe_faults(kind: str, faults: Mapping[str, str]) -> str:
    listed = "; ".join(f"{field}: {fault}" for field, fault in faults.items())
    return f"The payload does not fit the schema of {kind}: {listed}."
