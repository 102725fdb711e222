"""What the PostgreSQL server says of itself."""

from dataclasses import dataclass

from oncebox._jsontext import loads
from oncebox._postgres.transactions import Transaction


@dataclass(frozen=True, slots=True)
class OpenTransaction:
    """`pid` is None for a prepared transaction, whose name is then in `application`."""

    pid: int | None
    role: str | None
    application: str | None
    seconds: float


def oldest_transaction(tx: Transaction) -> OpenTransaction | None:
    """While a snapshot is held, every claim must step over the rows that died since.

    A role without pg_read_all_stats sees only its own.
    """
    return tx.object(
        OpenTransaction,
        """SELECT pid, usename AS role, application_name AS application,
                  date_part('epoch', clock_timestamp() - xact_start) AS seconds
           FROM pg_stat_activity
           WHERE datname = current_database() AND pid <> pg_backend_pid()
             AND backend_type = 'client backend' AND xact_start IS NOT NULL
             AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
           UNION ALL
           SELECT NULL, owner, gid, date_part('epoch', clock_timestamp() - prepared)
           FROM pg_prepared_xacts WHERE database = current_database()
           ORDER BY seconds DESC LIMIT 1""",
    )


def sees_all_transactions(tx: Transaction) -> bool:
    return bool(tx.value("SELECT pg_has_role('pg_read_all_stats', 'USAGE')"))


def settings(tx: Transaction, *names: str) -> dict[str, str]:
    found = tx.value(
        """SELECT json_object_agg(name, current_setting(name))::text
           FROM unnest(CAST(:names AS text[])) name""",
        names=list(names),
    )
    return dict(loads(found))


def has_only_asynchronous_replicas(tx: Transaction) -> bool:
    return bool(
        tx.value(
            """SELECT current_setting('synchronous_standby_names') = ''
                      AND EXISTS (SELECT FROM pg_stat_replication)"""
        )
    )


def is_neon(tx: Transaction) -> bool:
    return bool(tx.value("SELECT current_setting('neon.timeline_id', true)"))


def may_read_tables(tx: Transaction) -> bool:
    return bool(tx.value("SELECT has_table_privilege('oncebox.effect', 'SELECT')"))
