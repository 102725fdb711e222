"""When held effects are looked at again. Each statement touches a bounded number of them."""

from collections.abc import Collection, Sequence
from datetime import datetime

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects.moves import Held

MOST_WOKEN = 1000


def prolong(tx: Transaction, holds: Sequence[Held]) -> None:
    """These are locked, and held as they were before, so nothing enters their history."""
    if holds:
        tx.values(
            f"""UPDATE oncebox.effect e SET {Held.CHANGES}
                FROM jsonb_to_recordset(CAST(:holds AS jsonb))
                    AS m (id bigint, to_state text, delay float8, hold_type text, hold_key text)
                WHERE e.id = m.id""",
            holds=dumps(holds),
        )


def nth_last_looks(
    tx: Transaction, kind: str, keys: Sequence[str | None], nth: int
) -> list[float | None]:
    """Seconds until the nth last look at those with each key, or for None at any of the kind."""
    if not keys:
        return []
    look = """(SELECT due_at FROM oncebox.effect WHERE state = 'waiting' AND {}
               ORDER BY due_at DESC OFFSET :skipped LIMIT 1)"""
    return tx.values(
        f"""SELECT date_part('epoch', CASE WHEN key IS NULL
                THEN {look.format("kind = :kind AND finished_at IS NULL AND hold_key IS NOT NULL")}
                ELSE {look.format("hold_key = key")} END - clock_timestamp())
            FROM json_array_elements_text(CAST(:keys AS json)) WITH ORDINALITY AS asked (key, place)
            ORDER BY place""",
        kind=kind,
        keys=dumps(keys),
        skipped=nth - 1,
    )


def release(tx: Transaction, keys: Collection[str]) -> bool:
    """Make those with these keys due. Returns False if some were locked, or were too many."""
    held = f"""SELECT id FROM unnest(CAST(:keys AS text[])) key, LATERAL (
                   SELECT id FROM oncebox.effect WHERE state = 'waiting' AND hold_key = key
                   LIMIT {MOST_WOKEN}) held LIMIT {MOST_WOKEN}"""
    found, woken = wake(tx, held, is_released=True, keys=list(keys))
    if woken:
        tx.nudge_after_commit(())
    return found == woken < MOST_WOKEN


def hasten(tx: Transaction, key: str, count: int) -> None:
    """Make the next few with this key due now."""
    held = """SELECT id FROM oncebox.effect
              WHERE state = 'waiting' AND hold_key = :key AND due_at > now()
              ORDER BY due_at LIMIT :count"""
    wake(tx, held, key=key, count=count)


def hasten_unmade(tx: Transaction) -> None:
    """A new catalog may have mended the templates of these notifications."""
    held = f"SELECT id FROM oncebox.effect WHERE state = 'waiting' AND unmade IS NOT NULL LIMIT {MOST_WOKEN}"
    wake(tx, held)


def hasten_fresh(tx: Transaction, since: datetime) -> datetime | None:
    """Make those due that have been held for another effect since then. Returns the time, if any were."""
    held = f"""SELECT id FROM oncebox.effect
               WHERE state = 'waiting' AND hold_type <> 'fault' AND state_since > :since
                 AND due_at BETWEEN now() AND now() + interval '2s' LIMIT {MOST_WOKEN}"""
    found, _ = wake(tx, held, since=since)
    return tx.value("SELECT now()") if found else None


def wake(
    tx: Transaction, ids: str, *, is_released: bool = False, **params: object
) -> tuple[int, int]:
    """`ids` is a query. Returns how many it found, and how many of those were not locked."""
    found, woken = tx.value(
        f"""WITH found AS MATERIALIZED ({ids}), woken AS (
                UPDATE oncebox.effect SET due_at = least(due_at, clock_timestamp()),
                    hold_key = CASE WHEN NOT {is_released} THEN hold_key END,
                    hold_type = CASE WHEN NOT {is_released} THEN hold_type END
                WHERE id = ANY (ARRAY(
                    SELECT id FROM oncebox.effect
                    WHERE id = ANY (ARRAY(SELECT id FROM found)) AND (state = 'waiting') IS TRUE
                    FOR NO KEY UPDATE SKIP LOCKED))
                RETURNING id)
            SELECT ARRAY[(SELECT count(*) FROM found), (SELECT count(*) FROM woken)]""",
        **params,
    )
    return found, woken


def sweep(tx: Transaction, kind: str, version: int, after: datetime | None) -> datetime | None:
    """Make the next batch due that was held under another version of its kind.

    Without `after`, it is the first batch, whatever its version. Returns what to pass next time,
    or None at the end.
    """
    batch = f"""SELECT id, due_at, catalog_version FROM oncebox.effect
                WHERE kind = :kind AND state = 'waiting' AND finished_at IS NULL
                  AND due_at > coalesce(:after, now()) ORDER BY due_at LIMIT {MOST_WOKEN}"""
    last: datetime | None = tx.value(
        f"SELECT max(due_at) FROM ({batch}) batch HAVING count(*) = {MOST_WOKEN}",
        kind=kind,
        after=after,
    )
    stale = f"SELECT id FROM ({batch}) batch WHERE :is_first OR catalog_version IS DISTINCT FROM :version"
    wake(tx, stale, kind=kind, after=after, version=version, is_first=after is None)
    return last


def waiting_for(tx: Transaction, effect_id: int, limit: int) -> list[int]:
    sql = "SELECT id FROM oncebox.effect WHERE state = 'waiting' AND hold_key = :key LIMIT :limit"
    return tx.values(sql, key=str(effect_id), limit=limit)
