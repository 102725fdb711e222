"""Finish what a change of state set off, and could not do in its own transaction."""

from oncebox._postgres.transactions import Transaction
from oncebox_core.operations import follow_ups, undoing
from oncebox_core.store.effects import loose_ends
from oncebox_core.store.effects.jobs import read_job
from oncebox_core.store.effects.loose_ends import LooseEnd
from oncebox_core.store.guards import guard_order


def tie_up(tx: Transaction, end: LooseEnd) -> None:
    """Raises `UnreadableKind` if only a newer release can do it."""
    guard_order(tx)
    if not loose_ends.take(tx, end):
        return
    job = read_job(tx, end.effect_id)
    match end.task:
        case "undo":
            undoing.resume(tx, job.event)
        case "wake":
            follow_ups.wake_those_behind(tx, [job])
        # Once the effect has moved on, the news is out of date.
        case "notify" if (job.state, job.attempt) == (end.state, end.attempt):
            follow_ups.notify(tx, job.kind, [job])
