"""A kind as a model sees it: its bound fields, its schema, and how its arguments are read."""

import copy
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any

from oncebox import errors
from oncebox.errors import InvalidInput, suggest
from oncebox.shared.jsontext import as_text, parse_input, shortest
from oncebox.shared.limits import MAX_NAME_CHARACTERS, checked_json
from oncebox.shared.models import KindInfo
from oncebox.shared.schemas import PayloadSchema, Shape, describe_faults, json_type, target_of
from oncebox.shared.tenants import forbidden_tenant

_NUMBERED = re.compile(r"#[0-9]+\Z")


class BoundKind:
    """A kind with the caller's values for its bound fields."""

    def __init__(self, kind: KindInfo, bound: Mapping[str, Any]) -> None:
        """`bound` names a field of every kind that lists it as bound, or one as `kind.field`."""
        self.kind = kind
        self.schema = PayloadSchema(kind.schema)
        prefix = f"{kind.name}."
        given = {name: value for name, value in bound.items() if name in kind.bound}
        given |= {n.removeprefix(prefix): v for n, v in bound.items() if n.startswith(prefix)}
        for name in kind.bound:
            if bound.get(name, given.get(name)) != given.get(name):
                raise InvalidInput(
                    f"{name} and {prefix}{name} are bound to different values. Keep one."
                )
        self.values = {name: self.schema.read(name, value) for name, value in given.items()}
        self.hidden = {*kind.bound, *self.values}
        self.missing = [n for n in kind.bound if n in self.schema.shape.required - given.keys()]

    @property
    def description(self) -> str:
        return self.kind.description or f"{self.kind.name.replace('_', ' ').capitalize()}."

    @property
    def fixed_by_caller(self) -> list[str]:
        """The fields that are bound only here, and not in the catalog, each as KIND.FIELD."""
        return [f"{self.kind.name}.{name}" for name in self.values if name not in self.kind.bound]

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The kind's schema as a model gets it, without the bound fields."""
        return copy.deepcopy(model_schema(self.kind.schema, self.hidden))

    def payload(self, arguments: object, event_key: str) -> dict[str, Any]:
        """The model's arguments with the bound fields. Raises what the model can put right."""
        return self.keyable(self.with_bound(checked_json("payload", arguments)), event_key)

    def with_bound(self, arguments: dict[str, Any]) -> dict[str, Any]:
        given = read_arguments(arguments, self.schema.shape)
        self._refuse(sorted(self.hidden & given.keys()), "is set for you, so leave it out")
        return given | self.values

    def keyable(self, fields: dict[str, Any], event_key: str) -> dict[str, Any]:
        """The payload as JSON, if its `one_per` fields can be made part of the key."""
        payload = checked_json("payload", fields)
        key = "/".join([event_key, *self.identity(payload)])
        if self.kind.several and _NUMBERED.search(key):
            self._refuse(self.kind.one_per[-1:], "must not end in # and a number")
        if len(key) + len(self._last_suffix) > MAX_NAME_CHARACTERS:
            self._refuse(self.kind.one_per, "is too long")
        return payload

    def without_bound(self, stands: dict[str, Any] | None) -> dict[str, Any] | None:
        """The stored values that a model may be told of, which leaves out the bound fields."""
        if not stands or not stands.get("payload"):
            return stands
        return stands | {
            "payload": {n: v for n, v in stands["payload"].items() if n not in self.hidden}
        }

    def require_fit_key(self, event_key: str) -> None:
        is_too_long = len(event_key) + len(self._last_suffix) > MAX_NAME_CHARACTERS
        if self.kind.several and (_NUMBERED.search(event_key) or is_too_long):
            raise InvalidInput(
                f"{self.kind.name} has `several`, and adds #2 and so on to the key. So the key must "
                "leave room for that, and not end in # and a number itself. Write it otherwise."
            )

    @property
    def _last_suffix(self) -> str:
        return f"#{self.kind.several}" if self.kind.several else ""

    def _refuse(self, names: Iterable[str], fault: str) -> None:
        if faults := dict.fromkeys(names, fault):
            raise errors.InvalidPayload(describe_faults(self.kind.name, faults), faults)

    def identity(self, payload: Mapping[str, Any]) -> list[str]:
        """What `one_per` adds to the key, as the SQL function will write it."""
        plain = str | int | float | Decimal
        unfit = [name for name in self.kind.one_per if not isinstance(payload.get(name), plain)]
        self._refuse(unfit, "is required, as a string or a number")
        texts = (as_text(shortest(payload[name])) for name in self.kind.one_per)
        return [text.replace("%", "%25").replace("/", "%2F") for text in texts]

    def require_values(self) -> None:
        """Check the bound values before any model runs, since a fault in them is the programmer's."""
        if self.missing:
            raise InvalidInput(
                f"{self.kind.name} needs the bound field {self.missing[0]}. Supply it from your code."
            )
        faults = self.schema.faults(checked_json("bound", self.values), limit=1000)
        own = {name: fault for name, fault in faults.items() if name.split(".")[0] in self.values}
        if own:
            raise InvalidInput(f"A bound value is wrong. {describe_faults(self.kind.name, own)}")


