"""Hand a provider's report to the SQL function that settles effects. Every way in ends here."""

import os
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from oncebox._jsontext import dumps, loads
from oncebox._limits import checked_json, checked_name, checked_text
from oncebox._postgres.transactions import Transaction
from oncebox._secrets import CREDENTIAL_NAME, Scrubber
from oncebox._tenants import checked_tenant
from oncebox.errors import Forbidden, InvalidInput, UnknownKind
from oncebox.models import Key, Settled

MAX_RESULT_KIB, MAX_REASON_CHARACTERS = 64, 1000
_ERRORS = {"unknown_kind": UnknownKind, "forbidden": Forbidden, "invalid": InvalidInput}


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

    outcome: Settled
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
    if error := _ERRORS.get(fields["outcome"]):
        raise error(fields["reason"])
    return Heard(fields["outcome"], fields["id"], fields["reason"])
