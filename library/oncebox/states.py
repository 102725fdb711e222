"""The states of an effect."""

from enum import StrEnum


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


UNSUCCESSFUL = frozenset({State.FAILED, State.REJECTED, State.CANCELLED})
ENDED = UNSUCCESSFUL | {State.DONE}
# No dispatcher will send these again by itself.
AT_REST = ENDED | {State.IN_DOUBT}
CANCELLABLE = frozenset({State.PROPOSED, State.WAITING, State.AWAITING_APPROVAL, State.READY})
