"""Look after effects that wait for a provider's report, and reports that wait for their effect."""

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.durations import format_duration
from oncebox_core.operations.moving import move
from oncebox_core.store.effects import provider_reports, queue
from oncebox_core.store.effects.jobs import is_full
from oncebox_core.store.effects.moves import Overdue
from oncebox_core.store.guards import guard_transaction

BATCH = 200
_FROZEN_SECONDS = 10


def doubt_overdue(tx: Transaction, kind: str, deadline: float, actor: str) -> bool:
    """Put one batch in doubt. Returns whether there may be more."""
    guard_transaction(tx, _FROZEN_SECONDS)
    jobs = queue.lock_accepted_longer(tx, kind, deadline, BATCH)
    reason = f"The provider accepted it, but has not said how it ended within {format_duration(deadline)}."
    overdue = (
        Overdue(**job.standing(), to_state=State.IN_DOUBT, event="overdue", reason=reason)
        for job in jobs
    )
    return bool(move(tx, overdue, actor)) and is_full(jobs, BATCH)


def review_kept_reports(tx: Transaction) -> bool:
    """A report and the reply that it belongs to may commit side by side, and see nothing of each other.

    Returns whether there may be more.
    """
    guard_transaction(tx, _FROZEN_SECONDS)
    return BATCH in (provider_reports.drop_old(tx, BATCH), provider_reports.apply_due(tx, BATCH))
