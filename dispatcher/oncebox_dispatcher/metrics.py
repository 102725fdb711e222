"""What a dispatcher counts."""

import collections
from collections.abc import Sequence

from prometheus_client import Counter, Gauge, Histogram

from oncebox.store.transitions import Move

ATTEMPTS = Counter("oncebox_attempts", "Attempts that were settled.", ["kind", "outcome"])
LEASES_LOST = Counter("oncebox_leases_lost", "Effects taken from a silent dispatcher.", ["kind"])
CLAIM_SECONDS = Histogram(
    "oncebox_claim_seconds",
    "Time to claim one batch.",
    ["kind"],
    buckets=(0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
)
OLDEST_TRANSACTION_SECONDS = Gauge(
    "oncebox_oldest_transaction_seconds",
    "Age of the oldest open transaction in the database. Claims slow down as it grows.",
)


def count_attempts(kind: str, settlements: Sequence[Move]) -> None:
    for outcome, count in collections.Counter(each.event for each in settlements).items():
        ATTEMPTS.labels(kind, outcome).inc(count)
