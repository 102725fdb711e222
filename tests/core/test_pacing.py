import time

import pytest

from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")


def test_four_dispatchers_share_a_rate_and_a_concurrency_limit(box, provider):
    provider.default = answer(delay=0.2)
    limited = http_kind(limits=["erp"], retry={"give_up_after": "1ms"})
    box.apply(limits={"erp": {"rate": "40/s", "concurrency": 6}}, a=limited, b=limited)
    box.record_numbered("a", 70)
    box.record_numbered("b", 70)
    assert box.get(1).reason == "Waiting for its turn under the limit erp."
    for _ in range(4):
        box.dispatch()
    until(lambda: len(provider.requests) > 50)
    provider.default = answer()
    assert box.comes_to_rest() == {"done": 140}
    assert 1 < provider.most_in_flight <= 6
    # A busy machine can only make arrivals later, so count from before the first claim.
    times = [request.at for request in provider.requests]
    assert times[-1] - times[60] >= (140 - 60 - 6 - 2) / 40
    assert box.value("SELECT max(attempt) FROM oncebox.effect") == 1


def test_an_outage_leaves_only_the_calls_in_flight_and_the_probes_in_doubt(box, provider):
    """A minute's outage against the default pauses, at a tenth of the scale."""
    box.apply(charge=http_kind("at_most_once", breaker={"pause": "100ms", "max_pause": "3s"}))
    box.record_numbered("charge", 10_000)
    box.dispatch()
    box.dispatch()
    until(lambda: len(provider.effects) > 50)
    provider.default = answer(503)
    until(lambda: "breaker charge lets only probes through" in box.get(10_000).reason)
    time.sleep(6)
    probes = box.value("SELECT openings FROM oncebox.breaker")
    provider.default = answer()
    before = len(provider.effects)
    until(lambda: len(provider.effects) > before + 100)
    assert 1 < box.counts()["in_doubt"] <= 2 * 10 + probes <= 40
    assert box.sql("SELECT open_until, openings FROM oncebox.breaker") == [(None, 0)]
    box.cli("pause", "charge")  # Otherwise a call could hang on the provider as it closes.


def test_kinds_share_a_named_breaker_and_one_that_can_repeat_tolerates_a_few_failures(
    box, provider
):
    breaker = {"name": "gateway", "after": 3, "pause": "9m", "max_pause": "9m"}
    box.apply(**{name: http_kind(breaker=breaker) for name in ("charge", "refund")})
    provider.then(answer(500), answer(500), answer(), answer(500), answer(500), answer())
    box.dispatch()
    assert [box.settles(box.record(key=key)).state for key in "AB"] == ["done", "done"]
    provider.default = answer(500)
    box.record(key="C")
    until(lambda: box.value("SELECT open_until IS NOT NULL FROM oncebox.breaker"))
    refund = box.record("refund")
    time.sleep(0.6)
    assert ("breaker gateway" in box.get(refund).reason, len(provider.requests)) == (True, 9)


def test_an_answer_is_no_outage(box, provider):
    provider.default = answer(body={"object": "payment_intent", "status": "processing"})
    box.apply(
        charge={"schema": {}, "preset": "stripe", "http": {"url": "${PROVIDER_URL}"}, "slots": 5}
    )
    box.record_numbered("charge", 30)
    box.drain()
    assert (box.counts(), box.sql("TABLE oncebox.breaker")) == ({"in_doubt": 30}, [])
