"""How many calls may start, under rate limits, concurrency limits and circuit breakers."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import Struct

from oncebox.shared.jsontext import dumps
from oncebox.shared.tenants import scoped
from oncebox.shared.transactions import Hot, Transaction
from oncebox_core.catalog import Breaker, SharedLimit
from oncebox_core.effects import Job
from oncebox_core.effects.moves import Settlement

# Calls reach a provider less evenly than they leave, so burst and refill together stay under 100%.
_REFILL_SHARE, _BURST_SHARE = 0.95, 0.03
_RECHECK_CONCURRENCY_SECONDS = 0.02
# A function that raises this often in a row is taken to be broken, and not to have met bad payloads.
_MOST_BUGS_IN_A_ROW = 20


@dataclass(frozen=True, slots=True)
class Allowance:
    """How many calls a claim may start. It holds until the claim's transaction ends.

    `rates` are the rate limits to charge. `probing` names the open breaker that the call will test.
    `room` is how many more calls its concurrency limits have room for.
    """

    calls: int
    ask_again_in: float = 0
    rates: tuple[str, ...] = ()
    probing: str | None = None
    room: float = math.inf

    def at_most(self, calls: int, ask_again_in: float) -> "Allowance":
        if calls >= self.calls:
            return self
        return replace(self, calls=max(0, calls), ask_again_in=ask_again_in)


def allow(
    tx: Transaction,
    wanted: Mapping[str, int],
    limits: Mapping[str, SharedLimit],
    breaker: str | None,
) -> dict[str, Allowance]:
    """Each tenant's allowance, under its own breaker and its own buckets of these limits.

    The empty tenant stands for a kind without tenants, and for all tenants together.
    """
    allowances = {tenant: Allowance(calls) for tenant, calls in wanted.items()}
    if breaker:
        allowances |= _under_breakers(tx, allowances, breaker)
    # Locks are taken in one order, so that two claims cannot deadlock.
    for name in sorted(limits, key=lambda name: (limits[name].per is not None, name)):
        asking = {tenant: each for tenant, each in allowances.items() if each.calls}
        if asking and (rate := limits[name].rate):
            allowances |= _under_rate(tx, asking, name, *rate)
        if asking and limits[name].concurrency:
            allowances |= _under_concurrency(tx, allowances, name, limits[name])
    return allowances


def _under_breakers(
    tx: Transaction, asking: dict[str, Allowance], name: str
) -> dict[str, Allowance]:
    tenants, allowances = {scoped(tenant, name): tenant for tenant in asking}, {}
    for own, state in sorted(read_breakers(tx, list(tenants)).items()):
        if state.may_probe:
            # Only one dispatcher may probe, so the question is asked again under a lock.
            state = lock_breaker(tx, own, tenants[own])
        if state.probe_in is not None:
            allowance = replace(asking[tenants[own]], probing=own if state.may_probe else None)
            allowances[tenants[own]] = allowance.at_most(
                int(state.may_probe), max(state.probe_in, 0.1)
            )
    return allowances


def _under_rate(
    tx: Transaction, asking: dict[str, Allowance], name: str, calls: int, seconds: float
) -> dict[str, Allowance]:
    per_second = calls / seconds * _REFILL_SHARE
    # The bucket holds a little more than one token, so that a claim which comes late loses nothing.
    burst = max(1 + min(0.5, calls * _BURST_SHARE), calls / max(1, seconds) * _BURST_SHARE)
    tenants, allowances = {scoped(tenant, name): tenant for tenant in asking}, {}
    tx.values(f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, hashtext(:name))::text", name=name)
    for own, tokens in refill(tx, list(tenants), per_second, burst).items():
        allowance = asking[tenants[own]]
        allowance = replace(allowance, rates=(*allowance.rates, own))
        allowances[tenants[own]] = allowance.at_most(
            int(tokens), max(1 - tokens % 1, burst / 4) / per_second
        )
    return allowances


def _under_concurrency(
    tx: Transaction, asking: dict[str, Allowance], name: str, limit: SharedLimit
) -> dict[str, Allowance]:
    lock_and_count = f"SELECT oncebox.count_running({_LOCK_CLASS}, :name, CAST(:kinds AS text[]))"
    running = {"": tx.value(lock_and_count, name=name, kinds=limit.kinds)}
    if limit.per and running[""]:
        running = running_by_tenant(tx, limit.kinds)
    rooms = {tenant: (limit.concurrency or 0) - running.get(tenant, 0) for tenant in asking}
    return {
        tenant: replace(each, room=min(each.room, rooms[tenant])).at_most(
            rooms[tenant], _RECHECK_CONCURRENCY_SECONDS
        )
        for tenant, each in asking.items()
    }


def spend(
    tx: Transaction, allowances: Mapping[str, Allowance], started: list[Job], lease_id: int
) -> None:
    taken: Counter[str] = Counter()
    for job in started:
        for allowance in (allowances[tenant] for tenant in {"", job.tenant}):
            taken.update(allowance.rates)
            if allowance.probing:
                sql = "UPDATE oncebox.breaker SET probe_effect = :id, probe_lease = :lease WHERE name = :name"
                tx.values(sql, id=job.id, lease=lease_id, name=allowance.probing)
    if taken:
        sql = """UPDATE oncebox.rate SET tokens = tokens - taken.value::integer
                 FROM json_each_text(CAST(:counts AS json)) taken WHERE name = taken.key"""
        tx.values(sql, counts=dumps(taken))


class Outcomes(Struct, frozen=True):
    """How calls ended that one breaker watches."""

    tenant: str
    name: str
    breaker: Breaker
    settled: list[Settlement]

    @property
    def may_be_news(self) -> bool:
        """Whether these could change the breaker. One that opens at its first failure has no count to reset."""
        has_count = self.breaker.after != 1 or self.breaker.name is not None
        return has_count or any(
            each.is_outage or each.is_a_bug or each.may_be_probe for each in self.settled
        )


BreakerChange = Literal["opened", "closed"]


def tell_breakers(
    tx: Transaction, told: Iterable[Outcomes]
) -> list[tuple[Outcomes, BreakerChange]]:
    """Count outcomes against their breakers, and return the breakers that opened or closed."""
    by_name = {scoped(each.tenant, each.name): each for each in told if each.may_be_news}
    troubled = read_breakers(tx, list(by_name))
    return [
        (outcomes, change)
        for name, outcomes in sorted(by_name.items())
        if name in troubled or any(each.is_outage or each.is_a_bug for each in outcomes.settled)
        if (change := _count_outcomes(tx, name, outcomes))
    ]


def _count_outcomes(tx: Transaction, name: str, outcomes: Outcomes) -> BreakerChange | None:
    """Update one breaker. Any answer other than a server error shows that the provider is up."""
    state, breaker = lock_breaker(tx, name, outcomes.tenant), outcomes.breaker
    failures, is_open = state.failures, state.is_open
    change: BreakerChange | None = None
    for each in outcomes.settled:
        # Only the probe can close it: a slow answer from before the outage says nothing about now.
        if is_open and each.lease_id == state.probe_lease:
            is_open = each.is_outage or each.is_a_bug or each.event == "not_sent"
            failures, change = 0, "opened" if is_open else "closed"
        elif not is_open and each.event != "not_sent":
            failures = failures + 1 if each.is_outage or each.is_a_bug else 0
            if failures >= max(breaker.after or 1, _MOST_BUGS_IN_A_ROW if each.is_a_bug else 1):
                is_open, change = True, "opened"
    tx.values(
        """UPDATE oncebox.breaker SET failures = :failures,
               openings = CASE :change WHEN 'opened' THEN openings + 1 WHEN 'closed' THEN 0 ELSE openings END,
               open_until = CASE :change WHEN 'opened' THEN clock_timestamp() + make_interval(secs => :pause)
                                         WHEN 'closed' THEN NULL ELSE open_until END
           WHERE name = :name""",
        name=name,
        failures=failures,
        change=change or "",
        pause=min(breaker.max_pause, breaker.pause * 2.0 ** min(state.openings, 30)),
    )
    return change


_LOCK_CLASS = 0x6F627803


def refill(tx: Transaction, names: list[str], per_second: float, most: float) -> dict[str, float]:
    """Add the tokens that have accrued since the last refill, and return how many each bucket has."""
    return tx.decoded(
        dict[str, float],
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


def running_by_tenant(tx: Transaction, kinds: list[str]) -> dict[str, int]:
    return tx.decoded(
        dict[str, int],
        """SELECT coalesce(json_object_agg(tenant, count), '{}')::text FROM (
               SELECT tenant, count(*) FROM oncebox.effect
               WHERE kind = ANY (CAST(:kinds AS text[])) AND state = 'running' AND finished_at IS NULL
               GROUP BY tenant) running""",
        kinds=kinds,
    )


class BreakerState(Struct, frozen=True):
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
    """The breakers with these names that are open or have counted a failure."""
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
