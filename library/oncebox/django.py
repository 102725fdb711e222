"""Record inside `transaction.atomic()`, on Django's own connection."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from oncebox._base import DEFAULT_DECISION
from oncebox._entries import IntentLike
from oncebox._postgres.drivers import DjangoTransaction
from oncebox._postgres.settling import ProviderReport
from oncebox._postgres.transactions import Transaction
from oncebox._recorder import Recorder
from oncebox.errors import OnceboxError
from oncebox.models import Amendment, Decision, Intent, Key, Receipt, ReportedOutcome, Settled
from oncebox.outbox import DatabaseOutbox


class DjangoOutbox(DatabaseOutbox):
    """As `oncebox.Outbox`, without the session argument."""

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self.recorder = Recorder()

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        connection = connections[self._alias]
        # Django replaces a lost connection only between requests.
        if connection.errors_occurred and not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
        with transaction.atomic(self._alias):
            yield DjangoTransaction(connection)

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
        tenant: Key | None = None,
    ) -> Receipt:
        return self.recorder.record(
            DjangoTransaction(connections[self._alias]),
            Intent(kind, payload, key, run, run_at, tenant),
        )

    def record_many(self, effects: Iterable[IntentLike]) -> list[Receipt]:
        return self.recorder.record_many(DjangoTransaction(connections[self._alias]), effects)

    def decide(
        self,
        key: Key,
        effects: Iterable[IntentLike],
        name: str = DEFAULT_DECISION,
        *,
        run: Mapping[str, Any] | None = None,
        tenant: Key | None = None,
    ) -> Decision:
        return self.recorder.decide(
            DjangoTransaction(connections[self._alias]), key, effects, name, run, tenant=tenant
        )

    def cancel(self, kind: str, key: Key, *, tenant: Key | None = None) -> Amendment:
        return self.recorder.cancel(
            DjangoTransaction(connections[self._alias]), kind, key, tenant=tenant
        )

    def reschedule(
        self, kind: str, key: Key, run_at: datetime, *, tenant: Key | None = None
    ) -> Amendment:
        return self.recorder.reschedule(
            DjangoTransaction(connections[self._alias]), kind, key, run_at, tenant=tenant
        )

    def settle(
        self,
        kind: str,
        reference: Key | None,
        outcome: ReportedOutcome,
        *,
        result: Any = None,
        provider_key: Key | None = None,
        reason: str | None = None,
        tenant: Key | None = None,
        occurred_at: datetime | None = None,
    ) -> Settled:
        report = ProviderReport(
            kind, reference, outcome, result, provider_key, reason, tenant, occurred_at
        )
        return self.recorder.settle(DjangoTransaction(connections[self._alias]), report)

    async def _run_async(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Django's own thread is shared, so a call that waited there would stall the application."""

        def closing() -> Any:
            try:
                return call(*arguments)
            finally:
                connections[self._alias].close()

        return await super()._run_async(closing)


@cache
def using(alias: str) -> DjangoOutbox:
    """The outbox in another of Django's databases."""
    return DjangoOutbox(alias)


outbox = using(DEFAULT_DB_ALIAS)
record = outbox.record
record_many = outbox.record_many
decide = outbox.decide
decision = outbox.decision
cancel = outbox.cancel
reschedule = outbox.reschedule
settle = outbox.settle
get = outbox.get
effects = outbox.effects
wait = outbox.wait
plan = outbox.plan
tools = outbox.tools
note = outbox.note
