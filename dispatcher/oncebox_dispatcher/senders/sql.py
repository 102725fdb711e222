"""The `sql` sender. The row and `done` commit together, so this effect is never in doubt."""

from functools import partial

from oncebox._postgres.database import Database, blames_a_row, describe, sqlstate
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.senders import Sql
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outcomes import Confirmed, NotSent, Outcome, Refused
from oncebox_dispatcher.senders import sql_rows
from oncebox_dispatcher.senders.base import RowWrite, Sender

_NO_SUCH_INDEX = "42P10"


class SqlSender(Sender):
    def __init__(self, target: Sql, database: Database) -> None:
        self._target = target
        self._database = database

    def prepare(self, attempt: Attempt) -> RowWrite:
        target = self._target
        row = {target.key_column: attempt.job.key, **render(target.columns, attempt.scope)}
        write = partial(sql_rows.upsert, target=target, row=row, seconds=attempt.kind.timeout)
        success = Confirmed({"body": {"table": target.table}})
        return RowWrite(self._database, write, success, self._failure)

    def _failure(self, error: Exception) -> Outcome:
        reply = {"body": {"sqlstate": sqlstate(error), "message": describe(error)}}
        opening = f"Could not write to {self._target.table}"
        if blames_a_row(error):
            # The server's message quotes the row's values, so it stays out of the logged reason.
            return Refused(f"{opening}: SQLSTATE {sqlstate(error)}; see its reply.", reply)
        if sqlstate(error) == _NO_SUCH_INDEX:
            advice = "Give it a unique index. If that is partial, write its condition in `where`."
            return NotSent(
                f"{opening}: no unique index fits {self._target.key_column}. {advice}", reply
            )
        # This is safe even for a commit of unknown fate. If that went through, the effect is done,
        # and this outcome has no lease left to act on.
        return NotSent(f"{opening}: {describe(error)}.", reply)
