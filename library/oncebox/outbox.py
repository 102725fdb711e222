"""The synchronous outbox."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any, TypeVar

from sqlalchemy import Engine

from oncebox._base import DEFAULT_DECISION, BaseOutbox, EffectRef, effect_id
from oncebox._entries import IntentLike
from oncebox._limits import checked_name
from oncebox._postgres import reading, recording
from oncebox._postgres.database import Database, connect, find_url
from oncebox._postgres.handles import SyncHandle, adapt
from oncebox._postgres.recording import PlannedCall, PlanVerdict
from oncebox._postgres.settling import ProviderReport
from oncebox._postgres.transactions import Transaction
from oncebox._recorder import Recorder
from oncebox._tenants import checked_tenant
from oncebox.errors import Conflict
from oncebox.models import (
    Amendment,
    Decision,
    Effect,
    Intent,
    Key,
    KindInfo,
    Receipt,
    ReportedOutcome,
    Settled,
)

T = TypeVar("T")
# Most calls end this soon. Only one at a time waits for that on a connection, so no pool runs dry.
_BRIEF_WAIT_SECONDS = 0.1
_waiting_briefly = threading.Lock()


class DatabaseOutbox(BaseOutbox):
    """An outbox with a database connection. `actor` is whom an owner's connection records for."""

    recorder: Recorder
    actor: str | None = None

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Transaction]: ...

    def kinds(self) -> list[KindInfo]:
        with self.transaction() as tx:
            return self.recorder.kinds(tx)

    def get(
        self,
        effect: EffectRef | None = None,
        *,
        kind: str | None = None,
        key: Key | None = None,
        tenant: Key | None = None,
    ) -> Effect | None:
        with self.transaction() as tx:
            self.recorder.require_schema(tx)
            if isinstance(effect, Receipt | Effect):
                # After a failover, its id may have been given to another effect.
                return _if_of(tenant, reading.find_by_key(tx, effect.kind, effect.idempotency_key))
            if effect is not None:
                return _if_of(tenant, reading.find_effect(tx, effect_id(effect)))
            name, plain = checked_name("kind", kind), checked_name("key", key)
            return reading.find_standing(tx, name, plain, reading.whose(tx, name, tenant))

    def effects(
        self, *, conversation: Key, kind: str | None = None, tenant: Key | None = None
    ) -> list[Effect]:
        name = None if kind is None else checked_name("kind", kind)
        with self.transaction() as tx:
            self.recorder.require_schema(tx)
            return reading.of_conversation(
                tx,
                checked_name("conversation", conversation),
                name,
                reading.whose(tx, name, tenant),
            )

    def _receipt_at_rest(self, receipt: Receipt) -> Effect | None:
        with self.transaction() as tx:
            return reading.at_rest(tx, receipt.kind, receipt.idempotency_key)

    def _receipt_soon_at_rest(self, receipt: Receipt, seconds: float) -> Effect | None:
        if not _waiting_briefly.acquire(blocking=False):
            return None
        try:
            with self.transaction() as tx:
                seconds = min(seconds, _BRIEF_WAIT_SECONDS)
                return reading.at_rest(tx, receipt.kind, receipt.idempotency_key, seconds)
        finally:
            _waiting_briefly.release()

    def decision(
        self, key: Key, name: str = DEFAULT_DECISION, *, tenant: Key | None = None
    ) -> Decision | None:
        """The committed decision for an event, if there is one."""
        identity = checked_name("key", key), checked_name("decision's name", name)
        with self.transaction() as tx:
            self.recorder.require_schema(tx)
            return recording.find_decision(tx, *identity, tenant)

    def note(self, run_id: Key, *, tenant: Key | None = None, **note: Any) -> None:
        with self.transaction() as tx:
            self.recorder.require_schema(tx)
            recording.add_note(tx, run_id, note, self.actor, tenant)

    def commit(self, intent: Intent) -> Receipt:
        return self._committed(lambda tx: self.recorder.record(tx, intent, self.actor))

    def commit_decision(
        self,
        key: Key,
        effects: Iterable[IntentLike],
        name: str,
        run: Mapping[str, Any] | None,
        tenant: Key | None = None,
    ) -> Decision:
        """Record a decision in a transaction of its own."""
        return self._committed(
            lambda tx: self.recorder.decide(tx, key, effects, name, run, self.actor, tenant)
        )

    def commit_amendment(
        self, kind: str, key: Key, run_at: datetime | None, tenant: Key | None = None
    ) -> Amendment:
        """Reschedule, or with no `run_at` cancel, in a transaction of its own."""
        if run_at is None:
            return self._committed(
                lambda tx: self.recorder.cancel(tx, kind, key, self.actor, tenant)
            )
        return self._committed(
            lambda tx: self.recorder.reschedule(tx, kind, key, run_at, self.actor, tenant)
        )

    def _committed(self, record: Callable[[Transaction], T]) -> T:
        with self.transaction() as tx:
            try:
                return record(tx)
            except Conflict as conflict:
                # The transaction still commits, which keeps the conflict in the history.
                receipt = conflict.receipt
        raise Conflict(receipt)

    def _judge_planned(
        self, kind: str, payload: dict[str, Any], earlier: list[PlannedCall], run: Mapping[str, Any]
    ) -> PlanVerdict:
        with self.transaction() as tx:
            return recording.judge_planned(tx, kind, payload, earlier, run)

    def _decide_plan(
        self,
        session: Any,
        key: str,
        effects: list[Intent],
        name: str,
        run: dict[str, Any] | None,
        tenant: str | None,
    ) -> Decision:
        if session is None:
            return self.commit_decision(key, effects, name, run, tenant)
        return self.recorder.decide(adapt(session), key, effects, name, run, self.actor, tenant)


