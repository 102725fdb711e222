"""The `sql` sender. The row and `done` commit together, so this effect is never in doubt."""

from functools import partial
from typing import Any

from oncebox._postgres.database import DATABASE_ERRORS, Database, blames_a_row, describe, sqlstate
from oncebox._postgres.transactions import Db
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.senders import Sql
from oncebox_core.store.effects import leases
from oncebox_core.store.effects.leases import Settlement
from oncebox_core.store.effects.transitions import lock_row
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outcomes import Confirmed, NotSent, Outcome, Refused
from oncebox_dispatcher.senders import sql_rows
from oncebox_dispatcher.senders.base import Call, Sender
from oncebox_dispatcher.telemetry import metrics
from oncebox_dispatcher.telemetry.logs import log_moves


class _LeaseLost(Exception):
    """Rolls the row back."""


class SqlSender(Sender):
    def __init__(self, target: Sql, database: Database, worker: str) -> None:
        self._target = target
        self._database = database
        self._worker = worker

    def prepare(self, attempt: Attempt) -> Call:
        columns = render(self._target.columns, attempt.scope)
        return partial(self._send, attempt, {self._target.key_column: attempt.job.key, **columns})

    async def _send(self, attempt: Attempt, row: dict[str, Any]) -> Outcome | None:
        body = {"table": self._target.table}
        done = attempt.settlement(Confirmed({"body": body}))
        try:
            await self._database.run_async(self._write, row, done, attempt.kind.timeout)
        except _LeaseLost:
            return NotSent("The lease was lost, so the row was rolled back.")
        except DATABASE_ERRORS as error:
            # Even a commit of unknown fate is safe to report so: if it went through,
            # the effect is done, and this report has no lease to act on.
            # A message about the row quotes its values, and reasons are logged.
            cause = (
                f"SQLSTATE {sqlstate(error)}; see its reply"
                if blames_a_row(error)
                else describe(error)
            )
            reason = f"Could not write to {self._target.table}: {cause}."
            reply = {"body": {"sqlstate": sqlstate(error), "message": describe(error)}}
            return (Refused if blames_a_row(error) else NotSent)(reason, reply)
        metrics.meter(attempt.job.kind).settled([(done, attempt.due_since)])
        log_moves(attempt.job.kind, [done])
        return None

    def _write(self, db: Db, row: dict[str, Any], done: Settlement, timeout: float) -> None:
        sql_rows.limit_waiting(db, timeout)
        # The target first: while this waits for its lock, the lease can still be renewed.
        sql_rows.upsert(db, self._target, row)
        lock_row(db, done.id)
        if not leases.settle(db, [done], self._worker):
            raise _LeaseLost
