"""A person's changes to a payload."""

from collections.abc import Mapping
from typing import Any

from oncebox._jsontext import loads_exact
from oncebox._limits import checked_json
from oncebox._payload_schema import PayloadSchema, describe_faults
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput, InvalidPayload, UnknownKind
from oncebox_core.store.effects import jobs
from oncebox_core.store.effects.jobs import Job


def corrected(
    tx: Transaction, job: Job, changes: Mapping[str, Any] | None
) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """The payload with a person's changes, and the history detail that keeps both payloads."""
    if not changes or job.erased:
        return None, None
    kind = reading.find_kind(tx, job.kind)
    if kind is None:
        raise UnknownKind(
            f"The kind {job.kind} is no longer in the catalog. Apply one that has it."
        )
    before = loads_exact(job.payload)
    schema = PayloadSchema(kind.schema)
    values = {name: schema.read(name, given) for name, given in changes.items()}
    after = checked_json("payload", before | values)
    if after == before:
        return None, None
    if fixed := [field for field in kind.one_per if before.get(field) != after.get(field)]:
        raise InvalidInput(
            f"{fixed[0]} is part of the effect's key. Record another effect instead."
        )
    if faults := schema.faults(after):
        raise InvalidPayload(describe_faults(job.kind, faults), faults)
    if problem := jobs.payload_problem(tx, after):
        raise InvalidInput(problem)
    return after, {"previous_payload": before, "set": {name: after[name] for name in changes}}
