"""Ask a Python function."""

import asyncio
from collections.abc import Awaitable, Iterator, Mapping, Set
from itertools import islice
from numbers import Number
from operator import countOf
from types import NoneType
from typing import Any
from weakref import WeakValueDictionary

from oncebox._jsontext import dumps, loads
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Connection, Source
from oncebox_core.durations import format_duration
from oncebox_dispatcher.outbound.replies import MAX_STORED_BYTES, plain
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outbound.user_code import UserFunction
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import Answer, Ask, Asker, NoAnswer
from oncebox_dispatcher.telemetry.logs import where_raised

# A thread cannot be stopped, so there may be as many again whose calls have timed out.
_CALLS_AT_ONCE, _MOST_THREADS = 16, 32
# One tenant's share is small, and tenants get more threads, so that a few who hang stop no others.
_CALLS_A_TENANT, _MOST_THREADS_FOR_TENANTS = 4, 256
_MOST_ITEMS = MAX_STORED_BYTES  # No more could fit in an answer, so a longer one is still refused.


class PythonAsker(Asker):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        super().__init__(name, source, resources)
        target = source.python or ""
        self._function = UserFunction(target, ("params",), resources.threads(name, target))
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._tenants_turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._hanging: dict[asyncio.Task[Answer | NoAnswer], str] = {}

    @property
    def at_once(self) -> int | None:
        return None if self._function.is_async else _CALLS_AT_ONCE

    def _begin(self) -> Ask:
        return self._ask

    async def _ask(self, scope: Scope, secrets: Secrets) -> Answer | NoAnswer:
        await self._function.warm_up()
        self._function.load()
        given = self._source.params
        params = loads(dumps(scope.values["payload"] if given is None else render(given, scope)))
        if self._function.is_async:
            return await self._in_time(self._call(params, secrets))
        share = asyncio.Semaphore(_CALLS_A_TENANT if secrets.tenant else _CALLS_AT_ONCE)
        async with self._tenants_turns.setdefault(secrets.tenant, share), self._turns:
            return await self._in_a_thread(params, secrets)

    async def _in_a_thread(self, params: Any, secrets: Secrets) -> Answer | NoAnswer:
        tenant = secrets.tenant
        most = _MOST_THREADS_FOR_TENANTS if tenant else _MOST_THREADS
        own = countOf(self._hanging.values(), tenant) if tenant else 0
        if self._function.threads.busy >= most or own >= _CALLS_A_TENANT:
            return NoAnswer(
                f"{own or most} earlier calls of {self._function.target} hang. "
                "Give it a timeout of its own, and restart the dispatcher."
            )
        call = asyncio.create_task(self._call(params, secrets))
        try:
            return await self._in_time(asyncio.shield(call))
        finally:
            if not call.done():
                self._hanging[call] = tenant
                call.add_done_callback(self._hanging.pop)

    async def _in_time(self, call: Awaitable[Answer | NoAnswer]) -> Answer | NoAnswer:
        try:
            async with asyncio.timeout(timeout := self._source.timeout):
                return await call
        except TimeoutError:
            return NoAnswer(
                f"{self._function.target} did not return within {format_duration(timeout)}."
            )

    async def _call(self, params: Any, secrets: Secrets) -> Answer | NoAnswer:
        try:
            return Answer(plain(_listed(await self._function(params)), str))
        except GeneratorExit:  # The dispatcher has ended while the call hangs.
            raise
        except BaseException as error:  # The function may raise a cancellation of its own.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if isinstance(self._source, Connection):  # Its message may quote what it was reading.
                return NoAnswer(f"{self._function.target} raised {where_raised(error)}.")
            return NoAnswer(self._function.explain(error, secrets.scrub).sentence)


def _listed(answer: Any) -> Any:
    """As text, an empty set, generator or list of an SDK would look like something that was found."""
    if isinstance(answer, Iterator | Set):
        items = list(islice(answer, _MOST_ITEMS))
        return sorted(items, key=str) if isinstance(answer, Set) else items
    return answer if answer or isinstance(answer, str | Number | Mapping | NoneType) else []
