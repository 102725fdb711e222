"""Settings that protect one transaction, and end with it."""

from oncebox._postgres.transactions import Transaction


def guard_transaction(tx: Transaction, lease_seconds: float) -> None:
    """Make the commit durable, and free the locked rows should this process freeze.

    A queue's statistics are always out of date, so the planner is held to index lookups.
    """
    tx.values(
        """SELECT set_config('idle_in_transaction_session_timeout', :lease_ms, true),
                  set_config('enable_seqscan', 'off', true),
                  set_config('enable_bitmapscan', 'off', true),
                  set_config('enable_hashjoin', 'off', true),
                  set_config('enable_mergejoin', 'off', true),
                  set_config('jit', 'off', true),
                  CASE WHEN current_setting('synchronous_commit') = 'off'
                       THEN set_config('synchronous_commit', 'on', true) END""",
        lease_ms=str(int(max(lease_seconds, 5) * 1000)),
    )


def limit_statements(tx: Transaction, seconds: int) -> None:
    """Cancel any statement of this transaction that takes longer than this."""
    tx.values("SELECT set_config('statement_timeout', :limit, true)", limit=f"{seconds}s")
