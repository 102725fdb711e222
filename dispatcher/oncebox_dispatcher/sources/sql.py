"""Ask a database, by read-only SQL."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb, set_json_loads

from oncebox.errors import InvalidInput
from oncebox.shared.database import DATABASE_ERRORS, Database, describe, sqlstate
from oncebox.shared.jsontext import dumps, fits_exactly, loads
from oncebox.shared.transactions import AlchemyTransaction, Transaction, await_from_bridge
from oncebox_core.catalog import SQL_PARAMETER, Connection, Scope, Source, render
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.outbound.requests import database_url
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import Answer, Ask, NoAnswer, SourceReader

_CONNECTIONS_A_BATCH, _CONNECTIONS_A_KIND = 3, 8
_CONNECTIONS_A_TENANT = 2
_SLOW_SECONDS = 0.25
_QUESTIONS_A_TRIP = 200
# The connection, the login, the server's resources or the query's text is at fault, not a value.
_EVERYONES = ("08", "28", "3D", "42", "53", "57P")
_NO_SUCH_OPERATOR = "42883"  # This depends on the type of a value.
_Reply = asyncio.Future[Answer | NoAnswer]


class _Question(NamedTuple):
    tenant: str
    params: dict[str, Any]
    reply: _Reply


@dataclass(slots=True)
class _Load:
    """Each tenant's queries under way, and the batches that wait for one of those to end."""

    queries: Counter[str] = field(default_factory=Counter)
    waiting: set["_Batch"] = field(default_factory=set)

    @contextmanager
    def counting(self, tenant: str) -> Iterator[None]:
        self.queries[tenant] += 1
        try:
            yield
        finally:
            self.queries -= Counter([tenant])
            # A batch that still cannot go on joins the set again, so the set is replaced first.
            woken, self.waiting = self.waiting, set()
            for batch in woken:
                batch.wake()


class SqlReader(SourceReader):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        super().__init__(name, source, resources)
        self._load = _Load()

    def _begin(self) -> Ask:
        return partial(self._ask, {})

    async def _ask(
        self, batches: dict[str | None, "_Batch"], scope: Scope, secrets: Secrets
    ) -> Answer | NoAnswer:
        """Tenants may each have a database of their own, so there is a batch for each URL."""
        source = self._source
        try:
            url = database_url(source.database, scope) if source.database else None
            if url not in batches:
                database = self._resources.database(self._name, _CONNECTIONS_A_KIND, url)
                batches[url] = _Batch(source, database, self._load)
        except InvalidInput as error:
            return NoAnswer(str(error))
        return await batches[url].ask(secrets.tenant, render(source.params or {}, scope))


class _Batch:
    """One batch's queries on one database. They share a connection, unless one of them is slow."""

    def __init__(self, source: Source, database: Database, load: _Load) -> None:
        self._source = source
        self._database = database
        self._load = load
        self._replies: dict[str, _Reply] = {}
        self._unasked: list[_Question] = []
        self._workers: set[asyncio.Task[None]] = set()
        # While answers come quickly, more questions go in each trip.
        self._at_once, self._most_at_once = 1, _QUESTIONS_A_TRIP

    async def ask(self, tenant: str, params: dict[str, Any]) -> Answer | NoAnswer:
        if (question := dumps([tenant, params])) not in self._replies:
            self._replies[question] = asyncio.get_running_loop().create_future()
            self._unasked.append(_Question(tenant, params, self._replies[question]))
            self.wake()
        return await self._replies[question]

    def wake(self) -> None:
        if all(worker.done() for worker in self._workers):
            self._add_worker()

    def _add_worker(self) -> None:
        self._workers = {worker for worker in self._workers if not worker.done()}
        if (at := self._next_place()) is not None:
            most = _CONNECTIONS_A_KIND if self._unasked[at].tenant else _CONNECTIONS_A_BATCH
            if len(self._workers) < most:
                self._workers.add(asyncio.create_task(self._work()))

    def _next_place(self) -> int | None:
        """A tenant whose queries hang must leave connections for the others."""
        for at, each in enumerate(self._unasked):
            if not each.tenant or self._load.queries[each.tenant] < _CONNECTIONS_A_TENANT:
                return at
        if self._unasked:
            self._load.waiting.add(self)
        return None

    async def _work(self) -> None:
        while self._next_place() is not None:
            try:
                await self._database.run_async(self._ask_in_turn)
            except _OneFailed:
                continue
            except Exception as error:
                self._fail(self._unasked, error)

    def _ask_in_turn(self, tx: Transaction) -> None:
        query = prepare_query(tx, self._source)
        while (at := self._next_place()) is not None:
            if not (asked := self._take_from(at)):
                continue
            alarm = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._overtake, asked)
            try:
                with self._load.counting(asked[0].tenant):
                    params = [each.params for each in asked]
                    found = fetch_rows(tx, query, params, prepared=self._at_once > 1)
            except Exception as error:
                self._blame(asked, error)
                raise _OneFailed from None
            finally:
                alarm.cancel()
            for each, rows in zip(asked, found, strict=True):
                _give(each.reply, self._shaped(rows))
            self._at_once = min(self._at_once * 8, self._most_at_once)

    def _take_from(self, at: int) -> list[_Question]:
        tenant = self._unasked[at].tenant
        next_up = self._unasked[at : at + self._at_once]
        taken = list(takewhile(lambda each: each.tenant == tenant, next_up))
        del self._unasked[at : at + len(taken)]
        return [each for each in taken if not each.reply.done()]

    def _overtake(self, asked: list[_Question]) -> None:
        self._at_once = self._most_at_once = 1
        if asked[1:]:
            self._ask_singly(asked)
        self._add_worker()

    def _ask_singly(self, asked: list[_Question]) -> None:
        """A trip does not show which of its questions was slow or failed, so each is asked again."""
        self._at_once = self._most_at_once = 1
        self._unasked[:0] = [each for each in asked if each not in self._unasked]

    def _blame(self, asked: list[_Question], error: Exception) -> None:
        # A prepared query also fails once its table has changed, which is no question's fault.
        if asked[1:] or self._at_once > 1:
            self._ask_singly(asked)
        else:
            # The query may read each tenant's own schema, so its error is never another's.
            alike = [each for each in self._unasked if each.tenant == asked[0].tenant]
            self._fail([*asked, *([] if _is_own(error) else alike)], error)

    def _fail(self, questions: list[_Question], error: Exception) -> None:
        cause = describe(error) if isinstance(error, DATABASE_ERRORS) else type(error).__name__
        if isinstance(self._source, Connection) and sqlstate(error) and _is_own(error):
            cause = (
                f"SQLSTATE {sqlstate(error)}. Its message is left out, since it may quote a secret"
            )
        for each in questions:
            _give(each.reply, NoAnswer(f"The query failed: {cause}."))
        self._unasked = [each for each in self._unasked if not each.reply.done()]

    def _shaped(self, rows: list[Any]) -> Answer | NoAnswer:
        if len(rows) > (MAX_ROWS if self._source.many else 1):
            advice = "Narrow it." if self._source.many else "Narrow it, or set many: true."
            if isinstance(self._source, Connection):
                advice = "A tenant must have exactly one."
            return NoAnswer(f"The query gave too many rows. {advice}")
        return Answer(rows if self._source.many else next(iter(rows), None))


