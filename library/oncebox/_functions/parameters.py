"""A function's typed parameters as a payload: its schema, and the way there and back."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import Secret, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ArgsKwargs

from oncebox._functions.source import Source
from oncebox._functions.values import essence, has_varying_default, writings
from oncebox._jsontext import dumps, loads
from oncebox._limits import checked_json
from oncebox._payload_schema import describe_faults
from oncebox.errors import InvalidPayload
from oncebox.models import Call

_FRAMEWORKS = """agents crewai fastmcp google.adk langchain langchain_core langgraph llama_index mcp
    pydantic_ai smolagents""".split()  # noqa: SIM905


class _Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title that only respells the name would get in the way of the console's own labels."""
        return False

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """If text were taken too, rules could not compare it, and "25" would be no repeat of 25."""
        either = super().decimal_schema(schema)
        return next((each for each in either.get("anyOf", ()) if each["type"] == "number"), either)

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        """The format `date-time` demands a time zone, and pydantic does not."""
        if schema.get("tz_constraint") == "aware":
            return super().datetime_schema(schema)
        return {"type": "string", "pattern": r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d"}

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", "pattern": r"^\d\d:\d\d"}

    def encode_default(self, dft: Any) -> Any:
        return float(dft) if isinstance(dft, Decimal) else super().encode_default(dft)


class Parameters:
    """`fields` are those that make up the payload. `call` names the one that takes a `Call`."""

    def __init__(self, function: Callable[..., Any], kind: str) -> None:
        self._kind, self._source = kind, Source(function)
        self._signature = inspect.signature(function)
        typed = [self._typed(each) for each in self._signature.parameters.values()]
        self.call = [each.name for each in typed if _is_call(each.annotation)]
        self.fields = {each.name: each for each in typed if each.name not in self.call}
        for each in self.fields.values():
            self._require_json(each)
        self._adapter = _adapter(list(self.fields.values()))
        self.schema = self._adapter.json_schema(schema_generator=_Schemas)

    def _typed(self, parameter: inspect.Parameter) -> inspect.Parameter:
        name, fault = parameter.name, None
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            fault = f"{parameter} has no schema. Name each parameter, with its type."
        elif parameter.annotation is parameter.empty:
            fault = f"The parameter {name} has no type. Give it one, as in `{name}: str`."
        if fault:
            raise self._source.fault(fault, parameter=name)
        try:
            annotation = self._resolved(parameter)
        except Exception as error:
            fault = f"The type of {name} cannot be read: {error}. Import it at the top of the file."
            raise self._source.fault(fault, parameter=name) from None
        if name == "tool_context" or any(map(_is_a_frameworks, _parts(annotation))):
            fault = (
                f"{name} is a framework's own context, which a dispatcher lacks. Take what you need "
                "of it as a `bound` parameter, and give that to the block."
            )
            raise self._source.fault(fault, parameter=name)
        return parameter.replace(annotation=annotation)

    def _resolved(self, parameter: inspect.Parameter) -> Any:
        """Our own names are known even where the file imports them only for a type checker."""
        ours = {"Call": Call, "oncebox": sys.modules["oncebox"]}
        scope = ours | inspect.unwrap(self._source.function).__globals__
        return get_type_hints(_stub([parameter]), scope, include_extras=True)[parameter.name]

    @cached_property
    def _returns(self) -> TypeAdapter[Any] | None:
        declared = self._signature.return_annotation
        with suppress(Exception):  # It may be a type of which no JSON can be made.
            named = inspect.Parameter("result", inspect.Parameter.KEYWORD_ONLY, annotation=declared)
            return TypeAdapter(self._resolved(named))
        return None

    def as_declared(self, result: Any) -> Any:
        """A stored result as the function's return type. The effect is done, so this never fails."""
        with suppress(Exception):
            if self._returns:
                return self._returns.validate_python(result, strict=False, by_name=True)
        return result

    def _require_json(self, parameter: inspect.Parameter) -> None:
        name, fault = parameter.name, None
        try:
            schema = (adapter := _adapter([parameter])).json_schema()
        except Exception:
            fault = f"The type of {name} has no JSON form. Take an id, and load it in the body."
        else:
            if list(schema["properties"]) != [name]:
                fault = f"{name} has an alias, which frameworks treat differently. Rename it."
            elif has_varying_default(adapter.core_schema):
                fault = (
                    f"A default in {name} is new each time, so no repeat would be recognised. "
                    "Make that value in the body, perhaps from call.provider_key."
                )
            elif '"format":"base64' in dumps(schema):
                fault = (
                    f"{name} would be decoded twice. Take it as a str, and decode it in the body."
                )
            elif '"format":"password"' in dumps(schema) or Secret in _parts(parameter.annotation):
                fault = f"{name} is a secret, and a payload is stored. Read it in the body instead."
        if fault:
            raise self._source.fault(fault, parameter=name)

    def validated(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields as their declared types, with every default filled in."""
        try:
            values: dict[str, Any] = self._adapter.validate_python(
                ArgsKwargs((), dict(fields)), strict=False
            )
        except ValidationError as error:
            faults = {
                ".".join(map(str, each["loc"]))[:80]: _FAULTS.get(each["type"], each["msg"])
                for each in error.errors()[:10]
            }
            raise InvalidPayload(describe_faults(self._kind, faults), faults) from None
        return values

    def payload(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A dispatcher validates it again, so it must be shown to give these same values."""
        values, changed = self.validated(fields), list(self.fields)
        for written in writings(values):
            payload = checked_json("payload", written)
            try:
                again = self.validated(loads(dumps(payload)))
            except InvalidPayload as error:
                changed = [name.partition(".")[0] for name in error.fields]
                continue
            if not (
                changed := [
                    name for name in values if essence(values[name]) != essence(again[name])
                ]
            ):
                return payload
        raise self._source.fault(
            f"{changed[0]} would not reach the body as it was given, so nothing was recorded. It is stored "
            "as JSON and validated again: give each part a type, exclude none, and convert in the body "
            "and not in a validator.",
            parameter=changed[0],
        )

    def arguments(self, payload: Mapping[str, Any], call: Call) -> inspect.BoundArguments:
        """What the body is called with."""
        given = self.validated(payload) | dict.fromkeys(self.call, call)
        arguments = self._signature.bind_partial()
        arguments.arguments.update(given)
        return arguments


_FAULTS = {
    "missing_keyword_only_argument": "is required",
    "missing": "is required",
    "unexpected_keyword_argument": "is not a field of this kind, so leave it out",
}


def _stub(parameters: list[inspect.Parameter]) -> Callable[..., dict[str, Any]]:
    """A function that takes these by keyword, and returns them."""

    def collect(**fields: Any) -> dict[str, Any]:
        return fields

    by_keyword = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    collect.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    collect.__annotations__ = {each.name: each.annotation for each in parameters}
    return collect


def _adapter(parameters: list[inspect.Parameter]) -> TypeAdapter[Any]:
    stub: Any = _stub(parameters)
    return TypeAdapter(stub)


def _is_call(annotation: Any) -> bool:
    return annotation is Call or get_args(annotation) in ((Call, NoneType), (NoneType, Call))


def _parts(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for part in get_args(annotation):
        yield from _parts(part)


def _is_a_frameworks(part: Any) -> bool:
    """A package of the user's own may be called `agents` too, so the class's name counts as well."""
    marked = part if isinstance(part, type) else type(part)
    is_theirs = any(f"{marked.__module__}.".startswith(f"{name}.") for name in _FRAMEWORKS)
    return (
        is_theirs
        and re.search("Context|Runtime|RunnableConfig|Injected", marked.__name__) is not None
    )
