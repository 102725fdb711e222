"""What a decorator has declared, kept where `check` and dispatchers find it by name."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from oncebox._functions.docstrings import without_parameters
from oncebox._functions.source import Source
from oncebox.errors import InvalidFunction, suggest

if TYPE_CHECKING:
    from oncebox._functions.parameters import Parameters

Errors = type[Exception] | Iterable[type[Exception]]


@dataclass(frozen=True, slots=True, eq=False)
class Declaration:
    """`keys` are the catalog's keys that the decorator was given."""

    name: str
    body: Callable[..., Any]
    parameters: "Parameters"
    keys: dict[str, Any]
    refused: tuple[type[Exception], ...]
    not_sent: tuple[type[Exception], ...]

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
    # This is imported late, since pydantic is slow to import and plain recording does not need it.
    from oncebox._functions.parameters import Parameters

    source = _source_of(body)
    name = name or body.__name__
    declaration = Declaration(
        name,
        body,
        parameters := Parameters(body, name),
        {key: _as_key(source, key, value) for key, value in keys.items()},
        _errors(source, "refused", refused),
        _errors(source, "not_sent", not_sent),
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
    if both := {*declaration.refused} & {*declaration.not_sent}:
        raise source.fault(f"{both.pop().__name__} is in `refused` too. Keep one.", key="not_sent")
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


def _errors(source: Source, key: str, given: Any) -> tuple[type[Exception], ...]:
    errors = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in errors):
        raise source.fault(f"`{key}` lists classes of exceptions, as in [sdk.CardError].", key=key)
    return errors


def _as_key(source: Source, key: str, value: Any) -> Any:
    """A key's value as YAML would give it. A function stands for its name."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Decimal():
            return float(value)
        case timedelta():
            return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
        case Mapping():
            return {str(name): _as_key(source, key, each) for name, each in value.items()}
        case list() | tuple():
            return [_as_key(source, key, each) for each in value]
    if isinstance(declaration := getattr(value, "declaration", None), Declaration):
        return declaration.name
    if inspect.isfunction(value) and "<" not in value.__qualname__:
        return f"{value.__module__}:{value.__qualname__}"
    fault = f"`{key}` holds a {type(value).__name__}, which a catalog cannot. Write it as in YAML."
    raise source.fault(fault, key=key)