def _if_of(tenant: Key | None, effect: Effect | None) -> Effect | None:
    named = checked_tenant(tenant)
    return effect if effect and named in (None, effect.tenant) else None


DatabaseSource = DatabaseOutbox  # Programs written for 0.1.0 know the class by this name.


class Outbox(DatabaseOutbox):
    """Records effects in your transactions, and reads what became of them.

    `engine` is a SQLAlchemy engine or a database URL. Without one, it is ONCEBOX_DATABASE_URL,
    or the private database of `oncebox up` in the current folder.
    """

    def __init__(self, engine: Engine | str | None = None) -> None:
        if not isinstance(engine, Engine | str | None):
            raise TypeError(
                f"Outbox takes a SQLAlchemy Engine or a URL, not {type(engine).__name__}. "
                "AsyncOutbox takes an AsyncEngine."
            )
        self.engine = engine if isinstance(engine, Engine) else connect(find_url(engine))
        self.database = Database(self.engine)
        self.recorder = Recorder()

    def transaction(self) -> AbstractContextManager[Transaction]:
        return self.database.transaction()

    def record(
        self,
        session: SyncHandle | Transaction,
        kind: str,
        key: Key,
        payload: Mapping[str, Any],
        *,
        run: Mapping[str, Any] | None = None,
        run_at: datetime | None = None,
        tenant: Key | None = None,
    ) -> Receipt:
        """Record one effect. It never commits, and a refusal leaves the transaction usable."""
        return self.recorder.record(adapt(session), Intent(kind, payload, key, run, run_at, tenant))

    def record_many(
        self, session: SyncHandle | Transaction, effects: Iterable[IntentLike]
    ) -> list[Receipt]:
        """Record up to 1,000 effects, all or none. Receipts come in the order given."""
        return self.recorder.record_many(adapt(session), effects)

    def decide(
        self,
        session: SyncHandle | Transaction,
        key: Key,
        effects: Iterable[IntentLike],
        name: str = DEFAULT_DECISION,
        *,
        run: Mapping[str, Any] | None = None,
        tenant: Key | None = None,
    ) -> Decision:
        """Record an event's effects once. Any later run gets the first decision back."""
        return self.recorder.decide(adapt(session), key, effects, name, run, tenant=tenant)

    def cancel(
        self, session: SyncHandle | Transaction, kind: str, key: Key, *, tenant: Key | None = None
    ) -> Amendment:
        """Stop an event's unsent effects of one kind. It does not stop any recorded later."""
        return self.recorder.cancel(adapt(session), kind, key, tenant=tenant)

    def reschedule(
        self,
        session: SyncHandle | Transaction,
        kind: str,
        key: Key,
        run_at: datetime,
        *,
        tenant: Key | None = None,
    ) -> Amendment:
        """Give an event's unsent effects of one kind a new time. Their approvals are void."""
        return self.recorder.reschedule(adapt(session), kind, key, run_at, tenant=tenant)

    def settle(
        self,
        session: SyncHandle | Transaction,
        kind: str,
        reference: Key | None,
        outcome: ReportedOutcome,
        *,
        result: Any = None,
        provider_key: Key | None = None,
        reason: str | None = None,
        tenant: Key | None = None,
    ) -> Settled:
        """Pass on a provider's report of how an effect ended. Commit before you answer the provider."""
        report = ProviderReport(kind, reference, outcome, result, provider_key, reason, tenant)
        return self.recorder.settle(adapt(session), report)
