"""Tell when no history row below an id can still appear. Ids are handed out before commit."""

from dataclasses import dataclass

from oncebox._postgres.transactions import Transaction


@dataclass(frozen=True, slots=True)
class Horizon:
    """Once `writers` have ended, no history row up to `upto` can still appear."""

    upto: int = 0
    writers: frozenset[str] = frozenset()


def _writers(tx: Transaction) -> frozenset[str]:
    """An insert takes this lock before it takes an id. A prepared transaction has no process."""
    return frozenset(
        tx.values(
            """SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END FROM pg_locks
               WHERE relation = 'oncebox.history'::regclass AND mode = 'RowExclusiveLock'
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
        )
    )


def horizon(tx: Transaction) -> Horizon:
    upto = tx.value("SELECT coalesce(max(id), 0) FROM oncebox.history")
    return Horizon(upto, _writers(tx))


def has_passed(tx: Transaction, awaited: Horizon) -> bool:
    return not awaited.writers or (awaited.writers | {"prepared"}).isdisjoint(_writers(tx))


def server(tx: Transaction) -> str:
    """A horizon holds only for as long as this stays the same."""
    return str(tx.value("SELECT oncebox.lineage_now() || pg_postmaster_start_time()::text"))
