"""The `python` sender, for provider SDKs."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import oncebox
from oncebox._jsontext import dumps, loads
from oncebox._limits import storable
from oncebox_core.durations import format_duration
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outbound.errors import error_mark, failure_in, has_lost_its_answer
from oncebox_dispatcher.outbound.rate_limits import asked_wait
from oncebox_dispatcher.outbound.replies import plain
from oncebox_dispatcher.outbound.threads import outlasting_its_threads
from oncebox_dispatcher.outbound.user_code import UserFunction
from oncebox_dispatcher.outcomes import Confirmed, NotSent, Outcome, Pending, Refused, Unknown
from oncebox_dispatcher.senders.base import Call, Sender
from oncebox_dispatcher.senders.rulings import as_ruled, marked_as_error, ruling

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
            async with outlasting_its_threads():
                returned = await invoke()
        except oncebox.NotSent as error:
            return NotSent(_sentence(error, "Not sent"), retry_after=_seconds(error.retry_after))
        except oncebox.Accepted as news:
            reference = None if news.reference is None else str(news.reference)
            if attempt.kind.accepted:
                return Pending(_reply(news.reply), reference=reference)
            reason = (
                f"The provider accepted it as {reference}, but the kind lacks `accepted`. Add that."
            )
            return Unknown(reason, _reply(news.reply), is_final=True, is_outage=False)
        except oncebox.Refused as error:
            return Refused(_sentence(error, "Refused"), _reply(error.reply))
        except GeneratorExit:  # The dispatcher has ended while the call hangs.
            raise
        except BaseException as error:  # sys.exit() in an SDK must not end the dispatcher.
            return self._raised(error, attempt)
        reply = _reply(failure_in(returned) or returned)
        verdict, why = ruling(attempt.kind.replies, attempt.scope, reply)
        if verdict:
            return as_ruled(verdict, f"{self._function.target} returned.{why}", reply)
        mark = error_mark(reply["body"], attempt.scope.values["payload"])
        return marked_as_error(mark, reply) if mark else Confirmed(reply)

    def _raised(self, error: BaseException, attempt: Attempt) -> Unknown:
        """Unless the provider is at fault, the next payload may well fare better."""
        told = self._function.explain(error, attempt.secrets.scrub)
        is_outage = has_lost_its_answer(error) or any(
            "Connect" in each.__name__ for each in type(error).__mro__
        )
        reply = {"body": {"raised": told.message}}
        return Unknown(told.sentence, reply, is_outage=is_outage, is_a_bug=not is_outage)


def account_of(attempt: Attempt) -> tuple[str | None, dict[str, Any] | None]:
    """The tenant, and a copy of its connection, so that a function cannot change the cached one."""
    account = attempt.secrets.account
    return attempt.job.tenant or None, loads(dumps(account.fields)) if account else None


def _sentence(error: Exception, opening: str) -> str:
    return f"{opening}: {str(error).rstrip('.')}." if str(error) else f"{opening}."


def _seconds(given: object) -> float | None:
    """A function may pass on a `Retry-After` header as it came, or a `timedelta`."""
    if isinstance(given, timedelta):
        given = given.total_seconds()
    if isinstance(given, str):
        return asked_wait(429, {"retry-after": given}, None, datetime.now(UTC))
    return float(given) if isinstance(given, int | float | Decimal) and given >= 0 else None


def _reply(returned: Any) -> dict[str, Any]:
    """SDKs return their own models, which nearly all have one of these methods."""
    try:
        for method in ("model_dump", "to_dict"):
            if hasattr(returned, method):
                return {"body": plain(getattr(returned, method)(), storable)}
        return {"body": plain(returned, storable)}
    except Exception:  # The call returned, so it is confirmed whatever its value is.
        return {"body": f"(an unreadable {type(returned).__name__})"}
