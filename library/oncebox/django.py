"""Record inside `transaction.atomic()`, on Django's own connection."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from oncebox.errors import OnceboxError
from oncebox.outbox import DatabaseOutbox, Outbox
from oncebox.shared import models
from oncebox.shared.recording import Recorder
from oncebox.shared.transactions import DjangoTransaction, Transaction

P = ParamSpec("P")
T = TypeVar("T")


def _on_its_connection(
    method: Callable[Concatenate[Any, Any, P], T],
) -> Callable[Concatenate["DjangoOutbox", P], T]:
    @wraps(method)
    def without_session(self: "DjangoOutbox", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self, DjangoTransaction(connections[self.alias]), *args, **kwargs)

    signature = inspect.signature(method)
    kept = [each for name, each in signature.parameters.items() if name != "session"]
    without_session.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    return without_session


class DjangoOutbox(DatabaseOutbox):
    """As `oncebox.Outbox`, without the session argument."""

    def __init__(self, alias: str) -> None:
        self.alias = alias
        self.recorder = Recorder()

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        connection = connections[self.alias]
        # Django replaces a lost connection only between requests.
        if connection.errors_occurred and not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
        with transaction.atomic(self.alias):
            yield DjangoTransaction(connection)

    @property
    def address(self) -> str:
        return f"django:{self.alias}"

    def commit(self, intent: models.Intent) -> models.Receipt:
        self.require_own_commits()
        return super().commit(intent)

    def require_own_commits(self) -> None:
        if connections[self.alias].in_atomic_block:
            raise OnceboxError(
                "tools() commits each call, which it cannot do inside transaction.atomic() or "
                "ATOMIC_REQUESTS. Use plan(), or run the agent outside the transaction."
            )

    record = _on_its_connection(Outbox.record)
    record_many = _on_its_connection(Outbox.record_many)
    decide = _on_its_connection(Outbox.decide)
    cancel = _on_its_connection(Outbox.cancel)
    reschedule = _on_its_connection(Outbox.reschedule)
    settle = _on_its_connection(Outbox.settle)

    async def _run_async(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Django's own thread is shared, so a call that waited there would stall the application."""

        def closing() -> Any:
            try:
                return call(*arguments)
            finally:
                connections[self.alias].close()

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
