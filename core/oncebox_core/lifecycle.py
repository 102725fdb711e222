"""The states of an effect, and every move between them that is legal.

`State` is defined in the library, which agents import without this package. The store refuses any
move that is not in `MOVES`. Recording and settling by a report happen in SQL, so the tests hold
the history of every effect to this table.
"""

from collections.abc import Collection
from dataclasses import dataclass

from oncebox.errors import WrongState
from oncebox.states import CANCELLABLE, UNSUCCESSFUL, State

PROPOSED = State.PROPOSED  # It is recorded, and has not been through the gate.
WAITING = State.WAITING  # It is held for a reason, and is looked at again by itself.
AWAITING_APPROVAL = State.AWAITING_APPROVAL  # It waits for a person.
READY = State.READY  # It waits for a slot, or for its next try.
RUNNING = State.RUNNING  # A dispatcher has claimed it, under a lease.
IN_DOUBT = State.IN_DOUBT  # It may have happened, and a repeat is not safe.
ACCEPTED = State.ACCEPTED  # The provider has the request, and will say how it ended.
DONE = State.DONE  # The provider confirmed it.
FAILED = State.FAILED  # It certainly did not happen.
REJECTED = State.REJECTED  # The gate or an approver stopped it.
CANCELLED = State.CANCELLED  # It was stopped before it could have been sent.

UNGATED = (PROPOSED, WAITING)
CLAIMABLE = (*UNGATED, READY)


@dataclass(frozen=True, slots=True)
class LegalMove:
    """`event` is what the history calls the move. A source of None is a new effect."""

    event: str
    sources: Collection[State | None]
    targets: Collection[State]
    cause: str


# fmt: off
MOVES = (
    # An agent makes these moves.
    LegalMove("recorded", [None], [PROPOSED], "An agent recorded it."),
    LegalMove("replaced", [REJECTED], [PROPOSED], "The agent corrected a rejected payload."),
    LegalMove("replaced", [FAILED], [PROPOSED], "The agent corrected what the provider refused."),
    LegalMove("rescheduled", CANCELLABLE, [PROPOSED], "The agent gave it a new time."),
    LegalMove("called_off", CANCELLABLE, [CANCELLED], "The agent cancelled it."),

    # The gate makes these moves.
    LegalMove("held", CLAIMABLE, [WAITING], "Something that it needs is missing."),
    LegalMove("held", [READY], [READY], "It may have been sent, so it is held past the gate."),
    LegalMove("rejected", CLAIMABLE, [REJECTED], "Its schema, a check or a rule stopped it."),
    LegalMove("sent_back", UNGATED, [AWAITING_APPROVAL, FAILED], "A person's correction did not pass."),
    LegalMove("sent_to_review", UNGATED, [AWAITING_APPROVAL], "A rule or a budget needs a person."),
    LegalMove("allowed", UNGATED, [READY], "It passed the gate."),
    LegalMove("unmasked", CLAIMABLE, [PROPOSED], "A value in it turned out to be no secret."),
    LegalMove("mended", CLAIMABLE, [PROPOSED], "The template of its payload works now."),
    LegalMove("regated", [READY], [PROPOSED], "Its kind or connection changed, or its facts grew old."),
    LegalMove("expired", CANCELLABLE, [CANCELLED], "It was not sent within expires_after."),

    # Delivery makes these moves. Any attempt ends in done if an earlier one is confirmed meanwhile.
    LegalMove("claimed", CLAIMABLE, [RUNNING], "A dispatcher took a lease on it."),
    LegalMove("window_closed", [READY], [IN_DOUBT], "The provider may have forgotten its key."),
    LegalMove("account_changed", [READY], [IN_DOUBT], "Its connection now names another account."),
    LegalMove("confirmed", [RUNNING], [DONE], "The provider confirmed the call."),
    LegalMove("accepted", [RUNNING], [ACCEPTED, DONE], "The provider will answer later."),
    LegalMove("not_sent", [RUNNING], [READY, FAILED, IN_DOUBT, DONE], "The call did nothing."),
    LegalMove("refused", [RUNNING], [FAILED, IN_DOUBT, DONE], "The provider said no."),
    LegalMove("unknown", [RUNNING], [READY, IN_DOUBT, DONE], "The call may have acted."),
    LegalMove("lease_lost", [RUNNING], [READY, FAILED, IN_DOUBT, DONE], "Its dispatcher fell silent."),
    LegalMove("late_confirmed", {*State} - {RUNNING, DONE}, [DONE], "An old attempt was confirmed."),

    LegalMove("late_accepted", [*CANCELLABLE, IN_DOUBT], [ACCEPTED], "An old attempt was accepted."),
    LegalMove("overdue", [ACCEPTED], [IN_DOUBT], "No report came by its deadline."),
    LegalMove("rewound", CLAIMABLE, [READY], "It may have been sent in a gap, and has a key."),
    LegalMove("rewound", CANCELLABLE | UNSUCCESSFUL, [IN_DOUBT], "It may have been sent in a gap."),

    # A provider's report makes these moves.
    LegalMove("reported", {*State} - {RUNNING, DONE}, [DONE], "It says that it happened."),
    LegalMove("reported", [ACCEPTED, IN_DOUBT, READY, DONE], [FAILED], "It failed, or was returned."),
    # A lookup makes these moves.
    LegalMove("looked_up", [IN_DOUBT], [IN_DOUBT], "The answer proved nothing."),
    LegalMove("looked_up", [ACCEPTED], [ACCEPTED], "It has not ended yet."),
    LegalMove("found", [IN_DOUBT, ACCEPTED], [DONE], "The provider has it."),
    LegalMove("found_failed", [IN_DOUBT, ACCEPTED], [FAILED], "The provider shows it as failed."),
    LegalMove("found_absent", [IN_DOUBT], [PROPOSED, FAILED, CANCELLED], "The provider lacks it."),

    # A person makes these moves.
    LegalMove("approved", [AWAITING_APPROVAL], [PROPOSED, AWAITING_APPROVAL], "An approver said yes."),
    LegalMove("approved", [PROPOSED], [PROPOSED], "Another said yes before a correction was judged."),
    LegalMove("voided", CANCELLABLE, [PROPOSED], "An approval by a stolen token was taken back."),
    LegalMove("declined", [AWAITING_APPROVAL], [REJECTED], "An approver said no."),
    LegalMove("cancelled", CANCELLABLE, [CANCELLED], "It was cancelled, or its event was undone."),
    LegalMove("cancelled", [READY], [IN_DOUBT], "It was cancelled, but may have been sent."),
    LegalMove("retried", [FAILED], [PROPOSED], "An operator retried it."),
    LegalMove("resolved", [IN_DOUBT], [DONE, FAILED, PROPOSED, CANCELLED], "An operator settled it."),
)
# fmt: on

LEGAL: frozenset[tuple[str | None, str, str]] = frozenset(
    (source, move.event, target)
    for move in MOVES
    for source in move.sources
    for target in move.targets
)


class IllegalMove(WrongState):
    """The lifecycle has no such move."""


def require_legal(source: str, event: str, target: str) -> None:
    if (source, event, target) not in LEGAL:
        raise IllegalMove(
            f"No effect goes from {source} to {target} by the event {event}, so nothing was changed. "
            "This is a fault in Oncebox. Please report it."
        )
