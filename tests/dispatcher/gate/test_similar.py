import pytest

from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.waiting import until

SIMILAR = {"same": ["n"], "within": "7d", "then": "review"}


def send(box, key, n=1, **more):
    effect = box.record("refund", key, {"n": n, **more})
    box.drain()
    return box.get(effect)


@pytest.mark.parametrize(
    ("then", "state"),
    [("review", "awaiting_approval"), pytest.param("deny", "rejected", marks=pytest.mark.thorough)],
)
def test_of_100_racing_pairs_exactly_one_each_is_sent(box, provider, then, state):
    # Few slots make each batch small, so that the twins of a pair meet in different dispatchers.
    facts = {"f": {"http": "${PROVIDER_URL}/fact"}}
    provider.routes["/fact"] = answer(body={}, acts=False)
    box.apply(refund=http_kind(similar=SIMILAR | {"then": then}, facts=facts, slots=3))
    for _ in range(4):
        box.dispatch()
    box.sql(
        """SELECT count(*) FROM generate_series(0, 199) n,
           oncebox.record('refund', 'K-' || n, jsonb_build_object('n', n / 2))"""
    )
    until(lambda: box.counts() == {"done": 100, state: 100}, box.counts)
    assert provider.numbers() == list(range(100))


def test_only_what_may_have_happened_within_the_period_counts(box, provider):
    box.apply(refund=http_kind())
    send(box, "before the rule", 1.0, note="x")
    box.apply(refund=http_kind(similar=SIMILAR))
    twin = send(box, "twin")
    assert twin.reason == "It has the same n as effect 1 (done)."
    assert "same n as effect 1" in box.cli("explain", "refund", "--payload", '{"n": 1}').out
    box.cli("reject", twin.id)
    box.sql("UPDATE oncebox.effect SET finished_at = now() - interval '8d'")
    provider.then(answer(402))
    assert [send(box, key).state for key in "AB"] == ["failed", "done"]
    box.cli("retry", "--key", "A")
    box.drain()
    assert box.outbox.get(kind="refund", key="A").state == "awaiting_approval"


def test_a_twin_is_still_found_once_its_field_has_gained_a_default(box, provider):
    similar = SIMILAR | {"same": ["n", "currency"]}
    for key, currency in (("A", {}), ("B", {"default": "USD"})):
        schema = {"type": "object", "properties": {"n": {}, "currency": currency}}
        box.apply(refund=http_kind(similar=similar, schema=schema))
        latest = send(box, key)
    assert (latest.state, len(provider.effects)) == ("awaiting_approval", 1)


@pytest.mark.parametrize("later", [{}, {"default": "EUR"}])
def test_a_twin_has_the_default_that_it_was_sent_with(box, provider, later):
    def apply(currency):
        schema = {"type": "object", "properties": {"n": {}, "currency": currency}}
        box.apply(refund=http_kind(similar=SIMILAR | {"same": ["n", "currency"]}, schema=schema))

    apply({"default": "USD"})
    send(box, "A")
    apply(later)
    states = [send(box, each, currency=each).state for each in ("USD", "EUR")]
    assert (states, len(provider.effects)) == (["awaiting_approval", "done"], 2)
    box.cli("erase", "A")
    assert "effect 1 (done)" in send(box, "B").reason
    assert "effect 1 (done)" in box.cli("explain", "refund", "--payload", '{"n": 1}').out


def test_an_unfinished_twin_counts_at_any_age(box, provider):
    box.apply(refund=http_kind("at_most_once", similar=SIMILAR))
    provider.then(answer(500))
    send(box, "A")
    box.sql("UPDATE oncebox.effect SET gated_at = now() - interval '8d'")
    assert "effect 1 (in_doubt)" in send(box, "B").reason


def test_an_approval_covers_only_the_twins_that_it_named(box, provider):
    box.apply(refund=http_kind(similar=SIMILAR))
    _, second, third = (send(box, key) for key in "ABC")
    for effect in (third, second):
        box.cli("approve", effect.id)
        box.drain()
    assert "The approval has lapsed" in box.get(second).reason
    assert ("effect 3 (done)" in box.get(second).reason, len(provider.effects)) == (True, 2)
    box.cli("approve", second.id, "--revision", box.get(second).revision)
    box.drain()
    assert len(provider.effects) == 3


def test_a_twin_that_waits_because_of_an_effect_does_not_stop_it_when_it_is_gated_again(
    box, provider
):
    box.apply(refund=http_kind(similar=SIMILAR, retry={"first": "1h", "max": "1h"}))
    provider.then(answer(429))
    first, _ = send(box, "A"), send(box, "B")
    box.apply(refund=http_kind(similar=SIMILAR))
    box.make_due()
    box.drain()
    assert (box.get(first).state, len(provider.effects)) == ("done", 1)


def test_a_moment_is_the_same_in_any_time_zone(box, provider):
    box.apply(refund=http_kind(similar=SIMILAR | {"then": "deny"}))
    times = [
        "2030-01-01T10:00:00Z",
        "2030-01-01T11:00:00.0+01:00",
        "2030-01-01T11:00:00Z",
        "2030-02-31T11:00:00Z",
    ]
    states = [send(box, key, n).state for key, n in enumerate(times)]
    assert states == ["done", "rejected", "done", "done"]
