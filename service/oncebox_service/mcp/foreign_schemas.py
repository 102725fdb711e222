"""Turn a tool's input schema into one that `check` takes. What it cannot enforce is left out."""

from typing import Any

import jsonschema_rs

from oncebox._limits import storable
from oncebox._payload_schema import PayloadSchema
from oncebox._shapes import target_of
from oncebox_core.catalog.check.schema_keywords import is_keyword
from oncebox_core.catalog.schemas import standard_schema, subschemas
from oncebox_dispatcher.outbound.replies import plain

Schema = dict[str, Any]
_COMPOSED = {"allOf", "anyOf", "oneOf", "$ref", "if", "patternProperties", "unevaluatedProperties"}
_PARTS = {"allOf", "not", "if", "then", "else", "dependentSchemas"}


def catalog_schema(given: Schema) -> Schema:
    root: Schema = standard_schema(plain(given, storable)) | {"type": "object"}
    for _, schema in subschemas(root):
        _modernise(schema)
        for keyword, value in list(schema.items()):
            if not _is_usable(keyword, value, root):
                del schema[keyword]
    # Closing a part of a whole would refuse the fields that its other parts name.
    parts = {
        id(t)
        for at, each in subschemas(root)
        if _is_a_part(at, each, root) and (t := target_of(each, root))
    }
    for place, schema in subschemas(root):
        if not (_is_a_part(place, schema, root) or id(schema) in parts):
            _close(schema, is_root=not place)
    return root


def _modernise(schema: Schema) -> None:
    """Older drafts list a tuple's items under `items`, and mark a field as required on the field."""
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    fields = schema.get("properties")
    for name, field in fields.items() if isinstance(fields, dict) else ():
        if isinstance(field, dict) and field.get("required") is True:
            listed = schema.get("required")
            schema["required"] = list({*(listed if isinstance(listed, list) else ()), name})
            schema["required"].sort()


def _is_usable(keyword: str, value: Any, root: Schema) -> bool:
    if keyword == "$ref":
        return isinstance(value, str) and target_of({keyword: value}, root) is not None
    if keyword in ("$schema", "$id") or not is_keyword(keyword):
        return False
    inner = [place for place, _ in subschemas({keyword: value}) if place]
    if inner:  # Each schema within it is mended in its own turn.
        _blank_what_is_no_schema(value, is_many=len(inner[0]) > 1)
        return True
    try:
        PayloadSchema({keyword: value})
    except (jsonschema_rs.ValidationError, ValueError):
        return False
    return True


def _blank_what_is_no_schema(value: Any, *, is_many: bool) -> None:
    for step, each in (
        () if not is_many else value.items() if isinstance(value, dict) else enumerate(value)
    ):
        if not isinstance(each, dict | bool):
            value[step] = {}


def _is_a_part(place: tuple[Any, ...], schema: Schema, root: Schema) -> bool:
    if "$ref" in schema and "properties" in schema:
        return True
    if len(place) >= 2 and place[-2] in ("anyOf", "oneOf"):
        whole = dict(subschemas(root))[place[:-2]]
        return "properties" in whole or "allOf" in whole
    return bool(_PARTS & {*place[-2:]}) and place[-2:-1] != ("properties",)


def _close(schema: Schema, *, is_root: bool) -> None:
    """An object that names no field is meant to take any, unless it is a tool's whole input."""
    if schema.keys() & _COMPOSED or not (is_root or schema.get("properties")):
        return
    if schema.setdefault("additionalProperties", False) is False:
        for name in schema.get("required", []):
            schema.setdefault("properties", {}).setdefault(name, {})
