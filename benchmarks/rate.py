"""Four dispatchers under one rate and one concurrency limit, counted at the provider."""

import bisect
from contextlib import ExitStack
from itertools import accumulate

from benchmarks.contenders import charge_kind, record_backlog
from benchmarks.rig import ONCEBOX, running, spread

RATE, CONCURRENCY, SECONDS = 200, 40, 10


def measure(rig):
    with rig.database() as url, ExitStack() as stack:
        limits = {"provider": {"rate": f"{RATE}/s", "concurrency": CONCURRENCY}}
        rig.outbox(
            url, limits, charge=charge_kind(f"{rig.provider_url}/100ms", limits=["provider"])
        )
        record_backlog(url, RATE * SECONDS * 3)
        rig.clear_ledger()
        command = [*ONCEBOX, "dispatch", "--database-url", url, "--log-level", "warning"]
        workers = [stack.enter_context(running(command)) for _ in range(4)]
        rig.await_requests(RATE * (SECONDS + 3), *workers)
        ledger = rig.ledger()
    starts = sorted(start for start, _, _ in ledger)
    busiest = max(bisect.bisect_left(starts, at + 1) - n for n, at in enumerate(starts))
    changes = sorted([(start, 1) for start, _, _ in ledger] + [(end, -1) for _, end, _ in ledger])
    steady = starts[RATE * 2 : -RATE]  # Once all four have started.
    return len(steady) / (steady[-1] - steady[0]), busiest, max(accumulate(n for _, n in changes))


def run(rig, repeats, count):
    rates, busiest, in_flight = zip(*(measure(rig) for _ in range(repeats)), strict=True)
    print(f"Four dispatchers, limited to {RATE}/s and {CONCURRENCY} at once")
    print(f"  {spread([rate / RATE for rate in rates], 2)} of the rate")
    print(f"  At most {max(busiest)} calls in any second, and {max(in_flight)} at once")
