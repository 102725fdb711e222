"""JSON Schema ignores a keyword that it does not know, so a misspelt limit would be no limit."""

from collections.abc import Iterator
from typing import Any

from oncebox.errors import suggest
from oncebox_core.catalog.problems import Place, Problem

_ONE_SCHEMA = """additionalItems additionalProperties contains contentSchema else if items not
    propertyNames then unevaluatedItems unevaluatedProperties""".split()  # noqa: SIM905
_SCHEMA_LIST = ["allOf", "anyOf", "oneOf", "prefixItems"]
_SCHEMA_MAP = ["$defs", "definitions", "dependentSchemas", "patternProperties", "properties"]
_PLAIN = """$anchor $comment $dynamicAnchor $dynamicRef $id $ref $schema const contentEncoding
    contentMediaType default dependencies dependentRequired deprecated description discriminator
    enum example examples exclusiveMaximum exclusiveMinimum format maxContains maxItems maxLength
    maxProperties maximum minContains minItems minLength minProperties minimum multipleOf pattern
    readOnly required title type uniqueItems writeOnly""".split()  # noqa: SIM905
_KEYWORDS = _ONE_SCHEMA + _SCHEMA_LIST + _SCHEMA_MAP + _PLAIN


def unknown_keywords(schema: Any, place: Place = ()) -> Iterator[Problem]:
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        here = (*place, keyword)
        if keyword in _ONE_SCHEMA:
            yield from unknown_keywords(value, here)
        elif keyword in _SCHEMA_LIST or keyword in _SCHEMA_MAP:
            for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from unknown_keywords(inner, (*here, step))
        elif keyword not in _PLAIN and not keyword.startswith("x-"):
            yield Problem(here, f"Unknown schema keyword. {suggest(keyword, _KEYWORDS)}")
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        fields = schema.get("properties", {})
        for index, name in enumerate(schema.get("required", [])):
            if name not in fields:
                fault = f"No payload could fit: {name} is not a property. {suggest(name, fields)}"
                yield Problem((*place, "required", index), fault)
