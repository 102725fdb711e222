"""The upsert of a `sql` effect."""

from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox_core.catalog.model.senders import Sql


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
