"""The `sql` sender. The row and `done` commit together, so this effect is never in doubt."""

from functools import partial
from typing import Any

from oncebox.shared.database import Database, blames_a_row, describe, sqlstate
from oncebox.shared.jsontext import dumps
from oncebox.shared.outcomes import Confirmed, NotSent, Outcome, Refused
from oncebox.shared.transactions import Transaction
from oncebox_core.catalog import Sql, render
from oncebox_dispatcher.senders.base import Attempt, RowWrite, Sender

_NO_SUCH_INDEX = "42P10"


class SqlSender(Sender):
    def __init__(self, target: Sql, database: Database) -> None:
        self._target = target
        self._database = database

    def prepare(self, attempt: Attempt) -> RowWrite:
        target = self._target
        row = {target.key_column: attempt.job.key, **render(target.columns, attempt.scope)}
        write = partial(upsert, target=target, row=row, seconds=attempt.kind.timeout)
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


def _limit_waiting(tx: Transaction, seconds: float) -> None:
    tx.allow(seconds + 1)
    tx.values(
        """SELECT set_config('lock_timeout', :lock_ms, true),
                  set_config('statement_timeout', :whole_ms, true),
                  set_config('idle_in_transaction_session_timeout', :whole_ms, true)""",
        lock_ms=str(max(1, int(min(5, seconds / 2) * 1000))),
        whole_ms=str(max(1, int(min(seconds, 86400) * 1000))),
    )


def upsert(tx: Transaction, target: Sql, row: dict[str, Any], seconds: float) -> None:
    """The row travels as JSON, and PostgreSQL converts each field to its column's type."""
    _limit_waiting(tx, seconds)
    predicate = "WHERE " + target.where.replace(":", "\\:") if target.where else ""
    table = ".".join(map(_quoted, target.table.split(".")))
    # This gives the table's row type. A cast would pick a built-in type of the same name instead.
    row_type = f"(SELECT COALESCE(target.*) FROM {table} target WHERE false)"
    columns = ", ".join(map(_quoted, row))
    updates = ", ".join(f"{name} = excluded.{name}" for name in map(_quoted, target.columns))
    tx.values(
        f"""INSERT INTO {table} ({columns})
            SELECT {columns} FROM jsonb_populate_record({row_type}, CAST(:row AS jsonb))
            ON CONFLICT ({_quoted(target.key_column)}) {predicate}
            {f"DO UPDATE SET {updates}" if updates else "DO NOTHING"}""",
        row=dumps(row),
    )


def _quoted(name: str) -> str:
    """The catalog admits no quote in a name. A colon would read as a parameter."""
    return '"' + name.replace(":", "\\:") + '"'
