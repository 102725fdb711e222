"""A person's changes to a payload."""

from collections.abc import Iterable, Mapping
from typing import Any

from oncebox._jsontext import loads_exact
from oncebox._limits import checked_json
from oncebox._payload_schema import PayloadSchema, describe_faults
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, InvalidInput, InvalidPayload, UnknownKind
from oncebox.models import HistoryEntry
from oncebox.states import State
from oncebox_core.store.audit import history
from oncebox_core.store.effects import jobs
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Judged, Move, Rejected

REMOVED = object()  # As a field's new value, this takes the field out.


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
    if job.ask:
        raise Forbidden(
            f"Effect {job.id} carries an approver's own link, so nobody can correct it."
        )
    before = loads_exact(job.payload)
    schema = PayloadSchema(kind.schema)
    values = {name: schema.read(name, given) for name, given in changes.items()}
    after = checked_json(
        "payload", {n: value for n, value in (before | values).items() if value is not REMOVED}
    )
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
    return after, {"previous_payload": before, "set": {name: after.get(name) for name in changes}}


def sent_back(tx: Transaction, moves: Iterable[Move]) -> list[Move]:
    """The same moves, except that a person's correction goes back to them and is not rejected."""
    moves = list(moves)
    fresh = history.unjudged_corrections(
        tx, [each.id for each in moves if each.event == "rejected"]
    )
    return [_back_to(fresh[each.id], each) if each.id in fresh else each for each in moves]


def _back_to(correction: HistoryEntry, rejection: Move) -> Judged:
    assert isinstance(rejection, Judged | Rejected)
    was_approval, why = correction.event == "approved", (rejection.reason or "").rstrip(".")
    advice = (
        "Correct it again, or reject it." if was_approval else "Nothing was sent. Correct it again."
    )
    return Judged(
        id=rejection.id,
        from_state=rejection.from_state,
        revision=rejection.revision,
        attempt=rejection.attempt,
        to_state=State.AWAITING_APPROVAL if was_approval else State.FAILED,
        event="sent_back",
        reason=f"The correction by {correction.actor} did not pass: {why}. {advice}",
        catalog_version=rejection.catalog_version,
        facts=rejection.facts if isinstance(rejection, Judged) else None,
        approvals=[],
        is_new_request=True,
    )
