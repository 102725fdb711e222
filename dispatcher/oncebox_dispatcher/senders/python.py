"""The `python` sender, for provider SDKs."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from inspect import BoundArguments
from typing import Any

import oncebox
from oncebox.shared import replies
from oncebox.shared.declarations import Declaration, declared, dumped
from oncebox.shared.jsontext import dumps, loads
from oncebox.shared.outcomes import (
    Confirmed,
    Hold,
    NotSent,
    Outcome,
    Pending,
    Promises,
    Unknown,
    reply_of,
)
from oncebox.shared.schemas import Shape
from oncebox_core import catalog
from oncebox_core.catalog import Kind, MaskedValue, UnfitValue, mask_advice
from oncebox_core.times import format_duration
from oncebox_dispatcher.outbound.http import asked_wait
from oncebox_dispatcher.outbound.user_code import Threads, UserFunction, awaiting_its_threads
from oncebox_dispatcher.senders.base import Attempt, Call, Sender, as_ruled, marked_as_error, ruling

# Each thread may keep a database connection, and PostgreSQL allows 100 by default.
_THREADS = 32
# The function of a per_tenant kind is given those of these that it has parameters for.
OFFERED = ("tenant", "connection")
Invocation = Callable[[], Awaitable[Any]]


class PythonSender(Sender):
    def __init__(self, function: UserFunction) -> None:
        self._function = function

    @property
    def default_slots(self) -> int | None:
        return None if self._function.is_async else _THREADS

    async def warm_up(self) -> None:
        await self._function.warm_up()

    def prepare(self, attempt: Attempt) -> Call:
        self._function.load()
        attempt.secrets.hide_environment()
        return partial(self._send, self._invocation(attempt), attempt)

    def _invocation(self, attempt: Attempt) -> Invocation:
        offered = dict(zip(OFFERED, account_of(attempt), strict=True))
        taken = {name: offered[name] for name in self._function.keywords}
        return lambda: self._function(loads(attempt.payload), attempt.provider_key, **taken)

    async def _send(self, invoke: Invocation, attempt: Attempt) -> Outcome:
        call, timeout = asyncio.create_task(self._call(invoke, attempt)), attempt.kind.timeout
        await asyncio.wait([call], timeout=timeout)
        if call.done():
            return call.result()
        if self._function.is_async:
            call.cancel()
        reason = f"{self._function.target} did not return within {format_duration(timeout)}."
        return Unknown(reason, lingering=call)

    async def _call(self, invoke: Invocation, attempt: Attempt) -> Outcome:
        try:
            async with awaiting_its_threads():
                returned = await invoke()
        except oncebox.Accepted as news:
            reference = None if news.reference is None else str(news.reference)
            if attempt.kind.accepted:
                return Pending(reply_of(news.reply), reference=reference)
            reason = (
                f"The provider accepted it as {reference}, but the kind lacks `accepted`. Add that."
            )
            return Unknown(reason, reply_of(news.reply), is_final=True, is_outage=False)
        except GeneratorExit:  # The dispatcher has ended while the call hangs.
            raise
        except BaseException as error:  # sys.exit() in an SDK must not end the dispatcher.
            return self._raised(error, attempt)
        reply = reply_of(replies.failure_in(returned) or returned)
        verdict, why = ruling(attempt.kind.replies, attempt.scope, reply)
        if verdict:
            return as_ruled(verdict, f"{self._function.target} returned.{why}", reply)
        mark = replies.error_mark(reply["body"], attempt.scope.values["payload"])
        return marked_as_error(mark, reply) if mark else Confirmed(reply)

    @property
    def _promises(self) -> Promises:
        return Promises()

    def _raised(self, error: BaseException, attempt: Attempt) -> Outcome:
        """The outcome of an exception. Only one that blames the provider counts as an outage."""
        if isinstance(promised := self._promises.outcome_of(error), NotSent):
            return replace(promised, retry_after=_seconds(getattr(error, "retry_after", None)))
        if promised:
            return promised
        told = self._function.explain(error, attempt.secrets.scrub)
        is_outage = replies.has_lost_its_answer(error) or any(
            "Connect" in each.__name__ for each in type(error).__mro__
        )
        reply = {"body": {"raised": told.message}}
        return Unknown(told.sentence, reply, is_outage=is_outage, is_a_bug=not is_outage)


def account_of(attempt: Attempt) -> tuple[str | None, dict[str, Any] | None]:
    """The tenant, and a copy of its connection, so that a function cannot change the cached one."""
    account = attempt.secrets.account
    return attempt.job.tenant or None, loads(dumps(account.fields)) if account else None


def _seconds(given: object) -> float | None:
    """A function may pass on a `Retry-After` header as it came, or a `timedelta`."""
    if isinstance(given, timedelta):
        given = given.total_seconds()
    if isinstance(given, str):
        return asked_wait(429, {"retry-after": given}, None, datetime.now(UTC))
    return float(given) if isinstance(given, int | float | Decimal) and given >= 0 else None


_MEND = "Apply its file, or run the code that was applied"


class _Declared(UserFunction):
    """`declaration` is set once the function is imported, and found to fit its stored kind."""

    declaration: Declaration

    def __init__(self, kind: Kind, threads: Threads) -> None:
        super().__init__(kind.function or "", (), threads)
        self._kind = kind

    def _find(self) -> Callable[..., Any]:
        module, _, name = self.target.partition(":")
        own = catalog.functions_of(module)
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

    @property
    def _promises(self) -> Promises:
        return self._declared.declaration.promises

    def _invocation(self, attempt: Attempt) -> Invocation:
        parameters = self._declared.declaration.parameters
        if parameters.call and attempt.scope.masks:
            raise MaskedValue(f"Its Call {mask_advice(attempt.scope.masks)}")
        # A model within it fills in its own defaults, and so still knows which fields were set.
        payload = loads(attempt.payload) | loads(attempt.job.payload)
        try:
            arguments = parameters.arguments(payload, _call_of(attempt))
        except oncebox.InvalidPayload as error:
            if catalog.standard_schema(parameters.schema) == attempt.kind.payload.document:
                raise UnfitValue(str(error)) from None
            raise Hold(f"Its function no longer fits the applied kind. {error} {_MEND}.") from None
        return partial(self._run_body, arguments)

    async def _run_body(self, arguments: BoundArguments) -> Any:
        returned = await self._function(*arguments.args, **arguments.kwargs)
        # The body has returned, so a value that cannot be stored must not look like an exception.
        with suppress(Exception):
            return replies.failure_in(returned) or dumped(returned)
        return returned


def _call_of(attempt: Attempt) -> oncebox.Call:
    job, values = attempt.job, attempt.scope.values
    # They are copied, so that a body which changes them cannot change what is stored.
    facts, results, run = loads(dumps([values["facts"], values["results"], job.run or {}]))
    tenant, connection = account_of(attempt)
    return oncebox.Call(
        attempt.provider_key, job.plain_key, attempt.number, facts, results, run, tenant, connection
    )
