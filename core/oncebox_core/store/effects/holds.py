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
                    AS m (id bigint, to_state text, delay float8, held_by text)
                WHERE e.id = m.id""",
            holds=dumps(holds),
        )


def nth_last_looks(
    tx: Transaction, kind: str, tokens: Sequence[str | None], nth: int
) -> list[float | None]:
    """Seconds until the nth last look at those with each token, or for None at any of the kind."""
    if not tokens:
        return []
    look = """(SELECT due_at FROM oncebox.effect WHERE state = 'waiting' AND {}
               ORDER BY due_at DESC OFFSET :skipped LIMIT 1)"""
    return tx.values(
        f"""SELECT date_part('epoch', CASE WHEN token IS NULL
                THEN {look.format("kind = :kind AND finished_at IS NULL AND held_by <> ''")}
                ELSE {look.format("held_by = token")} END - clock_timestamp())
            FROM json_array_elements_text(CAST(:tokens AS json)) WITH ORDINALITY AS asked (token, place)
            ORDER BY place""",
        kind=kind,
        tokens=dumps(tokens),
        skipped=nth - 1,
    )


def release(tx: Transaction, tokens: Collection[str]) -> bool:
    """Make those with these tokens due. Returns False if some were locked, or were too many."""
    held = f"""SELECT id FROM unnest(CAST(:tokens AS text[])) token, LATERAL (
                   SELECT id FROM oncebox.effect WHERE state = 'waiting' AND held_by = token
                   LIMIT {MOST_WOKEN}) held LIMIT {MOST_WOKEN}"""
    found, woken = wake(tx, held, "NULL", tokens=list(tokens))
    if woken:
        tx.nudge_after_commit(())
    return found == woken < MOST_WOKEN


def hasten(tx: Transaction, token: str, count: int) -> None:
    """Make the next few with this token due now."""
    held = """SELECT id FROM oncebox.effect
              WHERE state = 'waiting' AND held_by = :token AND due_at > now()
              ORDER BY due_at LIMIT :count"""
    wake(tx, held, "held_by", token=token, count=count)


def hasten_unmade(tx: Transaction) -> None:
    """A new catalog may have mended the templates of these notifications."""
    held = f"SELECT id FROM oncebox.effect WHERE state = 'waiting' AND unmade IS NOT NULL LIMIT {MOST_WOKEN}"
    wake(tx, held, "held_by")


def hasten_fresh(tx: Transaction, since: datetime) -> datetime | None:
    """Make those due that have been held for another effect since then. Returns the time, if any were."""
    held = f"""SELECT id FROM oncebox.effect
               WHERE state = 'waiting' AND held_by NOT LIKE 'cause %' AND state_since > :since
                 AND due_at BETWEEN now() AND now() + interval '2s' LIMIT {MOST_WOKEN}"""
    found, _ = wake(tx, held, "held_by", since=since)
    return tx.value("SELECT now()") if found else None


def wake(tx: Transaction, ids: str, held_by: str, **params: object) -> tuple[int, int]:
    """`ids` is a query. Returns how many it found, and how many of those were not locked."""
    found, woken = tx.value(
        f"""WITH found AS MATERIALIZED ({ids}), woken AS (
                UPDATE oncebox.effect SET due_at = least(due_at, clock_timestamp()), held_by = {held_by}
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
    wake(tx, stale, "held_by", kind=kind, after=after, version=version, is_first=after is None)
    return last


def held_by(tx: Transaction, tokens: list[str], limit: int) -> list[int]:
    sql = """SELECT id FROM oncebox.effect
             WHERE state = 'waiting' AND held_by = ANY (CAST(:tokens AS text[])) LIMIT :limit"""
    return tx.values(sql, tokens=tokens, limit=limit)
