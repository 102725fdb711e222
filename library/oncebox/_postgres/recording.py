"""Calls to the SQL functions that record."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from oncebox._jsontext import dumps, loads
from oncebox._limits import MAX_RUN_KIB, checked_json, checked_name
from oncebox._postgres.reading import whose
from oncebox._postgres.transactions import Transaction, decode
from oncebox._tenants import checked_tenant
from oncebox.errors import Forbidden, InvalidInput
from oncebox.models import Amendment, Decision, Key, Receipt

_RECEIPT_OUTCOMES = frozenset({"created", "duplicate", "conflict", "replaced"})


class Entry(msgspec.Struct, omit_defaults=True):
    """An intent, ready to send, with what the schema said of it."""

    kind: str
    payload: dict[str, Any]
    key: str | None = None
    run: dict[str, Any] | None = None
    run_at: datetime | None = None
    checked_version: int | None = None
    fault: str | None = None
    tenant: str | None = None
    stopped: bool = False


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


def amend(
    tx: Transaction,
    verb: str,
    kind: str,
    key: str,
    run_at: datetime | None,
    actor: str | None,
    tenant: str | None,
) -> Amendment:
    answer = loads(
        tx.value(
            "SELECT to_json(oncebox.try_amend(:verb, :kind, :key, :run_at, :actor, :tenant))::text",
            tenant=tenant,
            verb=verb,
            kind=kind,
            key=key,
            run_at=run_at,
            actor=actor,
        )
    )
    if answer["reason"]:
        raise Refusal(answer["outcome"], answer["reason"], answer["kind"])
    outcome: Amendment = answer["outcome"]
    return outcome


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
    given = {
        name: value
        for name, value in checked_json("note", note, MAX_RUN_KIB).items()
        if value is not None
    }
    if problem := tx.value(
        "SELECT oncebox.try_note(:run_id, CAST(:note AS jsonb), :actor, :tenant)",
        tenant=checked_tenant(tenant),
        run_id=checked_name("run id", run_id),
        note=dumps(given),
        actor=actor,
    ):
        whose(tx, None, tenant)
        raise (InvalidInput if tx.value("SELECT oncebox.may_use(NULL)") else Forbidden)(problem)
