"""Ask a Python function."""

import asyncio
from collections.abc import Sequence
from typing import Any

from oncebox._jsontext import dumps, loads
from oncebox_core.catalog.expressions.language import Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Source
from oncebox_core.durations import format_duration
from oncebox_dispatcher.outbound.replies import plain
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outbound.user_code import UserFunction
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import NoAnswer, OneByOne
from oncebox_dispatcher.telemetry.logs import where_raised


class PythonAsker(OneByOne):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        super().__init__(name, source, resources)
        self._function = UserFunction(source.python or "", ("params",))

    async def _ask_all(self, scopes: Sequence[Scope], secrets: Secrets) -> list[Any]:
        await self._function.warm_up()
        self._function.load()
        secrets.hide_environment()
        return await super()._ask_all(scopes, secrets)

    async def _ask_one(self, scope: Scope, secrets: Secrets) -> Any:
        given = self._source.params
        params = loads(dumps(scope.values["payload"] if given is None else render(given, scope)))
        target, timeout = self._function.target, self._source.timeout
        try:
            async with asyncio.timeout(timeout):
                return plain(await self._function(params), str)
        except TimeoutError:
            return NoAnswer(f"{target} did not return within {format_duration(timeout)}.")
        except BaseException as error:  # The function may raise a cancellation of its own.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return NoAnswer(f"{target} raised {where_raised(error)}.")
