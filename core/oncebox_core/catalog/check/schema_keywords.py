"""JSON Schema ignores a keyword that it does not know, so a misspelt limit would be no limit."""

from collections.abc import Iterator
from typing import Any

from oncebox.errors import suggest
from oncebox_core.catalog.problems import Problem
from oncebox_core.catalog.schemas import ONE_SCHEMA, SCHEMA_LIST, SCHEMA_MAP, subschemas

_PLAIN = """$anchor $comment $dynamicAnchor $dynamicRef $id $ref $schema const contentEncoding
    contentMediaType default dependencies dependentRequired deprecated description discriminator
    enum example examples exclusiveMaximum exclusiveMinimum format maxContains maxItems maxLength
    maxProperties maximum minContains minItems minLength minProperties minimum multipleOf pattern
    readOnly required title type uniqueItems writeOnly""".split()  # noqa: SIM905
_KEYWORDS = ONE_SCHEMA + SCHEMA_LIST + SCHEMA_MAP + _PLAIN


def is_keyword(name: str) -> bool:
    return name in _KEYWORDS or name.startswith("x-")


def unknown_keywords(document: dict[str, Any]) -> Iterator[Problem]:
    for place, schema in subschemas(document):
        for keyword in schema:
            if not is_keyword(keyword):
                fault = f"Unknown schema keyword. {suggest(keyword, _KEYWORDS)}"
                yield Problem((*place, keyword), fault)
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            fields = schema.get("properties", {})
            for index, name in enumerate(schema.get("required", [])):
                if name not in fields:
                    fault = (
                        f"No payload could fit: {name} is not a property. {suggest(name, fields)}"
                    )
                    yield Problem((*place, "required", index), fault)
