"""The state of rate limits and circuit breakers, which all dispatchers share."""

from dataclasses import dataclass
from typing import Literal

from oncebox._postgres.transactions import Transaction

_LOCK_CLASS = 0x6F627803
BreakerChange = Literal["opened", "closed"]


def lock_limit(tx: Transaction, name: str) -> None:
    tx.values(f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, hashtext(:name))::text", name=name)


def refill(tx: Transaction, name: str, per_second: float, most: float) -> float:
    """Add the tokens that have accrued since the last refill, and return how many there are."""
    tokens: float = tx.value(
        """INSERT INTO oncebox.rate AS r VALUES (:name, :most, statement_timestamp())
           ON CONFLICT (name) DO UPDATE SET at = excluded.at, tokens = least(
               :most, r.tokens + :per_second * greatest(0, date_part('epoch', excluded.at - r.at)))
           RETURNING tokens""",
        name=name,
        most=float(most),
        per_second=per_second,
    )
    return tokens


def take_tokens(tx: Transaction, names: list[str], count: int) -> None:
    sql = (
        "UPDATE oncebox.rate SET tokens = tokens - :count WHERE name = ANY (CAST(:names AS text[]))"
    )
    tx.values(sql, count=count, names=names)


def lock_and_count_running(tx: Transaction, name: str, kinds: list[str]) -> int:
    sql = f"SELECT oncebox.count_running({_LOCK_CLASS}, :name, CAST(:kinds AS text[]))"
    return int(tx.value(sql, name=name, kinds=kinds))


@dataclass(frozen=True, slots=True)
class BreakerState:
    """`probe_in` is the seconds until the next probe may start, and None while it is closed."""

    failures: int = 0
    openings: int = 0
    probe_in: float | None = None
    probe_lease: int | None = None
    is_probing: bool = False

    @property
    def is_open(self) -> bool:
        return self.probe_in is not None

    @property
    def may_probe(self) -> bool:
        return self.probe_in is not None and self.probe_in <= 0 and not self.is_probing


def read_breaker(tx: Transaction, name: str) -> BreakerState:
    state = tx.object(
        BreakerState,
        """SELECT failures, openings, probe_lease,
                  date_part('epoch', open_until - clock_timestamp()) AS probe_in,
                  EXISTS (SELECT FROM oncebox.effect WHERE id = probe_effect AND lease_id = probe_lease)
                      AS is_probing
           FROM oncebox.breaker WHERE name = :name""",
        name=name,
    )
    return state or BreakerState()


def lock_breaker(tx: Transaction, name: str) -> BreakerState:
    tx.values(
        "INSERT INTO oncebox.breaker (name) VALUES (:name) "
        "ON CONFLICT (name) DO UPDATE SET name = excluded.name",
        name=name,
    )
    return read_breaker(tx, name)


def note_probe(tx: Transaction, name: str, effect_id: int, lease_id: int) -> None:
    sql = "UPDATE oncebox.breaker SET probe_effect = :id, probe_lease = :lease WHERE name = :name"
    tx.values(sql, id=effect_id, lease=lease_id, name=name)


def write_breaker(
    tx: Transaction, name: str, failures: int, change: BreakerChange | None, pause_seconds: float
) -> None:
    tx.values(
        """UPDATE oncebox.breaker SET failures = :failures,
               openings = CASE :change WHEN 'opened' THEN openings + 1 WHEN 'closed' THEN 0 ELSE openings END,
               open_until = CASE :change WHEN 'opened' THEN clock_timestamp() + make_interval(secs => :pause)
                                         WHEN 'closed' THEN NULL ELSE open_until END
           WHERE name = :name""",
        name=name,
        failures=failures,
        change=change or "",
        pause=pause_seconds,
    )
