"""`oncebox.guard`, which makes a function run once where it is."""

import asyncio
import inspect
import time
import weakref
from collections.abc import Callable
from functools import cached_property, partial, update_wrapper
from typing import Any, TypeVar, overload

from oncebox._blocks import framework_claims, keep_out_of_caches, waits_for_generator
from oncebox._frameworks import event_for, event_of_block
from oncebox.errors import InvalidFunction
from oncebox.guarding.calls import Answer, GuardedCall, Permit, Ran, Reading, Replayed
from oncebox.guarding.kinds import Event, GuardedKind
from oncebox.shared import declarations
from oncebox.shared.bindings import model_schema

Tool = TypeVar("Tool", bound=Callable[..., Any])
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@overload
def guard(function: Tool, /, **keys: Any) -> Tool: ...
@overload
def guard(**keys: Any) -> Callable[[Tool], Tool]: ...
def guard(function: Any = None, /, **keys: Any) -> Any:
    """Guard a function, method or closure. It takes `name`, `refused`, `not_sent` and a kind's keys.

    The result has the same signature. It returns a `Sentence` where the function was not run.
    """
    if function is None:
        return partial(guard, **keys)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(guard(function.__func__, **keys))
    guarded = _Guarded(function, keys)

    def sync_tool(*args: Any, **kwargs: Any) -> Any:
        for seconds in waits_for_generator(guarded.kind.name):
            time.sleep(seconds)
        invocation = _Invocation(guarded, args, kwargs)
        return guarded.answer(invocation.call().run(invocation.run, _PlainReading()))

    async def async_tool(*args: Any, **kwargs: Any) -> Any:
        for seconds in waits_for_generator(guarded.kind.name):
            await asyncio.sleep(seconds)
        invocation = _Invocation(guarded, args, kwargs)
        return guarded.answer(await invocation.call().arun(invocation.run, Reading()))

    tool: Any = update_wrapper(async_tool if guarded.is_async else sync_tool, function)
    tool.__name__ = getattr(function, "__name__", guarded.kind.name)
    if guarded.call_parameters:
        tool.__signature__ = guarded.signature
        tool.__annotations__ = {
            name: each
            for name, each in tool.__annotations__.items()
            if name not in guarded.call_parameters
        }
    return tool


class _PlainReading(Reading):
    def result_of(self, returned: Any) -> Any:
        if inspect.isawaitable(returned):
            raise TypeError  # It has not run yet, and nothing will say how it ends.
        return returned


def _innermost(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)


