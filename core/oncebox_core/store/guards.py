"""Settings that protect one transaction, and end with it."""

from typing import Any

from oncebox._postgres.transactions import Hot, Transaction

# With `local`, a commit would not wait for a synchronous standby, and a failover would forget it.
_DURABLE = """CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
                   THEN set_config('synchronous_commit', 'on', true) END"""


def guard_transaction(
    tx: Transaction, lease_seconds: float, question: str = "NULL", **params: Any
) -> Any:
    """Make the commit durable, and free the locked rows should this process freeze.

    A queue's statistics are always out of date, so the planner is held to index lookups.
    It returns the answer to `question`, which is SQL.
    """
    return tx.value(
        Hot(f"""SELECT {question},
                  set_config('idle_in_transaction_session_timeout', :lease_ms, true),
                  set_config('enable_seqscan', 'off', true),
                  set_config('enable_bitmapscan', 'off', true),
                  set_config('enable_hashjoin', 'off', true),
                  set_config('enable_mergejoin', 'off', true),
                  set_config('jit', 'off', true),
                  {_DURABLE}"""),
        lease_ms=str(int(max(lease_seconds, 5) * 1000)),
        **params,
    )


def guard_order(tx: Transaction) -> None:
    """Make a person's decision durable, and bound its wait for a row that an agent has locked."""
    tx.values(f"SELECT set_config('lock_timeout', '5s', true), {_DURABLE}")


def limit_lock_waits(tx: Transaction, milliseconds: int) -> None:
    tx.values("SELECT set_config('lock_timeout', :limit, true)", limit=str(milliseconds))


def limit_statements(tx: Transaction, seconds: int) -> None:
    """Cancel any statement of this transaction that takes longer than this."""
    tx.values("SELECT set_config('statement_timeout', :limit, true)", limit=f"{seconds}s")