def bind(
    kinds: list[KindInfo],
    bound: Mapping[str, Any] | None,
    only: Iterable[str] | None,
    tenant: str | None = None,
) -> list[BoundKind]:
    """Without `only`, a kind whose bound fields were not given is left out, with a warning."""
    bound = bound or {}
    by_name = {kind.name: BoundKind(kind, bound) for kind in kinds}
    require_bindable(by_name.values(), bound)
    # A tenant's block may call a kind that has no tenants, if its caller is not limited to tenants.
    shared = [kind for kind in kinds if tenant and not kind.per_tenant]
    if only is None:
        usable = {kind.name for kind in (*of_tenant(kinds, tenant), *shared)}
        fitting = [kind.name for kind in kinds if kind.name in usable and not kind.is_follow_up]
        names = [name for name in fitting if not by_name[name].missing] or fitting
        if left_out := [f"{n} ({by_name[n].missing[0]})" for n in fitting if n not in names]:
            message = f"No tool for {', '.join(left_out)}: give that bound field, or pass kinds=."
            warnings.warn(message, stacklevel=4)
    else:
        names = [only] if isinstance(only, str) else list(only)
    for name in names:
        if name not in by_name:
            raise errors.UnknownKind(
                f"You may record no kind named {name}. {suggest(name, by_name)}"
            )
        of_tenant([by_name[name].kind], None if by_name[name].kind in shared else tenant)
        by_name[name].require_values()
    return [by_name[name] for name in names]


def of_tenant(kinds: list[KindInfo], tenant: str | None) -> list[KindInfo]:
    """The kinds that can be recorded for this tenant, or for none. If none can, it says why."""
    misfits = {kind.name: _tenant_misfit(kind, tenant) for kind in kinds}
    if kinds and all(misfits.values()):
        raise max(
            filter(None, misfits.values()), key=lambda error: isinstance(error, errors.Forbidden)
        )
    return [kind for kind in kinds if misfits[kind.name] is None]


def _tenant_misfit(kind: KindInfo, tenant: str | None) -> errors.OnceboxError | None:
    if tenant is None:
        if kind.per_tenant and len(kind.tenants or ()) != 1:
            return InvalidInput(
                f"{kind.name} is a per_tenant kind, so say whose this is: "
                "pass tenant=, --tenant or the header X-Oncebox-Tenant."
            )
    elif not kind.per_tenant:
        return InvalidInput(
            f"{kind.name} is not a per_tenant kind, so it takes no tenant. Leave the tenant out."
        )
    elif kind.tenants is not None and tenant not in kind.tenants:
        return forbidden_tenant(tenant, kind.tenants)
    return None


def require_bindable(kinds: Iterable[BoundKind], bound: Mapping[str, Any]) -> None:
    """Refuse a bound name that no kind has, since a typo would leave that field to the model."""
    plain: set[str] = set()
    qualified: set[str] = set()
    for each in kinds:
        plain.update(each.kind.bound)
        qualified.update(f"{each.kind.name}.{field}" for field in each.schema.shape.fields)
    for name in bound.keys() - plain - qualified:
        raise InvalidInput(
            f"No kind lists {name} under `bound`. {suggest(name, sorted(plain))} "
            "To fix any other field, name it as KIND.FIELD."
        )


# A copy of a kind's schema that model APIs accept. OpenAI, Anthropic and Gemini each refuse a whole request
# over one construct that they lack. So the copy is a plain object with no references, in which every array
# has items and every enum a type. It may allow more than the original does, which the gate still enforces.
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
    """One schema for parts that all apply. Where they differ, the first wins."""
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


# Read a tool call's arguments by the schema, undoing what a host did to them on the way. A model cannot mend
# what its host mangles. Only readings that lose nothing are made.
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
