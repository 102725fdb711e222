"""Which dispatchers are alive, and what slows them."""

from oncebox.store.db import Db

SILENT_AFTER_SECONDS = 30


def announce(db: Db, name: str, kinds: list[str]) -> None:
    db.values(
        """WITH gone AS (
               DELETE FROM oncebox.dispatcher
               WHERE name <> :name AND seen_at < now() - interval '1h')
           INSERT INTO oncebox.dispatcher VALUES (:name, CAST(:kinds AS text[]), clock_timestamp())
           ON CONFLICT (name) DO UPDATE SET kinds = excluded.kinds, seen_at = excluded.seen_at""",
        name=name,
        kinds=kinds,
    )


def retire(db: Db, name: str) -> None:
    db.values("DELETE FROM oncebox.dispatcher WHERE name = :name", name=name)


def served_kinds(db: Db) -> list[str]:
    return db.values(
        """SELECT DISTINCT unnest(kinds) FROM oncebox.dispatcher
           WHERE seen_at > clock_timestamp() - make_interval(secs => :silent)""",
        silent=SILENT_AFTER_SECONDS,
    )


def oldest_transaction_seconds(db: Db) -> float:
    """While a snapshot is held, every claim must step over the rows that died since."""
    return float(
        db.value(
            """SELECT coalesce(date_part('epoch', clock_timestamp() - min(xact_start)), 0)
               FROM pg_stat_activity
               WHERE datname = current_database() AND pid <> pg_backend_pid()
                 AND backend_type = 'client backend'
                 AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)"""
        )
    )
