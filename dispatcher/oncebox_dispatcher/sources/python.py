"""Ask a Python function."""

import asyncio
from collections.abc import Iterator, Mapping, Set
from contextlib import nullcontext
from itertools import islice
from numbers import Number
from types import NoneType
from typing import Any

from oncebox._jsontext import dumps, loads
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Source
from oncebox_core.durations import format_duration
from oncebox_dispatcher.outbound.replies import MAX_STORED_BYTES, plain
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outbound.user_code import UserFunction
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import Answer, Ask, Asker, NoAnswer
from oncebox_dispatcher.telemetry.logs import where_raised

# A thread cannot be stopped, so there may be as many again whose calls have timed out.
_CALLS_AT_ONCE, _MOST_THREADS = 16, 32
_MOST_ITEMS = MAX_STORED_BYTES  # No more could fit in an answer, so a longer one is still refused.


class PythonAsker(Asker):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        super().__init__(name, source, resources)
        target = source.python or ""
        self._function = UserFunction(target, ("params",), resources.threads(name, target))
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)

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
        async with nullcontext() if self._function.is_async else self._turns:
            return await self._call(params)

    async def _call(self, params: Any) -> Answer | NoAnswer:
        target, timeout = self._function.target, self._source.timeout
        if self._function.threads.busy >= _MOST_THREADS:
            return NoAnswer(
                f"{_MOST_THREADS} earlier calls of {target} hang. "
                "Give it a timeout of its own, and restart the dispatcher."
            )
        try:
            async with asyncio.timeout(timeout):
                return Answer(plain(_listed(await self._function(params)), str))
        except TimeoutError:
            return NoAnswer(f"{target} did not return within {format_duration(timeout)}.")
        except BaseException as error:  # The function may raise a cancellation of its own.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return NoAnswer(f"{target} raised {where_raised(error)}.")


def _listed(answer: Any) -> Any:
    """As text, an empty set, generator or list of an SDK would look like something that was found."""
    if isinstance(answer, Iterator | Set):
        items = list(islice(answer, _MOST_ITEMS))
        return sorted(items, key=str) if isinstance(answer, Set) else items
    return answer if answer or isinstance(answer, str | Number | Mapping | NoneType) else []
