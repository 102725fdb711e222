"""What `@oncebox.effect` reads from a function: its source, docstring, parameters and keys."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from itertools import product
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, Secret, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ArgsKwargs, to_jsonable_python

from oncebox.errors import InvalidFunction, InvalidPayload, suggest
from oncebox.shared.jsontext import dumps, loads
from oncebox.shared.limits import checked_json
from oncebox.shared.models import Call
from oncebox.shared.outcomes import Promises
from oncebox.shared.schemas import describe_faults


@dataclass(frozen=True, slots=True)
class Source:
    function: Callable[..., Any]

    @property
    def file(self) -> str:
        return shown(Path(inspect.unwrap(self.function).__code__.co_filename))

    @property
    def line(self) -> int:
        return int(inspect.unwrap(self.function).__code__.co_firstlineno)

    def lines_of(self, shape: type[ast.arg] | type[ast.keyword]) -> dict[str, int]:
        """The lines of its parameters, or of its decorators' keywords. Without source, none."""
        with suppress(OSError, SyntaxError):
            node: Any = ast.parse(textwrap.dedent(inspect.getsource(self.function))).body[0]
            parts = [node.args] if shape is ast.arg else node.decorator_list
            named = [each for part in parts for each in ast.walk(part) if isinstance(each, shape)]
            # The walk goes from the outside in, and the outermost use of a name counts.
            return {str(each.arg): self.line + each.lineno - 1 for each in reversed(named)}
        return {}

    def fault(self, message: str, *, parameter: str = "", key: str = "") -> InvalidFunction:
        lines = self.lines_of(ast.arg if parameter else ast.keyword)
        line = lines.get(parameter or key, self.line)
        return InvalidFunction(f"{self.file}:{line}: {self.function.__name__}: {message}")


def shown(path: Path) -> str:
    """A path as a person in the current folder would write it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


_SECTION = re.compile(r"(Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments):?")


def without_parameters(docstring: str, names: Collection[str]) -> str:
    """Remove these parameters' entries from a docstring in Google's, NumPy's or Sphinx's style."""
    if not names:
        return docstring
    name = "|".join(map(re.escape, names))
    entry = re.compile(rf":(param|type|arg) (.*\s)?({name}):|(- )?`?({name})`?( *\(.*\))? *(:|$)")
    kept: list[str] = []
    dropped_at: int | None = None
    for line in docstring.splitlines():
        if dropped_at is not None and line.strip() and _indent(line) > dropped_at:
            continue
        dropped_at = _indent(line) if entry.match(line.lstrip()) else None
        if dropped_at is None:
            kept.append(line)
    paragraphs = "\n".join(kept).split("\n\n")
    # A heading may have lost its last entry.
    return "\n\n".join(
        each for each in paragraphs if not _SECTION.fullmatch(each.strip("-\n "))
    ).strip()


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)


def dumped(result: Any) -> Any:
    """A function's result, as JSON from which its declared type can be made again."""
    return _as_json(_ANYTHING.dump_python(result))


