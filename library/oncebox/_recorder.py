"""Recording: validate for quick feedback, then call the SQL function. Every way in ends here."""

import logging
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from oncebox import _limits, _tracing
from oncebox._entries import IntentLike, checked_run, checked_run_at, to_entries, to_entry
from oncebox._payload_schema import PayloadSchema, describe_faults
from oncebox._postgres import reading, recording
from oncebox._postgres.recording import Entry, Refusal
from oncebox._postgres.revision import require_schema
from oncebox._postgres.settling import ProviderReport, settle
from oncebox._postgres.transactions import Transaction
from oncebox._tenants import checked_tenant
from oncebox.errors import (
    Conflict,
    Forbidden,
    InvalidInput,
    InvalidPayload,
    NoTransaction,
    OnceboxError,
    UnknownKind,
    suggest,
)
from oncebox.models import Amendment, Decision, Intent, Key, KindInfo, Receipt, Settled

T = TypeVar("T")


class Recorder:
    """Keeps the kinds' schemas. The SQL function says when they have gone stale.

    Without `validates`, it is for payloads that their caller has validated, and keeps none.
    """

    def __init__(self, *, validates: bool = True) -> None:
        self._validates = validates
        self._schemas: dict[str, tuple[int, PayloadSchema]] = {}
        self._schema_checked = False

    def require_schema(self, tx: Transaction) -> None:
        if not self._schema_checked:
            require_schema(tx)
            self._schema_checked = True

    def kinds(self, tx: Transaction) -> list[KindInfo]:
        self.require_schema(tx)
        kinds = reading.kinds(tx)
        # A confined transaction sees only some of the kinds that this recorder serves.
        self._schemas = (self._schemas if tx.tenants else {}) | {
            kind.name: known
            if (known := self._schemas.get(kind.name)) and known[0] == kind.version
            else (kind.version, PayloadSchema(kind.schema))
            for kind in kinds
        }
        return kinds

    def record(self, tx: Transaction, intent: Intent, actor: str | None = None) -> Receipt:
        entry = to_entry(intent, keyed=True)
        with _tracing.Recording([entry]) as traced:
            receipt = self._call(tx, [entry], lambda: recording.record(tx, entry, actor))
            traced.answered([receipt])
            return _unless_conflict(receipt)

    def record_many(
        self, tx: Transaction, intents: Iterable[IntentLike], actor: str | None = None
    ) -> list[Receipt]:
        entries = to_entries(intents, keyed=True)
        with _tracing.Recording(entries) as traced:
            receipts = self._call(tx, entries, lambda: recording.record_all(tx, entries, actor))
            traced.answered([_unless_conflict(receipt) for receipt in receipts])
            return receipts

    def decide(
        self,
        tx: Transaction,
        key: Key,
        intents: Iterable[IntentLike],
        name: str,
        run: Mapping[str, Any] | None = None,
        actor: str | None = None,
        tenant: Key | None = None,
    ) -> Decision:
        identity = _limits.checked_name("key", key), _limits.checked_name("decision's name", name)
        entries, owner = to_entries(intents, keyed=False), checked_tenant(tenant)
        with _tracing.Recording(entries, identity[1], checked_run(run)) as traced:
            answer = self._call(
                tx,
                entries,
                lambda: recording.decide(tx, *identity, entries, traced.run, actor, owner),
            )
            if isinstance(answer, Receipt):
                _log_advice(answer)
                raise Conflict(answer)
            traced.answered(answer.effects)
            return answer

    def cancel(
        self,
        tx: Transaction,
        kind: str,
        key: Key,
        actor: str | None = None,
        tenant: Key | None = None,
    ) -> Amendment:
        return self._amend(tx, "cancel", kind, key, None, actor, tenant)

    def reschedule(
        self,
        tx: Transaction,
        kind: str,
        key: Key,
        run_at: datetime,
        actor: str | None = None,
        tenant: Key | None = None,
    ) -> Amendment:
        return self._amend(tx, "reschedule", kind, key, checked_run_at(run_at), actor, tenant)

    def settle(self, tx: Transaction, report: ProviderReport, actor: str | None = None) -> Settled:
        self.require_schema(tx)
        return settle(tx, report, actor).outcome

    def _amend(
        self,
        tx: Transaction,
        verb: str,
        kind: str,
        key: Key,
        run_at: datetime | None,
        actor: str | None,
        tenant: Key | None,
    ) -> Amendment:
        names = _limits.checked_name("kind", kind), _limits.checked_name("key", key)
        owner = checked_tenant(tenant)
        return self._call(tx, [], lambda: recording.amend(tx, verb, *names, run_at, actor, owner))

    def _call(self, tx: Transaction, entries: list[Entry], call: Callable[[], T]) -> T:
        if tx.commits_each_statement():
            raise NoTransaction(
                "This connection is in autocommit, so the effect would commit apart from your "
                f"decision. Record inside a transaction, such as {tx.transaction_advice}."
            )
        self.require_schema(tx)
        if self._validates and any(entry.kind not in self._schemas for entry in entries):
            self.kinds(tx)
        while True:
            faults = self._validate(entries)
            try:
                answer = call()
            except Refusal as refusal:
                if refusal.outcome != "stale":
                    raise self._error(refusal, faults) from None
                self.kinds(tx)
            else:
                tx.nudge_after_commit(entry.kind for entry in entries)
                return answer

    def _validate(self, entries: list[Entry]) -> dict[str, dict[str, str]]:
        """Note each entry's verdict on it, and return the faulty fields behind each message."""
        found = {}
        for entry in entries:
            entry.checked_version, schema = self._schemas.get(entry.kind, (None, None))
            entry.fault = None
            if schema and (faults := schema.faults(entry.payload)):
                entry.fault = describe_faults(entry.kind, faults)
                found[entry.fault] = faults
        return found

    def _error(self, refusal: Refusal, faults: dict[str, dict[str, str]]) -> OnceboxError:
        match refusal.outcome:
            case "invalid_payload":
                return InvalidPayload(refusal.reason, faults.get(refusal.reason))
            case "unknown_kind" if self._schemas:
                return UnknownKind(f"{refusal.reason} {suggest(refusal.kind or '', self._schemas)}")
            case "unknown_kind":
                return UnknownKind(refusal.reason)
            case "forbidden":
                return Forbidden(refusal.reason)
            case _:
                return InvalidInput(refusal.reason)


def _log_advice(receipt: Receipt) -> None:
    if receipt.advice:
        logging.getLogger("oncebox").warning("Effect %s: %s", receipt.id, receipt.advice)


def _unless_conflict(receipt: Receipt) -> Receipt:
    _log_advice(receipt)
    if receipt.outcome == "conflict":
        raise Conflict(receipt)
    return receipt
