"""Ask a Python function."""

import asyncio
from contextlib import nullcontext
from typing import Any

from oncebox._jsontext import dumps, loads
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Source
from oncebox_core.durations import format_duration
from oncebox_dispatcher.outbound.replies import plain
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outbound.user_code import UserFunction
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import Answer, Ask, Asker, NoAnswer
from oncebox_dispatcher.telemetry.logs import where_raised

# A thread cannot be stopped, so there may be as many again whose calls have timed out.
_CALLS_AT_ONCE, _MOST_THREADS = 16, 32


class PythonAsker(Asker):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        super().__init__(name, source, resources)
        target = source.python or ""
        self._function = UserFunction(target, ("params",), resources.threads(name, target))
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)

    def _begin(self, secrets: Secrets) -> Ask:
        secrets.hide_environment()
        return self._ask

    async def _ask(self, scope: Scope) -> Answer | NoAnswer:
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
                return Answer(plain(await self._function(params), str))
        except TimeoutError:
            return NoAnswer(f"{target} did not return within {format_duration(timeout)}.")
        except BaseException as error:  # The function may raise a cancellation of its own.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return NoAnswer(f"{target} raised {where_raised(error)}.")
