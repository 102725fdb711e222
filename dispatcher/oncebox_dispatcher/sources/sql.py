"""Ask a database, by read-only SQL."""

import asyncio
from collections import deque
from functools import partial
from typing import Any

import psycopg

from oncebox._jsontext import dumps
from oncebox._postgres.database import DATABASE_ERRORS, Database, describe, sqlstate
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Connection, Source
from oncebox_dispatcher.outbound.hosts import database_url
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources import sql_queries
from oncebox_dispatcher.sources.base import Answer, Ask, Asker, NoAnswer

_CONNECTIONS_A_BATCH, _CONNECTIONS_A_KIND = 3, 8
_SLOW_SECONDS = 0.25
# The connection, the login, the server's resources or the query's text is at fault, not a value.
_EVERYONES = ("08", "28", "3D", "42", "53", "57P")
_NO_SUCH_OPERATOR = "42883"  # This depends on the type of a value.
_Reply = asyncio.Future[Answer | NoAnswer]


class SqlAsker(Asker):
    def _begin(self) -> Ask:
        return partial(self._ask, {})

    async def _ask(
        self, batches: dict[str | None, "_Batch"], scope: Scope, _: Secrets
    ) -> Answer | NoAnswer:
        """Tenants may each have a database of their own, so there is a batch for each URL."""
        source = self._source
        try:
            url = database_url(source.database, scope) if source.database else None
            if url not in batches:
                batches[url] = _Batch(
                    source, self._resources.database(self._name, _CONNECTIONS_A_KIND, url)
                )
        except InvalidInput as error:
            return NoAnswer(str(error))
        return await batches[url].ask(render(source.params or {}, scope))


class _Batch:
    """Its questions share a transaction. Behind a slow one, the rest move to another connection."""

    def __init__(self, source: Source, database: Database) -> None:
        self._source = source
        self._database = database
        self._replies: dict[str, _Reply] = {}
        self._unasked: deque[tuple[dict[str, Any], _Reply]] = deque()
        self._workers: set[asyncio.Task[None]] = set()

    async def ask(self, params: dict[str, Any]) -> Answer | NoAnswer:
        if (question := dumps(params)) not in self._replies:
            self._replies[question] = asyncio.get_running_loop().create_future()
            self._unasked.append((params, self._replies[question]))
            if all(worker.done() for worker in self._workers):
                self._add_worker()
        return await self._replies[question]

    def _add_worker(self) -> None:
        self._workers = {worker for worker in self._workers if not worker.done()}
        if self._unasked and len(self._workers) < _CONNECTIONS_A_BATCH:
            self._workers.add(asyncio.create_task(self._work()))

    async def _work(self) -> None:
        while self._unasked:
            try:
                await self._database.run_async(self._ask_in_turn)
            except _OneFailed:
                continue
            except Exception as error:
                while self._unasked:
                    _give(self._unasked.popleft()[1], _failure(error))

    def _ask_in_turn(self, tx: Transaction) -> None:
        query = sql_queries.prepare(tx, self._source)
        while self._unasked:
            params, reply = self._unasked.popleft()
            if reply.cancelled():
                continue
            alarm = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._add_worker)
            try:
                _give(reply, self._shaped(sql_queries.rows(tx, query, params)))
            except Exception as error:
                _give(reply, _failure(error))
                if _is_own(error):
                    raise _OneFailed from None
                raise
            finally:
                alarm.cancel()

    def _shaped(self, rows: list[Any]) -> Answer | NoAnswer:
        if len(rows) > (sql_queries.MAX_ROWS if self._source.many else 1):
            advice = "Narrow it." if self._source.many else "Narrow it, or set many: true."
            if isinstance(self._source, Connection):
                advice = "A tenant must have exactly one."
            return NoAnswer(f"The query gave too many rows. {advice}")
        return Answer(rows if self._source.many else next(iter(rows), None))


class _OneFailed(Exception):
    """A question has failed by itself. Raising this ends the transaction that it spoilt."""


def _is_own(error: Exception) -> bool:
    if code := sqlstate(error):
        return code == _NO_SUCH_OPERATOR or not code.startswith(_EVERYONES)
    return not isinstance(error, psycopg.OperationalError)


def _failure(error: Exception) -> NoAnswer:
    cause = describe(error) if isinstance(error, DATABASE_ERRORS) else type(error).__name__
    return NoAnswer(f"The query failed: {cause}.")


def _give(reply: _Reply, answer: Answer | NoAnswer) -> None:
    if not reply.done():
        reply.set_result(answer)
