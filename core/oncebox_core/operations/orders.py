"""A person's order about an effect, and the lock under which it is carried out."""

from dataclasses import dataclass

from oncebox._limits import MAX_ID, checked_name, checked_text
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import WrongState
from oncebox_core.store.effects.jobs import Job, lock_row, read_job
from oncebox_core.store.guards import guard_order
from oncebox_core.store.rewinds import gaps

MAX_REASON_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class Order:
    """Who decides, and why. With `revision` or `attempt`, only if the effect is as they saw it.

    `through` is the delegate that speaks for them.
    """

    actor: str
    reason: str | None = None
    revision: int | None = None
    attempt: int | None = None
    through: str | None = None

    def __post_init__(self) -> None:
        checked_name("actor", self.actor)
        checked_text("reason", self.reason or "", MAX_REASON_CHARACTERS)

    def require_as_seen(self, job: Job) -> None:
        if self.revision not in (None, job.revision) or self.attempt not in (None, job.attempt):
            raise WrongState(f"Effect {job.id} has changed since you saw it. Look at it again.")

    def says(self, what: str) -> str:
        why = f": {self.reason.strip().rstrip('.')}" if self.reason else ""
        through = f" through {self.through}" if self.through else ""
        return f"{what} by {self.actor}{through}{why}."


def require_recovered(tx: Transaction) -> None:
    if gaps.is_rewound(tx):
        raise WrongState(
            "The database may have gone back in time, and may have forgotten that this was sent or decided. "
            "Nothing can be decided until an operator has run `oncebox recover`."
        )


def lock(tx: Transaction, effect_id: int, order: Order) -> Job:
    guard_order(tx)
    require_recovered(tx)
    if not 0 < effect_id <= MAX_ID or not lock_row(tx, effect_id):
        raise reading.no_such_effect(effect_id)
    # Read after locking, so that the payload is the one that goes with the locked revision.
    job = read_job(tx, effect_id)
    order.require_as_seen(job)
    return job


def wrong_state(job: Job, rule: str) -> WrongState:
    advice = {
        "in_doubt": " Ask the provider what happened, then resolve it.",
        "accepted": " The provider has it, and will say how it ended.",
        "running": " Wait for its attempt to end.",
    }
    return WrongState(f"{rule}, and effect {job.id} is {job.state}.{advice.get(job.state, '')}")
