"""The database's lineage, and each gap in its memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction

Ending = Literal["vouched", "continued", "doubt", "nothing_lost"]


@dataclass(frozen=True, slots=True)
class Gap:
    """A row of `oncebox.rewind`. `owing` are the dispatchers that have yet to give their account."""

    id: int
    cause: str
    since: datetime
    noticed_at: datetime
    is_loss_seen: bool
    is_witnessed: bool
    is_partial: bool
    catalog_version: int | None
    verdict: Ending | None
    owing: list[str]
    now: datetime

    @property
    def is_accounted_for(self) -> bool:
        """Whether the claims that dispatchers wrote down are all that the gap can have sent."""
        return self.is_witnessed and not (self.is_partial or self.owing)


def database_name(tx: Transaction) -> str:
    """It stays the same through a restore, and differs for a copy under another name."""
    return str(
        tx.value("SELECT id || '-' || left(md5(current_database()), 8) FROM oncebox.installation")
    )


def latest(tx: Transaction) -> Gap | None:
    return tx.object(
        Gap,
        """SELECT *, ARRAY(SELECT name FROM oncebox.witness WHERE owes ORDER BY name) AS owing,
                  clock_timestamp() AS now
           FROM oncebox.rewind ORDER BY id DESC LIMIT 1""",
    )


def open_gap(tx: Transaction) -> Gap | None:
    return gap if (gap := latest(tx)) and gap.verdict is None else None


def is_rewound(tx: Transaction) -> bool:
    """This is also true before any dispatcher has noticed."""
    return bool(tx.value("SELECT oncebox.is_rewound()"))


def is_timeline_hidden(tx: Transaction) -> bool:
    sql = "SELECT NOT pg_is_in_recovery() AND split_part(oncebox.lineage_now(), ' ', 2) = '?'"
    return bool(tx.value(sql))


def hiding_follow_ups_of(tx: Transaction, effect_id: int, *, is_reversal: bool) -> int | None:
    """The gap that ended without whole accounts, and may have sent a follow-up of this effect.

    That holds if the effect itself was taken for sent, and has not been found absent since. Nothing
    shows which events were undone in the gap, so for a day it also holds for any reversal.
    """
    gap_id: int | None = tx.value(
        """SELECT min(r.id) FROM oncebox.rewind r
           WHERE r.verdict = 'doubt' AND r.is_partial
             AND r.ended_at > (SELECT created_at FROM oncebox.intent WHERE id = :id)
             AND (:is_reversal AND r.ended_at > now() - interval '1 day' OR (
                 SELECT event = 'rewound' AND at >= r.ended_at FROM oncebox.history
                 WHERE effect_id = :id AND (event = 'rewound' OR state = 'proposed')
                 ORDER BY id DESC LIMIT 1))""",
        id=effect_id,
        is_reversal=is_reversal,
    )
    return gap_id


def lock_and_adopt(tx: Transaction) -> tuple[str | None, str]:
    """Take the database as it is now for the known one. Returns its lineage before and after."""
    before = tx.value("SELECT identity FROM oncebox.lineage FOR UPDATE")
    return before, tx.value(
        "UPDATE oncebox.lineage SET identity = oncebox.lineage_now() RETURNING identity"
    )


def begin(tx: Transaction, cause: str, no_later_than: datetime | None) -> None:
    """The gap starts at the last sign of a dispatcher that is from before `no_later_than`."""
    tx.values(
        """INSERT INTO oncebox.rewind (cause, since)
           SELECT :cause, coalesce(max(at), (SELECT min(applied_at) FROM oncebox.catalog), now())
           FROM (SELECT at FROM oncebox.witness UNION ALL SELECT quiet_since FROM oncebox.lineage) signs
           WHERE at <= coalesce(CAST(:until AS timestamptz), 'infinity')""",
        cause=cause,
        until=no_later_than,
    )


def learn(
    tx: Transaction,
    *,
    is_loss_seen: bool = False,
    is_witnessed: bool = False,
    is_partial: bool = False,
) -> None:
    tx.values(
        """UPDATE oncebox.rewind
           SET is_loss_seen = is_loss_seen OR :seen, is_witnessed = is_witnessed OR :witnessed,
               is_partial = is_partial OR :partial
           WHERE verdict IS NULL""",
        seen=is_loss_seen,
        witnessed=is_witnessed,
        partial=is_partial,
    )


def let_go_on(tx: Transaction, until: Mapping[str, datetime | str], catalog_version: int) -> None:
    tx.values(
        """UPDATE oncebox.rewind SET goes_on = CAST(:until AS jsonb), catalog_version = :version
           WHERE verdict IS NULL""",
        until=dumps(until),
        version=catalog_version,
    )


def held_kinds(tx: Transaction) -> list[str]:
    return tx.values("SELECT name FROM oncebox.rewound_kind ORDER BY name")


def end(tx: Transaction, verdict: Ending, actor: str) -> None:
    tx.values(
        """WITH forgiven AS (UPDATE oncebox.witness SET owes = false WHERE owes)
           UPDATE oncebox.rewind SET verdict = :verdict, ended_at = clock_timestamp(), ended_by = :actor
           WHERE verdict IS NULL""",
        verdict=verdict,
        actor=actor,
    )
