"""Rates, concurrency and circuit breakers, held across all dispatchers."""

from collections.abc import Sequence
from dataclasses import dataclass

from oncebox._postgres.transactions import Db
from oncebox_core.catalog.model.pacing import Breaker, SharedLimit
from oncebox_core.store.effects.leases import Settlement

_LOCK_CLASS = 0x6F627803
# Calls reach a provider a little unevenly. Burst and refill together leave it some margin.
_REFILL_SHARE, _BURST_SHARE = 0.95, 0.03
_FULL_SECONDS = 0.02
_NO_LIMIT = 10**9


@dataclass(frozen=True, slots=True)
class _BreakerState:
    failures: int
    openings: int
    opens_in: float | None
    probe_lease: int | None
    is_probing: bool


class Allowance:
    """How many calls a claim may start. It holds until the claim's transaction ends."""

    def __init__(self, db: Db, limits: dict[str, SharedLimit], breaker: str | None) -> None:
        self.calls = _NO_LIMIT
        self.ask_again_in = 0.0
        self._db = db
        self._rates: list[str] = []
        self._probing: str | None = None
        if breaker is not None:
            self._heed_breaker(breaker)
        for name in sorted(limits) if self.calls else ():
            db.values(
                f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, hashtext(:name))::text", name=name
            )
            if rate := limits[name].rate:
                self._heed_rate(name, *rate)
            if concurrency := limits[name].concurrency:
                self._at_most(concurrency - _running(db, limits[name].kinds), _FULL_SECONDS)

    def _at_most(self, calls: int, ask_again_in: float) -> None:
        if calls < self.calls:
            self.calls, self.ask_again_in = max(0, calls), ask_again_in

    def _heed_rate(self, name: str, calls: int, seconds: float) -> None:
        refill = calls / seconds * _REFILL_SHARE
        # One whole token, and a little over, so that a claim which comes late loses nothing.
        burst = max(1 + min(0.5, calls * _BURST_SHARE), calls / max(1, seconds) * _BURST_SHARE)
        tokens = self._db.value(
            """INSERT INTO oncebox.rate AS r VALUES (:name, :burst, statement_timestamp())
               ON CONFLICT (name) DO UPDATE SET at = excluded.at, tokens = least(
                   :burst, r.tokens + :refill * greatest(0, date_part('epoch', excluded.at - r.at)))
               RETURNING tokens""",
            name=name,
            burst=float(burst),
            refill=refill,
        )
        self._rates.append(name)
        self._at_most(int(tokens), max(1 - tokens % 1, burst / 4) / refill)

    def _heed_breaker(self, name: str) -> None:
        state = _breaker(self._db, name, lock=False)
        if state and state.opens_in is not None and state.opens_in <= 0 and not state.is_probing:
            state = _breaker(self._db, name, lock=True)
        if state is None or state.opens_in is None:
            return
        may_probe = state.opens_in <= 0 and not state.is_probing
        self._probing = name if may_probe else None
        self._at_most(int(may_probe), max(state.opens_in, 0.1))

    def spend(self, effect_ids: set[int], lease_id: int) -> None:
        if effect_ids and self._rates:
            self._db.values(
                "UPDATE oncebox.rate SET tokens = tokens - :calls WHERE name = ANY (CAST(:names AS text[]))",
                calls=len(effect_ids),
                names=self._rates,
            )
        if effect_ids and self._probing:
            self._db.values(
                "UPDATE oncebox.breaker SET probe_effect = :id, probe_lease = :lease WHERE name = :name",
                id=min(effect_ids),
                lease=lease_id,
                name=self._probing,
            )


def _running(db: Db, kinds: list[str]) -> int:
    return int(
        db.value(
            """SELECT count(*) FROM oncebox.effect WHERE kind = ANY (CAST(:kinds AS text[]))
               AND state = 'running' AND finished_at IS NULL""",
            kinds=kinds,
        )
    )


def _breaker(db: Db, name: str, *, lock: bool) -> _BreakerState | None:
    if lock:
        db.values(
            "INSERT INTO oncebox.breaker (name) VALUES (:name) "
            "ON CONFLICT (name) DO UPDATE SET name = excluded.name",
            name=name,
        )
    return db.object(
        _BreakerState,
        """SELECT failures, openings, probe_lease,
                  date_part('epoch', open_until - clock_timestamp()) AS opens_in,
                  EXISTS (SELECT FROM oncebox.effect WHERE id = probe_effect AND lease_id = probe_lease)
                      AS is_probing
           FROM oncebox.breaker WHERE name = :name""",
        name=name,
    )


def count_outcomes(
    db: Db, name: str, breaker: Breaker, settled: Sequence[Settlement]
) -> str | None:
    """Returns "opened" or "closed" if that happened. Only an unknown outcome is a failure."""
    has_failure = any(each.event == "unknown" for each in settled)
    state = _breaker(db, name, lock=False)
    if not has_failure and (state is None or (state.failures == 0 and state.opens_in is None)):
        return None
    state = _breaker(db, name, lock=True)
    assert state is not None
    failures, is_open, change = state.failures, state.opens_in is not None, None
    for each in settled:
        # A slow answer to a call from before the outage says nothing about now.
        if is_open and each.lease_id == state.probe_lease:
            is_open = each.event in ("unknown", "not_sent")
            failures, change = 0, "opened" if is_open else "closed"
        elif not is_open and each.event != "not_sent":
            failures = failures + 1 if each.event == "unknown" else 0
            if failures >= (breaker.after or 1):
                is_open, change = True, "opened"
    db.values(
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
