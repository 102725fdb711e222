"""Carry out a `sql` effect and mark it done, in one transaction."""

from oncebox._postgres.database import DATABASE_ERRORS
from oncebox._postgres.transactions import Transaction
from oncebox_core.operations.moving import move
from oncebox_core.store.effects.jobs import lock_row
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.delivery.settlement import settlement_of
from oncebox_dispatcher.outcomes import Committed, NotSent, Outcome
from oncebox_dispatcher.senders.base import RowWrite


class _LeaseLost(Exception):
    """Raising this rolls the row back."""


async def write_row(attempt: Attempt, call: RowWrite, actor: str) -> Outcome:
    done = settlement_of(attempt, call.success)

    def write(tx: Transaction) -> None:
        # The user's table comes first. While that waits for a lock, the lease can still be renewed.
        call.write(tx)
        lock_row(tx, done.id)
        if not move(tx, [done], actor):
            raise _LeaseLost

    try:
        await call.database.run_async(write)
    except _LeaseLost:
        return NotSent("The lease was lost, so the row was rolled back.")
    except DATABASE_ERRORS as error:
        return call.failure(error)
    return Committed(call.success.reply)
