"""How many calls may start, under rate limits, concurrency limits and circuit breakers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from oncebox._postgres.transactions import Transaction
from oncebox_core.catalog.model.pacing import Breaker, SharedLimit
from oncebox_core.store.effects import throttles
from oncebox_core.store.effects.moves import Settlement
from oncebox_core.store.effects.throttles import BreakerChange

# Calls reach a provider less evenly than they leave, so burst and refill together stay under 100%.
_REFILL_SHARE, _BURST_SHARE = 0.95, 0.03
_RECHECK_CONCURRENCY_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Allowance:
    """How many calls a claim may start. It holds until the claim's transaction ends.

    `rates` are the rate limits to charge. `probing` names the open breaker that the call will test.
    """

    calls: int
    ask_again_in: float = 0
    rates: tuple[str, ...] = ()
    probing: str | None = None

    def at_most(self, calls: int, ask_again_in: float) -> "Allowance":
        if calls >= self.calls:
            return self
        return replace(self, calls=max(0, calls), ask_again_in=ask_again_in)


def allow(
    tx: Transaction, wanted: int, limits: dict[str, SharedLimit], breaker: str | None
) -> Allowance:
    allowance = _under_breaker(tx, Allowance(wanted), breaker) if breaker else Allowance(wanted)
    # Locks are taken in the order of their names, so that two claims cannot deadlock.
    for name in sorted(limits) if allowance.calls else ():
        if rate := limits[name].rate:
            throttles.lock_limit(tx, name)
            allowance = _under_rate(tx, allowance, name, *rate)
        if concurrency := limits[name].concurrency:
            room = concurrency - throttles.lock_and_count_running(tx, name, limits[name].kinds)
            allowance = allowance.at_most(room, _RECHECK_CONCURRENCY_SECONDS)
    return allowance


def _under_breaker(tx: Transaction, allowance: Allowance, name: str) -> Allowance:
    state = throttles.read_breaker(tx, name)
    if state.may_probe:
        # Only one dispatcher may probe, so the question is asked again under a lock.
        state = throttles.lock_breaker(tx, name)
    if state.probe_in is None:
        return allowance
    allowance = replace(allowance, probing=name if state.may_probe else None)
    return allowance.at_most(int(state.may_probe), max(state.probe_in, 0.1))


def _under_rate(
    tx: Transaction, allowance: Allowance, name: str, calls: int, seconds: float
) -> Allowance:
    per_second = calls / seconds * _REFILL_SHARE
    # The bucket holds a little more than one token, so that a claim which comes late loses nothing.
    burst = max(1 + min(0.5, calls * _BURST_SHARE), calls / max(1, seconds) * _BURST_SHARE)
    tokens = throttles.refill(tx, name, per_second, burst)
    allowance = replace(allowance, rates=(*allowance.rates, name))
    return allowance.at_most(int(tokens), max(1 - tokens % 1, burst / 4) / per_second)


def spend(tx: Transaction, allowance: Allowance, effect_ids: set[int], lease_id: int) -> None:
    if effect_ids and allowance.rates:
        throttles.take_tokens(tx, list(allowance.rates), len(effect_ids))
    if effect_ids and allowance.probing:
        throttles.note_probe(tx, allowance.probing, min(effect_ids), lease_id)


def count_outcomes(
    tx: Transaction, name: str, breaker: Breaker, settled: Sequence[Settlement]
) -> BreakerChange | None:
    """Tell a breaker how calls ended. Any answer but a server's error shows that the provider is up."""
    # One that opens at its first failure has no count to reset, so most outcomes are no news to it.
    has_no_count = breaker.after == 1 and breaker.name is None
    if has_no_count and not any(each.is_outage or each.may_be_probe for each in settled):
        return None
    state = throttles.read_breaker(tx, name)
    if not (state.failures or state.is_open or any(each.is_outage for each in settled)):
        return None
    state = throttles.lock_breaker(tx, name)
    failures, is_open = state.failures, state.is_open
    change: BreakerChange | None = None
    for each in settled:
        # Only the probe can close it: a slow answer from before the outage says nothing about now.
        if is_open and each.lease_id == state.probe_lease:
            is_open = each.is_outage or each.event == "not_sent"
            failures, change = 0, "opened" if is_open else "closed"
        elif not is_open and each.event != "not_sent":
            failures = failures + 1 if each.is_outage else 0
            if failures >= (breaker.after or 1):
                is_open, change = True, "opened"
    pause = min(breaker.max_pause, breaker.pause * 2.0 ** min(state.openings, 30))
    throttles.write_breaker(tx, name, failures, change, pause)
    return change
