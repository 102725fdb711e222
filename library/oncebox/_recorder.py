"""Recording: validate for quick feedback, then call the SQL function. Every way in ends here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from datetime import UTC, datetime
from itertools import islice
from typing import Any, TypeVar

from oncebox import _limits, _tracing
from oncebox._jsontext import encode
from oncebox._payload_schema import PayloadSchema, describe_faults
from oncebox._postgres import reading, recording
from oncebox._postgres.recording import Entry, Refusal
from oncebox._postgres.revision import require_schema
from oncebox._postgres.transactions import Db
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
from oncebox.models import Decision, Intent, Key, KindInfo, Receipt

T = TypeVar("T")
IntentLike = Intent | Mapping[str, Any]


class Recorder:
    """Keeps the kinds' schemas. The SQL function says when they have gone stale."""

    def __init__(self) -> None:
        self._schemas: dict[str, tuple[int, PayloadSchema]] = {}
        self._schema_checked = False

    def require_schema(self, db: Db) -> None:
        if not self._schema_checked:
            require_schema(db)
            self._schema_checked = True

    def kinds(self, db: Db) -> list[KindInfo]:
        self.require_schema(db)
        kinds = reading.kinds(db)
        self._schemas = {
            kind.name: known
            if (known := self._schemas.get(kind.name)) and known[0] == kind.version
            else (kind.version, PayloadSchema(kind.schema))
            for kind in kinds
        }
        return kinds

    def record(self, db: Db, intent: Intent, actor: str | None = None) -> Receipt:
        entry = _entry(intent, keyed=True)
        with _tracing.Recording([entry]) as traced:
            receipt = self._call(db, [entry], lambda: recording.record(db, entry, actor))
            traced.answered([receipt])
            return _unless_conflict(receipt)

    def record_many(
        self, db: Db, intents: Iterable[IntentLike], actor: str | None = None
    ) -> list[Receipt]:
        entries = to_entries(intents, keyed=True)
        with _tracing.Recording(entries) as traced:
            receipts = self._call(db, entries, lambda: recording.record_all(db, entries, actor))
            traced.answered([_unless_conflict(receipt) for receipt in receipts])
            return receipts

    def decide(
        self,
        db: Db,
        key: Key,
        intents: Iterable[IntentLike],
        name: str,
        run: Mapping[str, Any] | None = None,
        actor: str | None = None,
    ) -> Decision:
        identity = _limits.checked_name("key", key), _limits.checked_name("decision's name", name)
        entries = to_entries(intents, keyed=False)
        with _tracing.Recording(entries, identity[1], checked_run(run)) as traced:
            answer = self._call(
                db, entries, lambda: recording.decide(db, *identity, entries, traced.run, actor)
            )
            if isinstance(answer, Receipt):
                raise Conflict(answer)
            traced.answered(answer.effects)
            return answer

    def _call(self, db: Db, entries: list[Entry], call: Callable[[], T]) -> T:
        if db.commits_each_statement():
            raise NoTransaction(
                "This connection is in autocommit, so the effect would commit apart from your "
                f"decision. Record inside a transaction, such as {db.transaction_advice}."
            )
        self.require_schema(db)
        if any(entry.kind not in self._schemas for entry in entries):
            self.kinds(db)
        while True:
            faults = self._validate(entries)
            try:
                answer = call()
            except Refusal as refusal:
                if refusal.outcome != "stale":
                    raise self._error(refusal, faults) from None
                self.kinds(db)
            else:
                db.nudge_after_commit()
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


def _unless_conflict(receipt: Receipt) -> Receipt:
    if receipt.outcome == "conflict":
        raise Conflict(receipt)
    return receipt


def to_entries(intents: Iterable[IntentLike], *, keyed: bool) -> list[Entry]:
    listed = list(islice(intents, _limits.MAX_EFFECTS_PER_CALL + 1))
    if len(listed) > _limits.MAX_EFFECTS_PER_CALL:
        raise InvalidInput(
            f"One call takes at most {_limits.MAX_EFFECTS_PER_CALL:,} effects. Split it."
        )
    entries, size = [], 0
    for each in listed:
        entries.append(_entry(_intent(each), keyed=keyed))
        size += len(encode(entries[-1]))
        if size > _limits.MAX_CALL_MIB * 2**20:
            raise TooLarge(f"One call takes at most {_limits.MAX_CALL_MIB} MiB in all. Split it.")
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


def _entry(intent: Intent, *, keyed: bool) -> Entry:
    if not keyed and (intent.key is not None or intent.run is not None):
        raise InvalidInput("A decision's effects share its key and run. Leave theirs out.")
    run_at: object = intent.run_at
    if run_at is not None and not (isinstance(run_at, datetime) and run_at.tzinfo):
        raise InvalidInput("run_at must be a datetime with a time zone, as datetime.now(UTC) is.")
    if intent.run_at and not 1970 <= intent.run_at.year < 9999:
        raise InvalidInput("run_at must lie between the years 1970 and 9999.")
    return Entry(
        kind=_limits.checked_name("kind", intent.kind),
        payload=_limits.checked_json("payload", intent.payload),
        key=_limits.checked_name("key", intent.key) if keyed else None,
        run=checked_run(intent.run),
        run_at=intent.run_at and intent.run_at.astimezone(UTC),
    )


def checked_run(run: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return None if run is None else _limits.checked_json("run", run, _limits.MAX_RUN_KIB)
