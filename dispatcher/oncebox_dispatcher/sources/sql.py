"""Ask a database, by read-only SQL."""

import asyncio
from collections.abc import Sequence
from typing import Any

import psycopg

from oncebox._jsontext import dumps
from oncebox._postgres.database import DATABASE_ERRORS, describe
from oncebox.errors import InvalidInput
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources import sql_queries
from oncebox_dispatcher.sources.base import Asker, NoAnswer

_QUERIES_PER_CONNECTION = 50
_SQL_CONNECTIONS = 2


class SqlAsker(Asker):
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
