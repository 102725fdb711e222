"""Ask systems of record: by read-only SQL, HTTP GET or a Python function."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psycopg

from oncebox._jsontext import dumps, encode, loads
from oncebox._limits import storable
from oncebox._postgres.database import DATABASE_ERRORS, describe
from oncebox.errors import InvalidInput
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Source
from oncebox_core.catalog.model.senders import Endpoint
from oncebox_core.durations import format_duration
from oncebox_dispatcher.outbound.http_exchanges import prepare_exchange
from oncebox_dispatcher.outbound.http_requests import build_request
from oncebox_dispatcher.outbound.http_transports import Response
from oncebox_dispatcher.outbound.replies import MAX_STORED_BYTES, plain
from oncebox_dispatcher.outbound.user_code import UserFunction
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders.base import Resources
from oncebox_dispatcher.senders.http import reply_of
from oncebox_dispatcher.sources import sql_queries
from oncebox_dispatcher.telemetry.logs import where_raised

_QUERIES_PER_CONNECTION = 50
_SQL_CONNECTIONS = 2


@dataclass(frozen=True, slots=True)
class NoAnswer:
    """The source did not say, which is not the same as saying no."""

    reason: str


class Asker(ABC):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        self._name = name
        self._source = source
        self._resources = resources

    async def ask(self, scopes: Sequence[Scope], secrets: Secrets) -> list[Any]:
        """For each scope, an answer or `NoAnswer`. Scrub an answer before it is stored."""
        try:
            answers = await self._ask_all(scopes, secrets)
        except Hold as hold:
            answers = [NoAnswer(str(hold))] * len(scopes)
        return [_storable(answer, secrets) for answer in answers]

    @abstractmethod
    async def _ask_all(self, scopes: Sequence[Scope], secrets: Secrets) -> list[Any]: ...


def _storable(answer: Any, secrets: Secrets) -> Any:
    if isinstance(answer, NoAnswer):
        return NoAnswer(secrets.scrub(answer.reason))
    encoded = encode(plain(answer, storable))
    if len(encoded) > MAX_STORED_BYTES:
        return NoAnswer("Its answer is larger than 64 KiB. Ask for less.")
    return loads(encoded)  # As it will read once stored, so that every judgement sees the same.


def make_asker(name: str, source: Source, resources: Resources) -> Asker:
    way = _SqlAsker if source.sql else _HttpAsker if source.http else _PythonAsker
    return way(name, source, resources)


class _SqlAsker(Asker):
    async def _ask_all(self, scopes: Sequence[Scope], secrets: Secrets) -> list[Any]:
        questions: list[str | NoAnswer] = []
        distinct: dict[str, dict[str, Any]] = {}
        for scope in scopes:
            try:
                params = render(self._source.params or {}, scope)
                questions.append(question := dumps(params))
                distinct[question] = params
            except ExpressionError as error:
                questions.append(NoAnswer(str(error)))
        url = self._source.database.text(scopes[0]) if self._source.database else None
        listed = list(distinct.values())
        parts = await asyncio.gather(
            *(
                self._run(url, listed[start : start + _QUERIES_PER_CONNECTION])
                for start in range(0, len(listed), _QUERIES_PER_CONNECTION)
            )
        )
        answers = dict(zip(distinct, (each for part in parts for each in part), strict=True))
        return [answers[each] if isinstance(each, str) else each for each in questions]

    async def _run(self, url: str | None, batch: list[dict[str, Any]]) -> list[Any]:
        answers: list[Any] = []
        try:
            database = self._resources.database(self._name, _SQL_CONNECTIONS, url)
        except InvalidInput as error:
            raise Hold(str(error)) from None
        while len(answers) < len(batch):
            try:
                await database.run_async(sql_queries.ask, self._source, batch, answers)
            except (*DATABASE_ERRORS, TimeoutError) as error:
                # A value that its column cannot take is one effect's trouble. All else is everyone's.
                sqlstate = getattr(error, "sqlstate", None) or ""
                is_own = isinstance(error, psycopg.DataError) or sqlstate.startswith(
                    ("21", "P0", "42883")
                )
                failed = NoAnswer(f"The query failed: {describe(error)}.")
                answers += [failed] * min(1 if is_own else len(batch), len(batch) - len(answers))
        return [self._shaped(rows) for rows in answers]

    def _shaped(self, rows: Any) -> Any:
        if isinstance(rows, NoAnswer):
            return rows
        if len(rows) > (sql_queries.MAX_ROWS if self._source.many else 1):
            advice = "Narrow it." if self._source.many else "Narrow it, or set many: true."
            return NoAnswer(f"The query gave too many rows. {advice}")
        return rows if self._source.many else next(iter(rows), None)


class _OneByOne(Asker):
    async def _ask_all(self, scopes: Sequence[Scope], secrets: Secrets) -> list[Any]:
        async def guarded(scope: Scope) -> Any:
            try:
                return await self._ask_one(scope, secrets)
            except (ExpressionError, Hold) as error:
                return NoAnswer(str(error))

        return await asyncio.gather(*map(guarded, scopes))

    @abstractmethod
    async def _ask_one(self, scope: Scope, secrets: Secrets) -> Any: ...


class _HttpAsker(_OneByOne):
    async def _ask_one(self, scope: Scope, secrets: Secrets) -> Any:
        endpoint: Endpoint = self._source.http  # type: ignore[assignment]
        request = build_request(endpoint, scope, secrets)
        exchange = prepare_exchange(
            endpoint, request, scope, secrets, self._resources, self._source.timeout
        )
        response = await exchange()
        if not isinstance(response, Response):
            return NoAnswer(response.reason)
        if response.status == 404:
            return None
        if not (200 <= response.status < 300 and response.is_whole):
            return NoAnswer(
                f"It answered {response.status}{', in part' * (response.status < 300)}."
            )
        body = reply_of(response)["body"]
        # A proxy's or a login's page must not pass for an answer.
        return body if isinstance(body, dict | list) else NoAnswer("Its answer is not JSON.")


class _PythonAsker(_OneByOne):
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
        except BaseException as error:  # Even a cancellation, if it is the function's own.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return NoAnswer(f"{target} raised {where_raised(error)}.")


async def gather_facts(
    askers: dict[str, Asker], scopes: list[Scope], secrets: Secrets
) -> list[Scope | NoAnswer]:
    """Each scope with its facts. They are read in order, so one may use those before it."""
    gathered: list[Scope | NoAnswer] = list(scopes)
    for name, asker in askers.items():
        live = {place: each for place, each in enumerate(gathered) if isinstance(each, Scope)}
        answers = await asker.ask(list(live.values()), secrets) if live else []
        for (place, scope), answer in zip(live.items(), answers, strict=True):
            if isinstance(answer, NoAnswer):
                gathered[place] = NoAnswer(f"The fact {name} could not be read. {answer.reason}")
            else:
                gathered[place] = scope.plus(facts=scope.values["facts"] | {name: answer})
    return gathered