class _Guarded:
    def __init__(self, function: Any, keys: dict[str, Any]) -> None:
        name = keys.get("name") or getattr(function, "__name__", None)
        if not callable(function) or inspect.isclass(function) or name in (None, "<lambda>"):
            raise InvalidFunction(
                f"oncebox.guard takes a function or a method, and this {type(function).__name__} is none, or "
                "has no name. Give a callable a `name`. For a framework's tool, use that framework's Guard."
            )
        self.function, inner = function, _innermost(function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise InvalidFunction(f"The guard of {name}: It is a generator. Use return, not yield.")
        source = ".".join(str(getattr(inner, part, "")) for part in ("__module__", "__qualname__"))
        self.kind = GuardedKind.of(str(name), keys, source, getattr(inner, "__code__", None))
        self.is_async = any(map(inspect.iscoroutinefunction, (function, inner)))
        self.owner = getattr(inspect.unwrap(function), "__self__", inspect.unwrap(function))
        self._return_type = declarations.ReturnType(function)
        self.whole_signature = _signature_of(function)
        parameters = self.whole_signature.parameters
        self.call_parameters = [
            name for name in parameters if declarations.is_call(self.type_of(name))
        ]
        shown = [each for name, each in parameters.items() if name not in self.call_parameters]
        self.signature = self.whole_signature.replace(parameters=shown)
        if isinstance(self.kind.keys.get("repeat"), dict) and not self.call_parameters:
            raise InvalidFunction(
                f"The guard of {name}: The function never sees the key. Add `call: oncebox.Call`, and "
                "send call.provider_key."
            )

    def type_of(self, name: str) -> Any:
        parameter = self.whole_signature.parameters[name]
        try:
            return declarations.type_of(self.function, parameter)
        except Exception:  # It has no type, or one that is imported only for a type checker.
            return Any if parameter.annotation is parameter.empty else parameter.annotation

    @cached_property
    def fields(self) -> dict[str, inspect.Parameter]:
        """The named parameters that can be part of the payload, with their types."""
        return {
            name: each.replace(annotation=self.type_of(name))
            for place, (name, each) in enumerate(self.signature.parameters.items())
            if each.kind not in _VARIADIC
            and not (place == 0 and name in ("self", "cls"))
            and not declarations.is_context(name, self.type_of(name))
        }

    @cached_property
    def schema(self) -> dict[str, Any]:
        """It gives approvers their form, and says what is a name. Nothing is checked against it."""
        properties = {}
        for name, each in self.fields.items():
            try:
                own = declarations.schema_of(declarations.adapter_of([each]))
                properties[name] = model_schema(own, ())["properties"][name]
            except Exception:  # It is a live object.
                continue
        return {"type": "object", "properties": properties, "additionalProperties": True}

    def as_typed(self, name: str, value: Any) -> Any:
        """An approver's correction as the parameter's type."""
        try:
            adapter = declarations.adapter_of([self.fields[name]])
            return adapter.validate_python({name: value}, strict=False)[name]
        except Exception:
            return value

    def event(self) -> Event:
        event = event_of_block(self.kind)
        earlier = event.owners.get(self.kind.name)
        if (other := earlier() if earlier else None) is not None and other.owner is not self.owner:
            raise InvalidFunction(
                f"Two objects' {self.kind.name} are called in one block, and a call of one would be taken "
                "for a repeat of the other. Give each guard its own `name`."
            )
        event.owners[self.kind.name] = weakref.ref(self)
        return event

    def answer(self, answer: Answer) -> Any:
        match answer:
            case Ran(returned, sentence):
                return sentence or returned
            case Replayed(result, is_error):
                return result if is_error else self._return_type.read(result)
        return answer


def _signature_of(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # A compiled function may have none.
        return inspect.signature(lambda *args, **kwargs: None)


class _Invocation:
    """One call's arguments. If they do not fit the function, this raises TypeError, as the function would."""

    def __init__(self, guarded: _Guarded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._guarded, self._args, self._kwargs = guarded, args, kwargs
        self._bound = guarded.signature.bind(*args, **kwargs)
        self._bound.apply_defaults()
        parameters = guarded.signature.parameters
        self._keywords = next((n for n, p in parameters.items() if p.kind == p.VAR_KEYWORD), None)

    def call(self) -> GuardedCall:
        guarded, arguments = self._guarded, dict[str, Any]()
        for name, value in self._bound.arguments.items():
            if name == self._keywords:
                arguments |= value
            elif name in guarded.fields or (
                guarded.signature.parameters[name].kind in _VARIADIC and value
            ):
                arguments[name] = value
        given = {n: v for n, v in arguments.items() if not declarations.is_context(n, type(v))}
        keep_out_of_caches()
        event = event_for(guarded.kind, guarded.event)
        call = GuardedCall(
            guarded.kind, event, given, guarded.schema, framework_claims(guarded.kind.name)
        )
        call.receiver = self._bound.arguments.get("self")
        return call

    def run(self, permit: Permit) -> Any:
        guarded = self._guarded
        if not (permit.changes or guarded.call_parameters):
            return guarded.function(*self._args, **self._kwargs)
        typed = Permit({n: guarded.as_typed(n, v) for n, v in permit.changes.items()}, permit.call)
        named = dict(self._bound.arguments)
        further = named.pop(self._keywords or "", {})
        given = typed.applied_to(named | further) | dict.fromkeys(
            guarded.call_parameters, permit.call
        )
        bound, known = guarded.whole_signature.bind_partial(), guarded.whole_signature.parameters
        bound.arguments.update({n: v for n, v in given.items() if n in known})
        if self._keywords:
            bound.arguments[self._keywords] = {n: v for n, v in given.items() if n not in known}
        bound.apply_defaults()
        return guarded.function(*bound.args, **bound.kwargs)
