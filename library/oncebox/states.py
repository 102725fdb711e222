"""The states of an effect."""

from enum import StrEnum
from typing import TYPE_CHECKING


class State(StrEnum):
    PROPOSED = "proposed"
    WAITING = "waiting"
    AWAITING_APPROVAL = "awaiting_approval"
    READY = "ready"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    IN_DOUBT = "in_doubt"
    ACCEPTED = "accepted"


if TYPE_CHECKING:
    AnyState = State
else:
    # A later release may store a state that this one lacks. It is then read as plain text.
    AnyState = str
STATES = {state.value: state for state in State}

UNSUCCESSFUL = frozenset({State.FAILED, State.REJECTED, State.CANCELLED})
ENDED = UNSUCCESSFUL | {State.DONE}
# No dispatcher will send these again by itself.
AT_REST = ENDED | {State.IN_DOUBT, State.ACCEPTED}
# A call that waits for its result is answered in these, since a person may take days.
ANSWERABLE = AT_REST | {State.AWAITING_APPROVAL}
CANCELLABLE = frozenset({State.PROPOSED, State.WAITING, State.AWAITING_APPROVAL, State.READY})
