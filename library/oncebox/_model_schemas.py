"""A copy of a kind's schema that model APIs accept.

OpenAI, Anthropic and Gemini each refuse a whole request over one construct that they lack. So the
copy is a plain object with no references, in which every array has items and every enum a type.
It may allow more than the original does, which the gate still enforces.
"""

from collections.abc import Collection
from typing import Any

from oncebox._shapes import json_type, target_of

Schema = dict[str, Any]
_MOST_EXPANSIONS = 200
_ANYTHING = {"anyOf": [{"type": name} for name in ("string", "number", "boolean", "object")]}
_LEFT_OUT = """$anchor $comment $defs $dynamicAnchor $dynamicRef $id $ref $schema additionalItems
    allOf anyOf components const contains definitions dependencies dependentRequired
    dependentSchemas discriminator else if not oneOf patternProperties prefixItems propertyNames
    then unevaluatedItems unevaluatedProperties""".split()  # noqa: SIM905


def model_schema(schema: Schema, hidden: Collection[str]) -> Schema:
    """`hidden` names the fields of the payload that the model must not see."""
    top = _Copier(schema).copy(schema, ())
    top = _merged([top, _either(top.pop("anyOf", []))])
    top.pop("enum", None)
    top["properties"] = {n: s for n, s in top.get("properties", {}).items() if n not in hidden}
    if "required" in top:
        top["required"] = [name for name in top["required"] if name in top["properties"]]
    return {"type": "object"} | top | {"type": "object"}


class _Copier:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._expansions = 0

    def copy(self, schema: Any, within: tuple[str, ...]) -> Schema:
        """`within` has the references that are being expanded."""
        if not isinstance(schema, dict):
            return {}
        parts = [self._own(schema, within), self._referred(schema, within)]
        parts += [self.copy(part, within) for part in schema.get("allOf", [])]
        return _completed(_merged(parts))

    def _referred(self, schema: Schema, within: tuple[str, ...]) -> Schema:
        if not isinstance(target := target_of(schema, self._root), dict):
            return {}
        self._expansions += 1
        # A schema that holds itself is spelt out twice, which shows a model how it goes on.
        if within.count(schema["$ref"]) < 2 and self._expansions <= _MOST_EXPANSIONS:
            return self.copy(target, (*within, schema["$ref"]))
        return {key: target[key] for key in ("type", "title", "description") if key in target}

    def _own(self, schema: Schema, within: tuple[str, ...]) -> Schema:
        own = {key: value for key, value in schema.items() if key not in _LEFT_OUT}
        if "const" in schema:
            own["enum"] = [schema["const"]]
        if "properties" in own:
            fields = own["properties"].items()
            own["properties"] = {n: self.copy(s, within) for n, s in fields if s is not False}
        if "patternProperties" in schema:
            own.pop("additionalProperties", None)
        if isinstance(own.get("additionalProperties"), dict):
            own["additionalProperties"] = self.copy(own["additionalProperties"], within)
        items = own.pop("items", [])
        items = [*schema.get("prefixItems", []), *(items if isinstance(items, list) else [items])]
        if copies := [copied for each in items if (copied := self.copy(each, within))]:
            own["items"] = _any_of(copies)
        if choices := [*schema.get("anyOf", []), *schema.get("oneOf", [])]:
            own["anyOf"] = [self.copy(choice, within) for choice in choices]
        return own


def _completed(schema: Schema) -> Schema:
    if "enum" in schema and "type" not in schema:
        types = list(dict.fromkeys(map(json_type, schema["enum"])))
        types = [name for name in types if name != "integer" or "number" not in types]
        schema["type"] = types[0] if len(types) == 1 else types
    if "array" in schema.get("type", ()) and schema.get("items", _ANYTHING) == _ANYTHING:
        schema["items"] = _ANYTHING
    return schema


def _merged(parts: list[Schema]) -> Schema:
    """One schema for parts that all apply. Where they differ, the first has its way."""
    whole: Schema = {}
    for part in parts:
        for key, value in part.items():
            if key == "properties" and key in whole:
                names = dict.fromkeys([*whole[key], *value])
                whole[key] = {n: _merged([whole[key].get(n, {}), value.get(n, {})]) for n in names}
            elif key == "required" and key in whole:
                whole[key] = list(dict.fromkeys([*whole[key], *value]))
            elif key not in whole or whole[key] is _ANYTHING:
                whole[key] = value
    return whole


def _either(choices: list[Schema]) -> Schema:
    """One object for several choices. It has all their fields, and requires what each requires."""
    if not choices:
        return {}
    choices = [_merged([choice, _either(choice.get("anyOf", []))]) for choice in choices]
    fields: dict[str, list[Schema]] = {}
    for choice in choices:
        for name, field in choice.get("properties", {}).items():
            fields.setdefault(name, []).append(field)
    return {
        "properties": {name: _any_of(forms) for name, forms in fields.items()},
        "required": [n for n in fields if all(n in each.get("required", []) for each in choices)],
    }


def _any_of(choices: list[Schema]) -> Schema:
    distinct = [each for place, each in enumerate(choices) if each not in choices[:place]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
