"""The states of an effect."""

from enum import StrEnum
from typing import TYPE_CHECKING


class State(StrEnum):
    """The view `transition` in schema.sql lists every legal move between these."""

    PROPOSED = "proposed"  # It is recorded, and has not been through the gate.
    WAITING = "waiting"  # It is held for a reason, and is looked at again by itself.
    AWAITING_APPROVAL = "awaiting_approval"  # It waits for a person.
    READY = "ready"  # It waits for a slot, or for its next try.
    RUNNING = "running"  # A process has claimed it, under a lease.
    DONE = "done"  # The provider confirmed it.
    FAILED = "failed"  # It certainly did not happen.
    REJECTED = "rejected"  # The gate or an approver stopped it.
    CANCELLED = "cancelled"  # It was stopped before it could have been sent.
    IN_DOUBT = "in_doubt"  # It may have happened, and a repeat is not safe.
    ACCEPTED = "accepted"  # The provider has the request, and will say how it ended.
    ERRORED = "errored"  # A guarded tool gave its caller an error. It may have acted.


if TYPE_CHECKING:
    AnyState = State
else:
    # msgspec reads the state as text, and each model then makes a `State` of it.
    AnyState = str
STATES = {state.value: state for state in State}

UNSUCCESSFUL = frozenset({State.FAILED, State.REJECTED, State.CANCELLED, State.ERRORED})
ENDED = UNSUCCESSFUL | {State.DONE}
# No dispatcher will send these again by itself.
AT_REST = ENDED | {State.IN_DOUBT, State.ACCEPTED}
# A call that waits for its result is answered in these, since a person may take days.
ANSWERABLE = AT_REST | {State.AWAITING_APPROVAL}
CANCELLABLE = frozenset({State.PROPOSED, State.WAITING, State.AWAITING_APPROVAL, State.READY})
CLAIMABLE = CANCELLABLE - {State.AWAITING_APPROVAL}
