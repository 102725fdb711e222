"""What a dispatcher or a relay counts. Each has a label, so that a pool can share their values."""

import time
from functools import cache

from prometheus_client import Counter, Histogram

from oncebox.states import State
from oncebox_core.store.effects.moves import Move

_QUICK = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_ATTEMPTS = Counter("oncebox_attempts", "Attempts that were settled.", ["kind", "outcome"])
_LEASES_LOST = Counter("oncebox_leases_lost", "Effects taken from a silent dispatcher.", ["kind"])
_CLAIM = Histogram("oncebox_claim_seconds", "Time to claim one batch.", ["kind"], buckets=_QUICK)
_CALL = Histogram(
    "oncebox_call_seconds", "Time of one call.", ["kind"], buckets=(*_QUICK, 10, 30, 60, 300)
)
_TO_DONE = Histogram(
    "oncebox_commit_to_done_seconds",
    "Time from recording, run_at or a person's retry until an attempt is confirmed.",
    ["kind"],
    buckets=(*_QUICK, 15, 60, 300, 1800, 7200, 86400),
)
TICKETS_SENT = Counter("oncebox_tickets_sent", "Tickets that a relay sent.", ["kind"])
TICKETS_TAKEN = Counter("oncebox_tickets_taken", "Tickets that a dispatcher took.", ["kind"])


class Meter:
    """One kind's series. They start at zero, so that Prometheus sees their first increase."""

    def __init__(self, kind: str) -> None:
        outcomes = ("confirmed", "accepted", "not_sent", "refused", "unknown")
        self._attempts = {outcome: _ATTEMPTS.labels(kind, outcome) for outcome in outcomes}
        self._to_done = _TO_DONE.labels(kind)
        self.leases_lost = _LEASES_LOST.labels(kind)
        self.claim = _CLAIM.labels(kind)
        self.call = _CALL.labels(kind)

    def settled(self, settlement: Move, due_since: float) -> None:
        self._attempts[settlement.event].inc()
        if settlement.to_state == State.DONE:
            self._to_done.observe(time.monotonic() - due_since)


meter = cache(Meter)
