"""The synchronous outbox."""

import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import Engine

from oncebox._base import BaseOutbox, EffectRef, effect_id
from oncebox.errors import Conflict, Unavailable
from oncebox.shared import claims, models, reading, recording
from oncebox.shared.claims import Claim, ClaimTerms, Ending
from oncebox.shared.database import (
    AutocommitPool,
    Database,
    cause_of,
    connect,
    find_url,
    is_outage,
    sqlstate,
)
from oncebox.shared.limits import checked_name
from oncebox.shared.models import DEFAULT_DECISION, Decision, Effect, Key, Receipt, fresh_id
from oncebox.shared.recording import IntentLike, PlannedCall, PlanVerdict, ProviderReport, Recorder
from oncebox.shared.tenants import checked_tenant
from oncebox.shared.transactions import SyncHandle, Transaction, adapt

T = TypeVar("T")
# Most calls end this soon. Only one at a time waits for that on a connection, so no pool runs dry.
_BRIEF_WAIT_SECONDS = 0.1
_waiting_briefly = threading.Lock()
_CLASHES, _MOST_CLASHES = {"40001", "40P01"}, 50


class DatabaseOutbox(BaseOutbox):
    """An outbox with a database connection. `actor` is whom an owner's connection records for."""

    recorder: Recorder
    actor: str | None = None

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Transaction]: ...

    def _run(self, work: Callable[[Transaction], T]) -> T:
        """Run it in a transaction of its own. An outage is raised as `Unavailable`."""
        may_retry = True
        while True:
            stage = "connecting"
            try:
                with self.transaction() as tx:
                    stage = "working"
                    self.recorder.require_schema(tx)
                    result = work(tx)
                    stage = "committing"
                return result
            except Exception as error:
                if not is_outage(error):
                    raise
                # A pooled connection may have been lost long ago, and the next one is then new.
                is_stale = stage == "working" and getattr(error, "connection_invalidated", True)
                if not (may_retry and is_stale):
                    is_open = stage == "committing" or (stage == "working" and self.autocommits)
                    what = "This may have been saved" if is_open else "Nothing was saved"
                    advice = "Repeat the call later, under the same key."
                    raise Unavailable(f"{cause_of(error)} {what}. {advice}") from error
                may_retry = False

    def kinds(self) -> list[models.KindInfo]:
        return self._run(self.recorder.kinds)

    def get(
        self,
        effect: EffectRef | None = None,
        *,
        kind: str | None = None,
        key: Key | None = None,
        tenant: Key | None = None,
    ) -> Effect | None:
        def find(tx: Transaction) -> Effect | None:
            if isinstance(effect, Receipt | Effect):
                # After a failover, its id may have been given to another effect.
                return _if_of(tenant, reading.find_by_key(tx, effect.kind, effect.idempotency_key))
            if effect is not None:
                return _if_of(tenant, reading.find_effect(tx, effect_id(effect)))
            name, plain = checked_name("kind", kind), checked_name("key", key)
            return reading.find_standing(tx, name, plain, reading.whose(tx, name, tenant))

        return self._run(find)

    def effects(
        self, *, conversation: Key, kind: str | None = None, tenant: Key | None = None
    ) -> list[Effect]:
        name = None if kind is None else checked_name("kind", kind)
        asked = checked_name("conversation", conversation)
        return self._run(
            lambda tx: reading.of_conversation(tx, asked, name, reading.whose(tx, name, tenant))
        )

    def _receipt_at_rest(self, receipt: Receipt) -> Effect | None:
        return self._run(lambda tx: reading.at_rest(tx, receipt.kind, receipt.idempotency_key))

    def _receipt_soon_at_rest(self, receipt: Receipt, seconds: float) -> Effect | None:
        if not _waiting_briefly.acquire(blocking=False):
            return None
        try:
            key, seconds = receipt.idempotency_key, min(seconds, _BRIEF_WAIT_SECONDS)
            return self._run(lambda tx: reading.at_rest(tx, receipt.kind, key, seconds))
        finally:
            _waiting_briefly.release()

    def decision(
        self, key: Key, name: str = DEFAULT_DECISION, *, tenant: Key | None = None
    ) -> Decision | None:
        """The committed decision for an event, if there is one."""
        identity = checked_name("key", key), checked_name("decision's name", name)
        return self._run(lambda tx: recording.find_decision(tx, *identity, tenant))

    def note(self, /, run_id: Key, *, tenant: Key | None = None, **note: Any) -> None:
        self._run(lambda tx: recording.add_note(tx, run_id, note, self.actor, tenant))

    def commit(self, intent: models.Intent) -> Receipt:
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
        effects = list(effects)
        return self._committed(
            lambda tx: self.recorder.decide(tx, key, effects, name, run, self.actor, tenant)
        )

    def commit_amendment(
        self, kind: str, key: Key, run_at: datetime | None, tenant: Key | None = None
    ) -> models.Amendment:
        """Reschedule, or with no `run_at` cancel, in a transaction of its own."""
        at = None if run_at is None else recording.checked_run_at(run_at)
        return self._committed(
            lambda tx: self.recorder.amend(tx, kind, key, at, tenant, self.actor)
        )

    def guarded_kinds(self) -> list[models.KindInfo]:
        return self._run(lambda tx: reading.kinds(tx, in_place=True))

    def declare(self, kind: str, keys: dict[str, Any]) -> models.KindInfo:
        return self._repeating(lambda tx: claims.declare(tx, kind, keys, self.actor))

    def claim(self, intent: models.Intent, terms: ClaimTerms) -> Claim:
        entry = recording.to_entry(intent, keyed=True)
        return self._repeating(lambda tx: claims.claim(tx, self.recorder, entry, terms, self.actor))

    def renew(self, leases: list[str], seconds: float) -> list[str]:
        return self._repeating(lambda tx: claims.renew(tx, leases, seconds, self.actor))

    def end_attempt(self, lease: str, ending: Ending) -> str:
        return self._repeating(lambda tx: claims.end_attempt(tx, lease, ending, self.actor))

    def _repeating(self, work: Callable[[Transaction], T]) -> T:
        """For work that is safe to repeat. Racing callers clash if their engine has a stricter isolation."""
        for _ in range(_MOST_CLASHES):
            try:
                return self._committed(work)
            except Exception as error:
                if not {sqlstate(error), sqlstate(error.__cause__ or error)} & _CLASHES:
                    raise
        return self._committed(work)

    def _committed(self, record: Callable[[Transaction], T]) -> T:
        def keeping_a_conflict(tx: Transaction) -> T | Conflict:
            try:
                return record(tx)
            except Conflict as conflict:  # The commit keeps it in the history.
                return conflict

        if isinstance(answer := self._run(keeping_a_conflict), Conflict):
            raise answer
        return answer

    def _judge_planned(
        self, kind: str, payload: dict[str, Any], earlier: list[PlannedCall], run: Mapping[str, Any]
    ) -> PlanVerdict:
        return self._run(lambda tx: recording.judge_planned(tx, kind, payload, earlier, run))

    def _decide_plan(
        self,
        session: Any,
        key: str,
        effects: list[models.Intent],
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


class AutocommittingOutbox(DatabaseOutbox):
    """Each of a guard's requests is one statement, so this spares it three of four round trips."""

    autocommits = True

    def __init__(self, url: str) -> None:
        self.recorder, self._pool = Recorder(), AutocommitPool(url)
        self._address = fresh_id()

    @property
    def address(self) -> str:
        return self._address

    def transaction(self) -> AbstractContextManager[Transaction]:
        return self._pool.statements()

    def run(self, work: Callable[[Transaction], T]) -> T:
        """The work must be safe to repeat."""
        return self._repeating(work)


@cache
def _autocommitting(process_id: int, url: str) -> AutocommittingOutbox:
    return AutocommittingOutbox(url)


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
        self.own_url = None if isinstance(engine, Engine) else find_url(engine)
        self.engine = engine if isinstance(engine, Engine) else connect(self.own_url or "")
        self.database = Database(self.engine)
        self.recorder = Recorder()
        url = self.engine.url
        # An engine that is given a function to connect with may have an empty URL.
        self._address = (
            str(url.difference_update_query(["password"])) if url.database else fresh_id()
        )

    @property
    def address(self) -> str:
        return self._address

    def transaction(self) -> AbstractContextManager[Transaction]:
        return self.database.transaction()

    def for_a_guard(self) -> BaseOutbox:
        """The caller's own engine may sign in in a way of its own, so only a URL allows a quicker way."""
        return _autocommitting(os.getpid(), self.own_url) if self.own_url else self.for_a_call()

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
        return self.recorder.record(
            adapt(session), models.Intent(kind, payload, key, run, run_at, tenant)
        )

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
    ) -> models.Amendment:
        """Stop an event's unsent effects of one kind. It does not stop any recorded later."""
        return self.recorder.amend(adapt(session), kind, key, None, tenant)

    def reschedule(
        self,
        session: SyncHandle | Transaction,
        kind: str,
        key: Key,
        run_at: datetime,
        *,
        tenant: Key | None = None,
    ) -> models.Amendment:
        """Give an event's unsent effects of one kind a new time. Their approvals are void."""
        return self.recorder.amend(
            adapt(session), kind, key, recording.checked_run_at(run_at), tenant
        )

    def settle(
        self,
        session: SyncHandle | Transaction,
        kind: str,
        reference: Key | None,
        outcome: models.ReportedOutcome,
        *,
        result: Any = None,
        provider_key: Key | None = None,
        reason: str | None = None,
        tenant: Key | None = None,
        occurred_at: datetime | None = None,
    ) -> models.Settled:
        """Pass on a provider's report of how an effect ended. Commit before you answer the provider."""
        report = ProviderReport(
            kind, reference, outcome, result, provider_key, reason, tenant, occurred_at
        )
        return self.recorder.settle(adapt(session), report)
