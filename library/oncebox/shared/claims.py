"""The calls by which a guard declares its kind, claims an attempt, renews it and ends it."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from oncebox.errors import NotFound
from oncebox.shared import reading
from oncebox.shared.jsontext import dumps, loads
from oncebox.shared.limits import checked_name
from oncebox.shared.models import Entry, KindInfo, Receipt, as_dict
from oncebox.shared.recording import ERRORS, Recorder, Refusal
from oncebox.shared.sentences import message_of
from oncebox.shared.transactions import Transaction
from oncebox.states import State

LEASE_SECONDS = 10.0
Mode = Literal["claim", "ask", "observe"]
CallersOutcome = Literal["confirmed", "errored", "refused", "not_sent", "unknown", "paused"]


@dataclass(frozen=True, slots=True)
class ClaimTerms:
    """`try_claim` in the schema says what each field means."""

    lease: str
    seconds: float = LEASE_SECONDS
    mode: Mode = "claim"
    earlier: str | None = None


@dataclass(frozen=True, slots=True)
class Claim:
    """The answer to a guarded call. The type `claim` in the schema says what each field means."""

    receipt: Receipt | None
    next: Literal["run", "wait", "tell", "switch"]
    patience: float | None
    is_observed: bool
    attempt: int | None
    provider_key: str | None
    payload: dict[str, Any] | None

    def as_json(self) -> dict[str, Any]:
        receipt = self.receipt and self.receipt.as_json() | {
            "message": message_of(self.receipt, in_place=True)
        }
        return as_dict(self) | {"receipt": receipt}


@dataclass(frozen=True, slots=True)
class Ending:
    """How a caller's attempt ended. After a pause, only the call `call_id` may run the tool again."""

    outcome: CallersOutcome
    reason: str | None = None
    reply: dict[str, Any] | None = None
    result: Any = None
    call_id: str | None = None


def declare(tx: Transaction, kind: str, keys: dict[str, Any], actor: str | None) -> KindInfo:
    sql = "SELECT to_json(oncebox.try_declare(:kind, CAST(CAST(:keys AS text) AS json), :actor))::text"
    _unless_refused(tx.value(sql, kind=checked_name("kind", kind), keys=dumps(keys), actor=actor))
    declared = reading.find_kind(tx, kind)
    assert declared
    return declared


def claim(
    tx: Transaction, recorder: Recorder, entry: Entry, terms: ClaimTerms, actor: str | None
) -> Claim:
    def ask() -> Claim:
        answer = loads(
            tx.value(
                """SELECT to_json(oncebox.try_claim(
                       :kind, :key, CAST(:payload AS jsonb), CAST(:run AS jsonb), :actor, :checked_version,
                       :fault, :tenant, :lease, :seconds, :mode, :earlier))::text""",
                **as_dict(terms),
                kind=entry.kind,
                key=entry.key,
                payload=dumps(entry.payload),
                run=dumps(entry.run),
                actor=actor,
                checked_version=entry.checked_version,
                fault=entry.fault,
                tenant=entry.tenant,
            )
        )
        if (receipt := answer["receipt"]) and receipt["id"] is None:
            raise Refusal(receipt["outcome"], receipt["reason"], receipt["kind"])
        return msgspec.convert(answer, Claim)

    answer = recorder.validating(tx, [entry], ask)
    if answer.receipt and answer.receipt.state == State.PROPOSED:
        tx.nudge_after_commit([entry.kind])
    return answer


def renew(tx: Transaction, leases: list[str], seconds: float, actor: str | None) -> list[str]:
    """Returns those that the caller still holds."""
    sql = "SELECT oncebox.try_renew(CAST(:leases AS text[]), :seconds, :actor)"
    return tx.values(sql, leases=leases, seconds=float(seconds), actor=actor)


def end_attempt(tx: Transaction, lease: str, ending: Ending, actor: str | None) -> str:
    """Returns the effect's state."""
    answer = tx.value(
        """SELECT to_json(oncebox.try_end_attempt(
               :lease, :outcome, :reason, CAST(:reply AS jsonb), CAST(:result AS jsonb),
               :call_id, :actor))::text""",
        lease=lease,
        outcome=ending.outcome,
        reason=ending.reason,
        reply=None if ending.reply is None else dumps(ending.reply),
        result=None if ending.result is None else dumps(ending.result),
        call_id=ending.call_id,
        actor=actor,
    )
    return str(_unless_refused(answer)["state"])


def _unless_refused(answer: str) -> dict[str, Any]:
    fields: dict[str, Any] = loads(answer)
    if fields["outcome"]:
        raise ERRORS.get(fields["outcome"], NotFound)(fields["reason"])
    return fields
