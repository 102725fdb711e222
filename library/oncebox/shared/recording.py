"""Record effects and pass on reports, through the SQL functions."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from itertools import islice
from typing import Any, TypeVar

import msgspec

from oncebox.errors import (
    Conflict,
    Forbidden,
    InvalidInput,
    InvalidPayload,
    NoTransaction,
    OnceboxError,
    TooLarge,
    UnknownKind,
    suggest,
)
from oncebox.shared import limits, models, reading, tracing
from oncebox.shared.database import require_schema
from oncebox.shared.jsontext import dumps, encode, loads
from oncebox.shared.limits import MAX_RUN_KIB, checked_json, checked_name, checked_text
from oncebox.shared.models import Amendment, Decision, Entry, Intent, Key, Receipt
from oncebox.shared.reading import whose
from oncebox.shared.schemas import PayloadSchema, describe_faults
from oncebox.shared.secrets import CREDENTIAL_NAME, Scrubber
from oncebox.shared.tenants import checked_tenant
from oncebox.shared.transactions import Transaction, decode

T = TypeVar("T")

_RECEIPT_OUTCOMES = frozenset({"created", "duplicate", "conflict", "replaced"})


class PlannedCall(msgspec.Struct, omit_defaults=True):
    """An earlier call of a plan, with what its verdict said of it."""

    payload: dict[str, Any]
    names: dict[str, str] | None = None
    action: str = "create"


class PlanVerdict(msgspec.Struct):
    """The answer of `try_plan` in the schema, which says what each field means."""

    action: str
    place: int = msgspec.field(default=0, name="effect_id")
    cause: str | None = None
    twins: list[int] | None = None
    takes_up: list[int] = []
    names: dict[str, str] | None = None
    conflicts: list[str] = []
    stands: dict[str, Any] | None = None


@dataclass
class Refusal(Exception):
    """The function recorded nothing, and the transaction is unharmed."""

    outcome: str
    reason: str
    kind: str | None


def record(tx: Transaction, entry: Entry, actor: str | None) -> Receipt:
    answer = tx.value(
        """SELECT to_json(oncebox.try_call(
               :kind, :key, CAST(:payload AS jsonb), CAST(:run AS jsonb), :run_at,
               :actor, :checked_version, :fault, :tenant))::text""",
        kind=entry.kind,
        key=entry.key,
        payload=dumps(entry.payload),
        run=None if entry.run is None else dumps(entry.run),
        run_at=entry.run_at,
        actor=actor,
        checked_version=entry.checked_version,
        fault=entry.fault,
        tenant=entry.tenant,
    )
    try:
        return decode(Receipt, answer)
    except msgspec.ValidationError:
        return _receipt(loads(answer))


def record_all(tx: Transaction, entries: list[Entry], actor: str | None) -> list[Receipt]:
    """Returns every receipt, or only the conflict that prevented the batch."""
    answer = tx.value(
        "SELECT to_json(oncebox.try_record_all(CAST(:entries AS jsonb), :actor))::text",
        entries=dumps(entries),
        actor=actor,
    )
    return [_receipt(fields) for fields in loads(answer)]


def decide(
    tx: Transaction,
    key: str,
    name: str,
    entries: list[Entry],
    run: dict[str, Any] | None,
    actor: str | None,
    tenant: str | None,
) -> Decision | Receipt:
    """The decision, or the conflict that prevented it."""
    answer = loads(
        tx.value(
            """SELECT to_json(oncebox.try_decide(
                   :key, :name, CAST(:entries AS jsonb), CAST(:run AS jsonb), :actor, :tenant
               ))::text""",
            tenant=tenant,
            key=key,
            name=name,
            entries=dumps(entries),
            run=dumps(run),
            actor=actor,
        )
    )
    if answer["created"] is None:
        return _receipt(answer["effects"][0])
    return msgspec.convert(answer, Decision)


def judge_planned(
    tx: Transaction,
    kind: str,
    payload: dict[str, Any],
    earlier: list[PlannedCall],
    run: Mapping[str, Any],
) -> PlanVerdict:
    answer = tx.value(
        """SELECT oncebox.try_plan(
               :kind, CAST(:payload AS jsonb), CAST(:earlier AS jsonb), CAST(:run AS jsonb))::text""",
        kind=kind,
        payload=dumps(payload),
        earlier=dumps(earlier),
        run=dumps(run),
    )
    if problem := (fields := loads(answer)).get("problem"):
        raise InvalidInput(problem)
    return msgspec.convert(fields, PlanVerdict)


def find_decision(tx: Transaction, key: str, name: str, tenant: Key | None) -> Decision | None:
    sql = "SELECT * FROM oncebox.decision(:key, :name, :tenant)"
    return tx.object(Decision, sql, key=key, name=name, tenant=whose(tx, None, tenant))


def _receipt(fields: dict[str, Any]) -> Receipt:
    if fields["outcome"] not in _RECEIPT_OUTCOMES:
        raise Refusal(fields["outcome"], fields["reason"], fields["kind"])
    return msgspec.convert(fields, Receipt)


def add_note(
    tx: Transaction,
    run_id: Key,
    note: Mapping[str, Any],
    actor: str | None,
    tenant: Key | None = None,
) -> None:
    """The same note twice is kept once."""
    checked = checked_json("note", note, MAX_RUN_KIB)
    given = {name: value for name, value in checked.items() if value is not None}
    if problem := tx.value(
        "SELECT oncebox.try_note(:run_id, CAST(:note AS jsonb), :actor, :tenant)",
        tenant=checked_tenant(tenant),
        run_id=checked_name("run id", run_id),
        note=dumps(given),
        actor=actor,
    ):
        whose(tx, None, tenant)
        raise (InvalidInput if tx.value("SELECT oncebox.may_use(NULL)") else Forbidden)(problem)


MAX_RESULT_KIB, MAX_REASON_CHARACTERS = 64, 1000
ERRORS = {"unknown_kind": UnknownKind, "forbidden": Forbidden, "invalid": InvalidInput}


@dataclass(frozen=True, slots=True)
class ProviderReport:
    kind: str
    reference: Key | None
    outcome: str
    result: Any = None
    provider_key: Key | None = None
    reason: str | None = None
    tenant: Key | None = None
    occurred_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Heard:
    """`id` is that of the effect which the report fits, and `reason` says why it was flagged."""

    outcome: models.Settled
    id: int | None
    reason: str | None


def settle(tx: Transaction, report: ProviderReport, actor: str | None) -> Heard:
    def name(what: str, given: Key | None) -> str | None:
        return None if given is None else checked_name(what, given)

    secrets, moment = Scrubber(), report.occurred_at
    secrets.hide_environment(filter(CREDENTIAL_NAME.search, os.environ))
    if not (moment is None or (isinstance(moment, datetime) and moment.tzinfo)):
        raise InvalidInput("occurred_at must be a datetime with a time zone.")
    result = checked_json("result", {"result": report.result}, MAX_RESULT_KIB)["result"]
    answer = tx.value(
        """SELECT to_json(oncebox.try_settle(
               :kind, :reference, :outcome, CAST(:result AS jsonb), :key, :reason, :actor, :tenant,
               CAST(:occurred_at AS timestamptz)))::text""",
        kind=checked_name("kind", report.kind),
        reference=name("reference", report.reference),
        outcome=checked_name("outcome", report.outcome),
        result=dumps(secrets.scrub_json(result)),
        key=name("provider key", report.provider_key),
        reason=secrets.scrub(
            checked_text("reason", str(report.reason or ""), MAX_REASON_CHARACTERS)
        ),
        occurred_at=moment and moment.isoformat(),
        actor=actor,
        tenant=checked_tenant(report.tenant),
    )
    fields = loads(answer)
    if error := ERRORS.get(fields["outcome"]):
        raise error(fields["reason"])
    return Heard(fields["outcome"], fields["id"], fields["reason"])


IntentLike = Intent | Mapping[str, Any]


def to_entries(intents: Iterable[IntentLike], *, keyed: bool) -> list[Entry]:
    listed = list(islice(intents, limits.MAX_EFFECTS_PER_CALL + 1))
    if len(listed) > limits.MAX_EFFECTS_PER_CALL:
        raise InvalidInput(
            f"One call takes at most {limits.MAX_EFFECTS_PER_CALL:,} effects. Split it."
        )
    entries, size = [], 0
    for each in listed:
        entries.append(to_entry(_intent(each), keyed=keyed))
        size += len(encode(entries[-1]))
        if size > limits.MAX_CALL_MIB * 2**20:
            raise TooLarge(f"One call takes at most {limits.MAX_CALL_MIB} MiB in all. Split it.")
    return entries


def _intent(given: object) -> Intent:
    if isinstance(given, Intent):
        return given
    names = [field.name for field in fields(Intent)]
    if not isinstance(given, Mapping) or not {"kind", "payload"} <= set(given) <= set(names):
        raise InvalidInput(
            "Each effect must be an oncebox.Intent, or a dict with kind and payload "
            f"and no fields but {', '.join(names)}."
        )
    return Intent(**given)


def to_entry(intent: Intent, *, keyed: bool) -> Entry:
    if not keyed and (intent.key, intent.run, intent.tenant) != (None, None, None):
        raise InvalidInput("A decision's effects share its key, run and tenant. Leave theirs out.")
    return Entry(
        kind=checked_name("kind", intent.kind),
        payload=checked_json("payload", intent.payload),
        key=checked_name("key", intent.key) if keyed else None,
        run=checked_run(intent.run),
        run_at=None if intent.run_at is None else checked_run_at(intent.run_at),
        tenant=checked_tenant(intent.tenant),
        stopped=isinstance(intent, models.StoppedIntent),
    )


def checked_run(run: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return None if run is None else checked_json("run", run, limits.MAX_RUN_KIB)


def checked_run_at(run_at: object) -> datetime:
    if not (isinstance(run_at, datetime) and run_at.tzinfo):
        raise InvalidInput("run_at must be a datetime with a time zone, as datetime.now(UTC) is.")
    if not 1970 <= run_at.year < 9999:
        raise InvalidInput("run_at must lie between the years 1970 and 9999.")
    return run_at.astimezone(UTC)


class Recorder:
    """Keeps the kinds' schemas. The SQL function says when they have gone stale.

    Without `validates`, it is for payloads that their caller has validated, and keeps none.
    """

    def __init__(self, *, validates: bool = True) -> None:
        self._validates = validates
        self._schemas: dict[str, tuple[int, PayloadSchema | None]] = {}
        self._schema_checked = False

    def require_schema(self, tx: Transaction) -> None:
        if not self._schema_checked:
            require_schema(tx)
            self._schema_checked = True

    def kinds(self, tx: Transaction) -> list[models.KindInfo]:
        self.require_schema(tx)
        kinds = reading.kinds(tx, in_place=None)
        # A transaction that is scoped to tenants sees only some of the kinds that this recorder serves.
        self._schemas = (self._schemas if tx.tenants else {}) | {
            kind.name: known
            if (known := self._schemas.get(kind.name)) and known[0] == kind.version
            else (kind.version, None if kind.checks_its_own_payload else PayloadSchema(kind.schema))
            for kind in kinds
        }
        return [kind for kind in kinds if not kind.in_place]

    def record(self, tx: Transaction, intent: Intent, actor: str | None = None) -> Receipt:
        entry = to_entry(intent, keyed=True)
        with tracing.Recording([entry]) as traced:
            receipt = self._call(tx, [entry], lambda: record(tx, entry, actor))
            traced.answered([receipt])
            return _unless_conflict(receipt)

    def record_many(
        self, tx: Transaction, intents: Iterable[IntentLike], actor: str | None = None
    ) -> list[Receipt]:
        entries = to_entries(intents, keyed=True)
        with tracing.Recording(entries) as traced:
            receipts = self._call(tx, entries, lambda: record_all(tx, entries, actor))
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
        identity = checked_name("key", key), checked_name("decision's name", name)
        entries, owner = to_entries(intents, keyed=False), checked_tenant(tenant)
        with tracing.Recording(entries, identity[1], checked_run(run)) as traced:
            answer = self._call(
                tx, entries, lambda: decide(tx, *identity, entries, traced.run, actor, owner)
            )
            if isinstance(answer, Receipt):
                _log_advice(answer)
                raise Conflict(answer)
            traced.answered(answer.effects)
            return answer

    def settle(
        self, tx: Transaction, report: ProviderReport, actor: str | None = None
    ) -> models.Settled:
        self.require_schema(tx)
        return settle(tx, report, actor).outcome

    def amend(
        self,
        tx: Transaction,
        kind: str,
        key: Key,
        run_at: datetime | None,
        tenant: Key | None,
        actor: str | None = None,
    ) -> Amendment:
        """Reschedule an event's unsent effects of one kind or, with no `run_at`, cancel them."""
        sql = (
            "SELECT to_json(oncebox.try_amend(:verb, :kind, :key, :run_at, :actor, :tenant))::text"
        )
        names = {"kind": checked_name("kind", kind), "key": checked_name("key", key)}
        verb, owner = "cancel" if run_at is None else "reschedule", checked_tenant(tenant)

        def call() -> Amendment:
            answer = loads(
                tx.value(sql, verb=verb, **names, run_at=run_at, actor=actor, tenant=owner)
            )
            if answer["reason"]:
                raise Refusal(answer["outcome"], answer["reason"], answer["kind"])
            outcome: Amendment = answer["outcome"]
            return outcome

        return self._call(tx, [], call)

    def _call(self, tx: Transaction, entries: list[Entry], call: Callable[[], T]) -> T:
        if tx.commits_each_statement():
            raise NoTransaction(
                "This connection is in autocommit, so the effect would commit apart from your "
                f"decision. Record inside a transaction, such as {tx.transaction_advice}."
            )
        answer = self.validating(tx, entries, call)
        tx.nudge_after_commit(entry.kind for entry in entries)
        return answer

    def validating(self, tx: Transaction, entries: list[Entry], call: Callable[[], T]) -> T:
        """Make the call with each entry's verdict from its schema, and again if a kind has changed."""
        self.require_schema(tx)
        if self._validates and any(entry.kind not in self._schemas for entry in entries):
            self.kinds(tx)
        while True:
            faults = self._validate(entries)
            try:
                return call()
            except Refusal as refusal:
                if refusal.outcome != "stale":
                    raise self._error(refusal, faults) from None
                self.kinds(tx)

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
        if refusal.outcome == "invalid_payload":
            return InvalidPayload(refusal.reason, faults.get(refusal.reason))
        if refusal.outcome == "unknown_kind" and self._schemas:
            return UnknownKind(f"{refusal.reason} {suggest(refusal.kind or '', self._schemas)}")
        error: OnceboxError = ERRORS.get(refusal.outcome, InvalidInput)(refusal.reason)
        return error


def _log_advice(receipt: Receipt) -> None:
    if receipt.advice:
        logging.getLogger("oncebox").warning("Effect %s: %s", receipt.id, receipt.advice)


def _unless_conflict(receipt: Receipt) -> Receipt:
    _log_advice(receipt)
    if receipt.outcome == "conflict":
        raise Conflict(receipt)
    return receipt