class _OneFailed(Exception):
    """A question has failed. Raising this ends the transaction that it spoilt."""


def _is_own(error: Exception) -> bool:
    if code := sqlstate(error):
        return code == _NO_SUCH_OPERATOR or not code.startswith(_EVERYONES)
    return not isinstance(error, psycopg.OperationalError)


def _give(reply: _Reply, answer: Answer | NoAnswer) -> None:
    if not reply.done():
        reply.set_result(answer)


MAX_ROWS = 1000


def prepare_query(tx: Transaction, source: Source) -> str:
    """Make the transaction read-only and bounded, and return the query for `rows`."""
    tx.allow(source.timeout + 1)
    tx.values(
        "SELECT set_config('transaction_read_only', 'on', true), "
        "set_config('statement_timeout', :ms, true)",
        ms=str(max(1, int(min(source.timeout, 86400) * 1000))),
    )
    query = SQL_PARAMETER.sub(
        lambda found: f"%({found[1]})s" if found[1] else found[0],
        (source.sql or "").strip().rstrip(";").replace("%", "%%"),
    )
    # As a subquery it can be one statement only, which cannot end the read-only transaction.
    return f"SELECT * FROM (\n{query}\n) found LIMIT {MAX_ROWS + 1 if source.many else 2}"


def fetch_rows(
    tx: Transaction, query: str, questions: list[dict[str, Any]], *, prepared: bool
) -> list[list[Any]]:
    """The rows for each set of parameters, all in one trip.

    This is for async engines. It goes to the driver, since it needs whole rows.
    """
    assert isinstance(tx, AlchemyTransaction)
    bound = [{name: _parameter(value) for name, value in each.items()} for each in questions]
    with tx.preparing() if prepared else nullcontext():
        return await_from_bridge(_fetch(tx.connection.connection.driver_connection, query, bound))


async def _fetch(connection: Any, query: str, bound: list[dict[str, Any]]) -> list[list[Any]]:
    async with psycopg.AsyncCursor(connection, row_factory=dict_row) as cursor:
        set_json_loads(loads, cursor)  # The default would round long numbers in a json column.
        if bound[1:]:
            await cursor.executemany(query, bound, returning=True)
        else:
            await cursor.execute(query, bound[0])
        found = [_for_rules(await cursor.fetchall())]
        while cursor.nextset():
            found.append(_for_rules(await cursor.fetchall()))
        return found


def _parameter(value: Any) -> Any:
    if isinstance(value, list) and {type(item) for item in value} == {int, Decimal}:
        return list(map(Decimal, value))
    return Jsonb(value, dumps) if isinstance(value, dict) else value


def _for_rules(value: Any) -> Any:
    """`numeric` is always a double, whether or not it has a fraction, unless that would round it."""
    if isinstance(value, list):
        return [_for_rules(item) for item in value]
    if isinstance(value, dict):
        return {name: _for_rules(item) for name, item in value.items()}
    if isinstance(value, Decimal):
        return float(value) if not value.is_finite() or fits_exactly(value) else value
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, date | time) else value