def json_forms(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The ways to write these values as JSON, best first. Unset fields stay unset, as a patch needs."""
    for is_sparse, by_alias in product((True, False), repeat=2):
        written = _ANYTHING.dump_python(
            values, by_alias=by_alias, exclude_unset=is_sparse, round_trip=True
        )
        yield {name: _as_json(value) for name, value in written.items()}


def comparable(value: Any) -> Any:
    """A form of the value that is equal only if the function would get the same value."""
    if isinstance(value, BaseModel):
        return type(value), comparable(dict(value))
    if dataclasses.is_dataclass(value):
        return type(value), [
            comparable(getattr(value, each.name)) for each in dataclasses.fields(value)
        ]
    if isinstance(value, Mapping):
        return {name: comparable(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(comparable, value))
    return Decimal(repr(value)) if isinstance(value, float) else value


def has_varying_default(core_schema: Any) -> bool:
    if isinstance(core_schema, list):
        return any(map(has_varying_default, core_schema))
    if not isinstance(core_schema, dict):
        return False
    make = core_schema.get("default_factory")
    if callable(make) and not core_schema.get("default_factory_takes_data"):
        return bool(comparable(make()) != comparable(make()))
    return any(map(has_varying_default, core_schema.values()))


def _as_json(value: Any) -> Any:
    """A Decimal stays a number, so that rules can compare it and 5.0 repeats 5.00."""
    if isinstance(value, dict):
        names = to_jsonable_python(dict.fromkeys(value))
        return dict(zip(names, map(_as_json, value.values()), strict=True))
    if isinstance(value, set | frozenset):  # Its order would differ in each process.
        return sorted(map(_as_json, value), key=dumps)
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value if isinstance(value, Decimal | float) else to_jsonable_python(value)


_FRAMEWORKS = """agents crewai fastmcp google.adk langchain langchain_core langgraph llama_index mcp
    pydantic_ai smolagents""".split()  # noqa: SIM905


class _Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """Leave out pydantic's titles, which only respell the name and would hide the console's own labels."""
        return False

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """A Decimal is only a number. As text, rules could not compare it, and "25" would not repeat 25."""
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


def schema_of(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    return adapter.json_schema(schema_generator=_Schemas)


def type_of(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Our own names are known even where the file imports them only for a type checker."""
    ours = {"Call": Call, "oncebox": sys.modules["oncebox"]}
    scope = ours | getattr(inspect.unwrap(function), "__globals__", {})
    return get_type_hints(_stub([parameter]), scope, include_extras=True)[parameter.name]


class ReturnType:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        with suppress(Exception):  # It may be a type of which no JSON can be made.
            declared = inspect.signature(self._function).return_annotation
            named = inspect.Parameter("result", inspect.Parameter.KEYWORD_ONLY, annotation=declared)
            return TypeAdapter(type_of(self._function, named))
        return None

    def read(self, result: Any) -> Any:
        """A stored result as this type. The effect is done, so this never fails."""
        with suppress(Exception):
            if self._adapter:
                return self._adapter.validate_python(result, strict=False, by_name=True)
        return result


class Parameters:
    """`fields` are those that make up the payload. `call` names the one that takes a `Call`."""

    def __init__(self, function: Callable[..., Any], kind: str) -> None:
        self._kind, self._source = kind, Source(function)
        self._signature = inspect.signature(function)
        typed = [self._typed(each) for each in self._signature.parameters.values()]
        self.call = [each.name for each in typed if is_call(each.annotation)]
        self.fields = {each.name: each for each in typed if each.name not in self.call}
        for each in self.fields.values():
            self._require_json(each)
        self._adapter = adapter_of(list(self.fields.values()))
        self.schema = schema_of(self._adapter)
        self.as_declared = ReturnType(function).read

    def _typed(self, parameter: inspect.Parameter) -> inspect.Parameter:
        name, fault = parameter.name, None
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            fault = f"{parameter} has no schema. Name each parameter, with its type."
        elif parameter.annotation is parameter.empty:
            fault = f"The parameter {name} has no type. Give it one, as in `{name}: str`."
        if fault:
            raise self._source.fault(fault, parameter=name)
        try:
            annotation = type_of(self._source.function, parameter)
        except Exception as error:
            fault = f"The type of {name} cannot be read: {error}. Import it at the top of the file."
            raise self._source.fault(fault, parameter=name) from None
        if is_context(name, annotation):
            fault = (
                f"{name} is a framework's own context, which a dispatcher lacks. Take what you need "
                "of it as a `bound` parameter, and give that to the block."
            )
            raise self._source.fault(fault, parameter=name)
        return parameter.replace(annotation=annotation)

    def _require_json(self, parameter: inspect.Parameter) -> None:
        name, fault = parameter.name, None
        try:
            schema = (adapter := adapter_of([parameter])).json_schema()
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
        """The fields as JSON, checked to give the same values when a dispatcher validates them again."""
        values, changed = self.validated(fields), list(self.fields)
        for written in json_forms(values):
            payload = checked_json("payload", written)
            try:
                again = self.validated(loads(dumps(payload)))
            except InvalidPayload as error:
                changed = [name.partition(".")[0] for name in error.fields]
                continue
            changed = [
                name for name in values if comparable(values[name]) != comparable(again[name])
            ]
            if not changed:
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
        return inspect.BoundArguments(self._signature, given)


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


def adapter_of(parameters: list[inspect.Parameter]) -> TypeAdapter[Any]:
    stub: Any = _stub(parameters)
    return TypeAdapter(stub)


def is_call(annotation: Any) -> bool:
    return annotation is Call or get_args(annotation) in ((Call, NoneType), (NoneType, Call))


def _parts(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for part in get_args(annotation):
        yield from _parts(part)


def is_context(name: str, annotation: Any) -> bool:
    return name == "tool_context" or any(map(_is_framework_context, _parts(annotation)))


def _is_framework_context(part: Any) -> bool:
    """Whether this type is a framework's context. The name counts too, since users have `agents` packages."""
    marked = part if isinstance(part, type) else type(part)
    is_theirs = any(f"{marked.__module__}.".startswith(f"{name}.") for name in _FRAMEWORKS)
    return is_theirs and bool(re.search("Context|Runtime|RunnableConfig|Injected", marked.__name__))


Errors = type[Exception] | Iterable[type[Exception]]


@dataclass(frozen=True, slots=True, eq=False)
class Declaration:
    """`keys` are the catalog's keys that the decorator was given."""

    name: str
    body: Callable[..., Any]
    parameters: "Parameters"
    keys: dict[str, Any]
    promises: Promises

    @property
    def source(self) -> Source:
        return Source(self.body)

    @property
    def module(self) -> str:
        return self.body.__module__

    @property
    def bound(self) -> list[str]:
        return list(self.keys.get("bound", []))

    @property
    def docstring(self) -> str:
        hidden = [*self.bound, *self.parameters.call]
        return without_parameters(inspect.getdoc(self.body) or "", hidden)

    def definition(self) -> dict[str, Any]:
        """The kind as a catalog would have it, apart from its sender."""
        described = {"description": self.docstring} if self.docstring else {}
        return described | {"schema": self.parameters.schema} | self.keys


# A declaration is known by its place, so that importing a module again replaces its functions.
_declared: dict[tuple[str, str, int], Declaration] = {}


def declare(
    body: Callable[..., Any],
    name: str | None,
    refused: Errors,
    not_sent: Errors,
    keys: dict[str, Any],
) -> Declaration:

    source = _source_of(body)
    name = name or body.__name__
    declaration = Declaration(
        name,
        body,
        parameters := Parameters(body, name),
        {key: as_key(source.fault, key, value) for key, value in keys.items()},
        promises_of(source.fault, refused, not_sent),
    )
    if taken := keys.keys() & {"schema", "function"}:
        raise source.fault("The function itself gives this key. Remove it.", key=taken.pop())
    if not isinstance(declaration.keys.get("bound", []), list):
        raise source.fault('Write `bound` as a list, such as ["customer_id"].', key="bound")
    for field in declaration.bound:
        if field not in parameters.fields:
            fault = f"It has no parameter {field}. {suggest(str(field), parameters.fields)}"
            raise source.fault(fault, key="bound")
    if declaration.keys.get("per_tenant") and "tenant" in parameters.fields:
        fault = "No model may choose the tenant. Take `call: oncebox.Call`, and read call.tenant."
        raise source.fault(fault, parameter="tenant")
    place = (declaration.module, name, source.line)
    _declared.pop(place, None)
    _declared[place] = declaration
    return declaration


def declared() -> list[Declaration]:
    """Every declaration in this process, oldest first, but for those of a module since replaced."""
    return [
        each
        for each in _declared.values()
        if inspect.unwrap(each.body).__globals__
        is getattr(sys.modules.get(each.module), "__dict__", None)
    ]


def _source_of(body: Any) -> Source:
    plain = getattr(body, "__func__", body)
    if not inspect.isfunction(inspect.unwrap(plain)):
        raise InvalidFunction(
            f"oncebox.effect takes a function, not a {type(body).__name__}. Put it directly above "
            "the `def`, below any decorator of your framework, and give its keys by name."
        )
    source = Source(plain)
    if plain is not body or plain.__qualname__.split(".")[-2:-1] not in ([], ["<locals>"]):
        raise source.fault(
            "A dispatcher has no object to call a method on. Make it a plain function."
        )
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise source.fault("It is a generator. Use return, not yield.")
    return source


Fault = Callable[..., InvalidFunction]


def promises_of(fault: Fault, refused: Errors, not_sent: Errors) -> Promises:
    promises = Promises(_errors(fault, "refused", refused), _errors(fault, "not_sent", not_sent))
    if both := {*promises.refused} & {*promises.not_sent}:
        raise fault(f"{both.pop().__name__} is in `refused` too. Keep one.", key="not_sent")
    return promises


def _errors(fault: Fault, key: str, given: Any) -> tuple[type[Exception], ...]:
    errors = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in errors):
        raise fault(f"`{key}` lists classes of exceptions, as in [sdk.CardError].", key=key)
    return errors


def as_key(fault: Fault, key: str, value: Any) -> Any:
    """A key's value as YAML would give it. A function stands for its name."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Decimal():
            return float(value)
        case timedelta():
            return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
        case Mapping():
            return {str(name): as_key(fault, key, each) for name, each in value.items()}
        case list() | tuple():
            return [as_key(fault, key, each) for each in value]
    if isinstance(declaration := getattr(value, "declaration", None), Declaration):
        return declaration.name
    if inspect.isfunction(value) and "<" not in value.__qualname__:
        return f"{value.__module__}:{value.__qualname__}"
    held = type(value).__name__
    raise fault(f"`{key}` holds a {held}, which a catalog cannot. Write it as in YAML.", key=key)
