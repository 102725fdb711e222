"""A later write is never overtaken by an earlier one."""

import random

import pytest

from tests.support.http_provider import answer
from tests.support.kinds import KEYED, http_kind
from tests.support.waiting import until

SCHEMA = {"type": "object", "properties": {"customer": {}, "street": {}}}
LIMITED = answer(429, headers={"Retry-After": 1})
FAR = [
    {"name": "far", "when": "payload.street == 'Far'", "then": "review"},
    {"name": "rest", "then": "allow"},
]


def move(box, key, street, customer="ana", **run):
    return box.record("address", key, {"customer": customer, "street": street}, run=run or None)


def streets(provider):
    return [each.json["street"] for each in provider.effects]


@pytest.mark.parametrize(
    ("keys", "run"),
    [
        ({"repeat": "upsert", "bound": ["customer"]}, {}),
        ({"repeat": "upsert", "http": {"url": "${PROVIDER_URL}/{{ payload.customer }}"}}, {}),
        ({"repeat": KEYED}, {"conversation": "C-1"}),
        ({"repeat": "at_most_once", "policy": FAR}, {"conversation": "C-1"}),
    ],
    ids=["upsert", "by its url", "conversation", "gated"],
)
def test_a_correction_waits_for_the_write_that_met_a_rate_limit(
    box, provider, keys, run, mode_if_thorough
):
    box.apply(address=http_kind(schema=SCHEMA, **keys))
    provider.then(LIMITED)
    box.dispatch(), box.dispatch()
    move(box, "M-1", "Old", **run)
    until(lambda: provider.requests)
    box.settles(move(box, "M-2", "New", **run))
    assert streets(provider) == ["Old", "New"]


def test_many_lines_keep_their_order_through_refusals_and_retries(box, provider):
    chance = random.Random(5)
    provider.default = lambda *given: answer(chance.choice([200, 200, 429, 422]))(*given)
    box.apply(address=http_kind("upsert", schema=SCHEMA, bound=["customer"]))
    for n in range(120):
        move(box, n, n, customer=n % 6)
    box.dispatch(), box.dispatch()
    assert box.comes_to_rest().keys() == {"done", "failed"}
    for customer in range(6):
        own = [
            each.json["street"] for each in provider.requests if each.json["customer"] == customer
        ]
        assert (own == sorted(own), len(set(own))) == (True, 20)


def test_another_customers_write_is_not_held(box, provider):
    box.apply(address=http_kind("upsert", schema=SCHEMA, bound=["customer"], retry={"first": "9m"}))
    provider.then(answer(500))
    box.dispatch()
    move(box, "M-1", "Old")
    until(lambda: provider.requests)
    behind = move(box, "M-2", "New")
    box.settles(move(box, "M-3", "Other", "bob"))
    assert (streets(provider), "earlier effect" in box.get(behind).reason) == (["Other"], True)


def test_one_that_awaits_approval_holds_no_other_and_an_overtaken_upserts_approval_lapses(
    box, provider
):
    box.apply(address=http_kind("upsert", schema=SCHEMA, bound=["customer"], policy=FAR))
    box.dispatch()
    old = box.reaches(move(box, "M-1", "Far"), "awaiting_approval")
    box.settles(move(box, "M-2", "Near"))
    assert box.cli("approve", old.id).code == 0
    again = until(lambda: "overtaken" in ((now := box.get(old)).reason or "") and now)
    assert (again.state, streets(provider)) == ("awaiting_approval", ["Near"])
    assert box.cli("approve", old.id, "--revision", again.revision).code == 0
    assert (box.settles(old).state, streets(provider)) == ("done", ["Near", "Far"])


def test_a_retry_of_an_old_upsert_asks_before_it_writes_over_a_newer_one(box, provider):
    box.apply(address=http_kind("upsert", schema=SCHEMA, bound=["customer"]))
    provider.then(answer(422))
    box.dispatch()
    old = box.settles(move(box, "M-1", "Old"))
    box.settles(move(box, "M-2", "New"))
    assert box.cli("retry", old.id).code == 0
    assert "overtaken" in box.reaches(old, "awaiting_approval").reason
    assert streets(provider) == ["New"]
