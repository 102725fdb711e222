"""The state of rate limits and circuit breakers, which all dispatchers share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Hot, Transaction, decode

_LOCK_CLASS = 0x6F627803
BreakerChange = Literal["opened", "closed"]


def lock_limit(tx: Transaction, name: str) -> None:
    tx.values(f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, hashtext(:name))::text", name=name)


def refill(tx: Transaction, names: list[str], per_second: float, most: float) -> dict[str, float]:
    """Add the tokens that have accrued since the last refill, and return how many each bucket has."""
    found = tx.value(
        """WITH refilled AS (
               INSERT INTO oncebox.rate AS r
               SELECT name, :most, statement_timestamp() FROM unnest(CAST(:names AS text[])) name
               ON CONFLICT (name) DO UPDATE SET at = excluded.at, tokens = least(
                   :most, r.tokens + :per_second * greatest(0, date_part('epoch', excluded.at - r.at)))
               RETURNING name, tokens)
           SELECT json_object_agg(name, tokens)::text FROM refilled""",
        names=names,
        most=float(most),
        per_second=per_second,
    )
    return decode(dict[str, float], found)


def take_tokens(tx: Transaction, counts: Mapping[str, int]) -> None:
    sql = """UPDATE oncebox.rate SET tokens = tokens - taken.value::integer
             FROM json_each_text(CAST(:counts AS json)) taken WHERE name = taken.key"""
    tx.values(sql, counts=dumps(counts))


def lock_and_count_running(tx: Transaction, name: str, kinds: list[str]) -> int:
    sql = f"SELECT oncebox.count_running({_LOCK_CLASS}, :name, CAST(:kinds AS text[]))"
    return int(tx.value(sql, name=name, kinds=kinds))


def running_by_tenant(tx: Transaction, kinds: list[str]) -> dict[str, int]:
    found = tx.value(
        """SELECT coalesce(json_object_agg(tenant, count), '{}')::text FROM (
               SELECT tenant, count(*) FROM oncebox.effect
               WHERE kind = ANY (CAST(:kinds AS text[])) AND state = 'running' AND finished_at IS NULL
               GROUP BY tenant) running""",
        kinds=kinds,
    )
    return decode(dict[str, int], found)


@dataclass(frozen=True, slots=True)
class BreakerState:
    """`probe_in` is the seconds until the next probe may start, and None while it is closed."""

    name: str = ""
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


ANY_TROUBLED_BREAKER = (
    "EXISTS (SELECT FROM oncebox.breaker WHERE failures > 0 OR open_until IS NOT NULL)"
)


def read_breakers(tx: Transaction, names: list[str]) -> dict[str, BreakerState]:
    """Those that are closed and have counted no failure are left out."""
    if not names:
        return {}
    states = tx.objects(
        BreakerState,
        Hot("""SELECT name, failures, openings, probe_lease,
                  date_part('epoch', open_until - clock_timestamp()) AS probe_in,
                  EXISTS (SELECT FROM oncebox.effect WHERE id = probe_effect AND lease_id = probe_lease)
                      AS is_probing
           FROM oncebox.breaker
           WHERE name = ANY ((SELECT CAST(:names AS text[]))::text[])
             AND (failures > 0 OR open_until IS NOT NULL)"""),
        names=names,
    )
    return {state.name: state for state in states}


def lock_breaker(tx: Transaction, name: str, tenant: str) -> BreakerState:
    tx.values(
        "INSERT INTO oncebox.breaker (name, tenant) VALUES (:name, :tenant) "
        "ON CONFLICT (name) DO UPDATE SET name = excluded.name",
        name=name,
        tenant=tenant,
    )
    return read_breakers(tx, [name]).get(name, BreakerState(name))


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
