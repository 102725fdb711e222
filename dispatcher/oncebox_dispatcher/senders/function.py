"""The sender for a function that has `@oncebox.effect`. Only this runs its body."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import BoundArguments
from typing import Any

import oncebox
from oncebox._functions.declarations import Declaration, declared
from oncebox._functions.values import dumped
from oncebox._jsontext import dumps, loads
from oncebox._shapes import Shape
from oncebox_core.catalog.expressions.errors import MaskedValue, UnfitValue
from oncebox_core.catalog.expressions.language import mask_advice
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.modules import functions_of
from oncebox_core.catalog.schemas import standard_schema
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outbound.errors import failure_in, has_lost_its_answer
from oncebox_dispatcher.outbound.threads import Threads
from oncebox_dispatcher.outbound.user_code import UserFunction
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.senders.python import Invocation, PythonSender, account_of

_MEND = "Apply its file, or run the code that was applied"


class _Declared(UserFunction):
    """`declaration` is set once the function is imported, and found to fit its stored kind."""

    declaration: Declaration

    def __init__(self, kind: Kind, threads: Threads) -> None:
        super().__init__(kind.function or "", (), threads)
        self._kind = kind

    def _find(self) -> Callable[..., Any]:
        module, _, name = self.target.partition(":")
        own = functions_of(module)
        # A module that another kind imported first has not been seen to declare what it brings.
        found = [each for each in (*declared(), *own) if each.name == name]
        if not found:
            raise Hold(f"no function of that name has @oncebox.effect. {_MEND}")
        if misfit := _misfit(found[-1], self._kind):
            raise Hold(f"it no longer fits the applied kind, since {misfit}. {_MEND}")
        self.declaration = found[-1]
        return self.declaration.body


def _misfit(declaration: Declaration, kind: Kind) -> str | None:
    schema = declaration.parameters.schema
    own, stored = Shape(schema, [schema]), kind.payload.shape
    for name in stored.fields.keys() - own.fields.keys():
        return f"it lacks the parameter {name}"
    for name in own.required - stored.fields.keys():
        return f"it needs the parameter {name}"
    for name, field in stored.fields.items():
        taken = own.fields[name].types
        if taken and not field.types <= taken | ({"integer"} if "number" in taken else set()):
            return f"the type of {name} has changed"
    repeat = declaration.keys.get("repeat")
    if repeat and ("keyed" if isinstance(repeat, dict) else repeat) != (
        "keyed" if kind.keyed else kind.repeat
    ):
        return "its `repeat` has changed"
    return None


class FunctionSender(PythonSender):
    def __init__(self, kind: Kind, threads: Threads) -> None:
        self._declared = _Declared(kind, threads)
        super().__init__(self._declared)

    def _invocation(self, attempt: Attempt) -> Invocation:
        parameters = self._declared.declaration.parameters
        if parameters.call and attempt.scope.masks:
            raise MaskedValue(f"Its Call {mask_advice(attempt.scope.masks)}")
        # A model within it fills in its own defaults, and so still knows which fields were set.
        payload = loads(attempt.payload) | loads(attempt.job.payload)
        try:
            arguments = parameters.arguments(payload, _call_of(attempt))
        except oncebox.InvalidPayload as error:
            if standard_schema(parameters.schema) == attempt.kind.payload.document:
                raise UnfitValue(str(error)) from None
            raise Hold(f"Its function no longer fits the applied kind. {error} {_MEND}.") from None
        return partial(self._run_body, arguments)

    async def _run_body(self, arguments: BoundArguments) -> Any:
        declaration = self._declared.declaration
        try:
            returned = await self._function(*arguments.args, **arguments.kwargs)
        except (oncebox.Refused, oncebox.NotSent, oncebox.Accepted):
            raise
        except (*declaration.refused, *declaration.not_sent) as error:
            if has_lost_its_answer(error):  # No list can promise that this call did nothing.
                raise
            raise _translated(error, declaration) from None
        # The body has returned, so a value that cannot be stored must not look like an exception.
        with suppress(Exception):
            return failure_in(returned) or dumped(returned)
        return returned


def _translated(error: Exception, declaration: Declaration) -> Exception:
    """Where both lists have a class of the error, the more specific one counts."""
    listed = (*declaration.refused, *declaration.not_sent)
    nearest = next((each for each in type(error).__mro__ if each in listed), None)
    if nearest in declaration.not_sent:
        return oncebox.NotSent(
            type(error).__name__, retry_after=getattr(error, "retry_after", None)
        )
    return oncebox.Refused(str(error) or type(error).__name__)


def _call_of(attempt: Attempt) -> oncebox.Call:
    job, values = attempt.job, attempt.scope.values
    # They are copied, so that a body which changes them cannot change what is stored.
    facts, results, run = loads(dumps([values["facts"], values["results"], job.run or {}]))
    tenant, connection = account_of(attempt)
    return oncebox.Call(
        attempt.provider_key, job.plain_key, attempt.number, facts, results, run, tenant, connection
    )
