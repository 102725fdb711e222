"""Turn the schemas that pydantic and OpenAPI write into plain JSON Schema.

This happens before a kind is stored, so that every reader, of any release, sees one dialect.
"""

import re
from collections.abc import Iterator
from typing import Any

from oncebox_core.catalog.problems import Place

ONE_SCHEMA = """additionalItems additionalProperties contains contentSchema else if items not
    propertyNames then unevaluatedItems unevaluatedProperties""".split()  # noqa: SIM905
SCHEMA_LIST = ["allOf", "anyOf", "oneOf", "prefixItems"]
SCHEMA_MAP = ["$defs", "definitions", "dependentSchemas", "patternProperties", "properties"]
_ONLY_FOR_PEOPLE = ("xml", "externalDocs")
_FORMAT_ALIASES = {"url": "uri", "uriref": "uri-reference", "time-delta": "duration"}
# These say how a program holds a value, and no validator enforces them.
_UNENFORCED_FORMAT = re.compile(
    r"u?int(eger|8|16|32|64|128)?|float|double|number|decimal(128)?|currency|byte|binary|base64(url)?"
    r"|password|(file-|directory-)?path|name-email|multi-host-uri|json-string|color|phone|e164"
    r"|ipv(4|6|any)(address|interface|network)|zoneinfo|fraction|unix-time|timestamp|html|commonmark"
    r"|media-range|char|google-.+|cuid2?|ulid|nanoid|jwt|emoji|cidr(v[46])?"
)
_COMPONENTS = "#/components/schemas/"


def standard_schema(schema: Any) -> Any:
    """A schema that is standard already comes back equal, with its keys in the same order."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: _inner(key, value) for key, value in _with_definitions(schema).items()}
    for key in _ONLY_FOR_PEOPLE:
        schema.pop(key, None)
    if isinstance(name := schema.get("format"), str):
        schema["format"] = (
            "uuid" if re.fullmatch(r"uuid\d", name) else _FORMAT_ALIASES.get(name, name)
        )
        if _UNENFORCED_FORMAT.fullmatch(name):
            del schema["format"]
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if isinstance(schema.get("nullable"), bool) and schema.pop("nullable"):
        return _or_null(schema)
    return schema


def _inner(key: str, value: Any) -> Any:
    if key in SCHEMA_MAP and isinstance(value, dict):
        return {name: standard_schema(each) for name, each in value.items()}
    if key in ONE_SCHEMA or key in SCHEMA_LIST:
        return (
            list(map(standard_schema, value)) if isinstance(value, list) else standard_schema(value)
        )
    if key == "$ref" and isinstance(value, str):
        return value.replace(_COMPONENTS, "#/$defs/")
    return value


def _with_definitions(schema: dict[str, Any]) -> dict[str, Any]:
    match schema:
        case {"components": {"schemas": dict(shared)}, **rest}:
            return rest | {"$defs": shared}
    return schema


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema.get("type"), str) or schema.keys() & {"$ref", "const", *SCHEMA_LIST}:
        outside: dict[str, Any] = {
            key: schema.pop(key) for key in ("description", "default") if key in schema
        }
        return {"anyOf": [schema, {"type": "null"}], **outside}
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema | {"type": [schema["type"], "null"]}


def subschemas(schema: Any, place: Place = ()) -> Iterator[tuple[Place, dict[str, Any]]]:
    """The schema itself, and every one within it."""
    if not isinstance(schema, dict):
        return
    yield place, schema
    for key, value in schema.items():
        if key in SCHEMA_MAP or (isinstance(value, list) and key in (*SCHEMA_LIST, "items")):
            for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from subschemas(inner, (*place, key, step))
        elif key in ONE_SCHEMA:
            yield from subschemas(value, (*place, key))
