"""Record inside `transaction.atomic()`, on Django's own connection."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from oncebox._base import DEFAULT_DECISION
from oncebox._entries import IntentLike
from oncebox._postgres import nudge
from oncebox._postgres.transactions import Transaction, percent_style
from oncebox._recorder import Recorder
from oncebox.errors import InvalidInput, OnceboxError
from oncebox.models import Decision, Intent, Key, Receipt
from oncebox.outbox import DatabaseOutbox


class _DjangoTransaction(Transaction):
    transaction_advice = "`with transaction.atomic():`"

    def __init__(self, alias: str) -> None:
        self._connection = connections[alias]
        if self._connection.vendor != "postgresql":
            raise InvalidInput(
                f"The Django database {alias} is not PostgreSQL. Name one with using()."
            )

    def values(self, sql: str, /, **params: Any) -> list[Any]:
        with self._connection.cursor() as cursor:
            cursor.execute(percent_style(sql), params)
            return [row[0] for row in cursor.fetchall()] if cursor.description else []

    def commits_each_statement(self) -> bool:
        return bool(self._connection.get_autocommit())

    def nudge_after_commit(self) -> None:
        if self._connection.in_atomic_block:
            self._connection.on_commit(self._nudge, robust=True)

    def _nudge(self) -> None:
        if self.commits_each_statement() and nudge.is_due():
            self.values(nudge.STATEMENT)


class DjangoOutbox(DatabaseOutbox):
    """As `oncebox.Outbox`, without the session argument."""

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self.recorder = Recorder()

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with transaction.atomic(self._alias):
            yield _DjangoTransaction(self._alias)

    def commit(self, intent: Intent) -> Receipt:
        if connections[self._alias].in_atomic_block:
            raise OnceboxError(
                "tools() commits each call, which it cannot do inside transaction.atomic() or "
                "ATOMIC_REQUESTS. Use plan(), or run the agent outside the transaction."
            )
        return super().commit(intent)

    def record(
        self,
        kind: str,
        key: Key,
        payload: Mapping[str, Any],
        *,
        run: Mapping[str, Any] | None = None,
        run_at: datetime | None = None,
    ) -> Receipt:
        return self.recorder.record(
            _DjangoTransaction(self._alias), Intent(kind, payload, key, run, run_at)
        )

    def record_many(self, effects: Iterable[IntentLike]) -> list[Receipt]:
        return self.recorder.record_many(_DjangoTransaction(self._alias), effects)

    def decide(
        self,
        key: Key,
        effects: Iterable[IntentLike],
        name: str = DEFAULT_DECISION,
        *,
        run: Mapping[str, Any] | None = None,
    ) -> Decision:
        return self.recorder.decide(_DjangoTransaction(self._alias), key, effects, name, run)

    async def _run_async(self, call: Callable[..., Any], *arguments: Any) -> Any:
        return await sync_to_async(call)(*arguments)


@cache
def using(alias: str) -> DjangoOutbox:
    """The outbox in another of Django's databases."""
    return DjangoOutbox(alias)


outbox = using(DEFAULT_DB_ALIAS)
record = outbox.record
record_many = outbox.record_many
decide = outbox.decide
decision = outbox.decision
get = outbox.get
wait = outbox.wait
plan = outbox.plan
tools = outbox.tools
note = outbox.note
