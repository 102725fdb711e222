"""An outbox in which everything that the measures count has happened."""

import pytest

from oncebox import Conflict, Intent
from tests.support.http_provider import answer
from tests.support.kinds import charge_kind
from tests.support.waiting import until

POLICY = [
    {"name": "absurd", "when": "payload.amount > 1000.0", "then": "deny"},
    {"name": "small", "when": "payload.amount < 100.0", "then": "allow"},
]


def play(box, provider, **more_kinds):
    """Six charges: four end done, one is denied by policy and one by a person."""

    def charge(key, amount, run, cost=None, **fields):
        claims = {"id": run, "workflow": "refunds" if run == "r3" else "triage", "cost": cost}
        return box.record(key=key, payload={"amount": amount, **fields}, run=claims)

    box.apply(charge=charge_kind(policy=POLICY), **more_kinds)
    provider.then(answer(429))
    charge("A", 5, "r1", 0.1)
    until(lambda: box.drain() or provider.effects)
    charge("B", 5, "r1", 0.25)
    approved, declined = charge("C", 500, "r2", 0.5), charge("D", 500, "r3", 1)
    charge("E", 5, "r3")
    charge("F", 5000, "r3")
    charge("A", 5, "rerun", 0.125)
    charge("A", 5, "rerun", note="Said differently")
    with pytest.raises(Conflict):
        box.outbox.commit(Intent("charge", {"amount": 6}, "A", {"id": "rerun"}))
    box.drain()
    assert box.cli("approve", approved.id).code == box.cli("reject", declined.id).code == 0
    for _ in range(2):
        box.outbox.note("r2", cost=0.125, outcome="stockout_avoided", value=300)
    box.outbox.note("r1", outcome="stockout_avoided", value=20.5)
    box.drain()
    assert box.comes_to_rest() == {"done": 4, "rejected": 2}
