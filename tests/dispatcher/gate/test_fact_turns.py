"""Effects whose checks read the same fact take turns. The provider's ledger is what the fact reads."""

import asyncio
import threading

import pytest

from tests.support.http_provider import act_then, answer
from tests.support.kinds import http_kind, kind
from tests.support.waiting import until

ENOUGH = [{"that": "payload.cents <= facts.charge.left", "else": "Too little is left."}]
BALANCE = {"http": {"url": "${PROVIDER_URL}/left", "query": {"of": "{{ payload.charge }}"}}}


def left(provider, charge):
    return 100 - sum(e.json["cents"] for e in provider.effects if e.json["charge"] == charge)


@pytest.fixture(autouse=True)
def balances(provider, sdk):
    provider.routes["/left"] = answer(
        body=lambda request: {"left": left(provider, request.target.partition("=")[2])}, acts=False
    )
    sdk.balance = lambda params: {"left": left(provider, params["charge"])}


def refund(box, key, charge="ch_1", cents=80, kind="refund"):
    return box.record(kind, key, {"charge": charge, "cents": cents})


def ends(box, effects):
    return sorted(box.settles(each).state for each in effects)


@pytest.mark.parametrize("fact", [BALANCE, {"python": "sdk:balance"}], ids=["http", "python"])
def test_of_three_refunds_of_80_against_100_one_is_paid(box, provider, fact, mode):
    checked = http_kind(facts={"charge": fact}, checks=ENOUGH)
    box.apply(refund=checked, credit=checked)
    effects = [
        refund(box, 1),
        refund(box, 2),
        refund(box, 3, kind="credit"),
        refund(box, 4, cents=20),
    ]
    box.dispatch(), box.dispatch()
    assert ends(box, effects) == ["done", "done", "rejected", "rejected"]
    assert left(provider, "ch_1") == 0


def test_an_amount_among_a_facts_parameters_does_not_make_it_another_fact(box, provider):
    query = {"cents": "{{ payload.cents }}"} | BALANCE["http"]["query"]
    provider.routes["/left"] = answer(body=lambda _: {"left": left(provider, "ch_1")}, acts=False)
    fact = {"http": BALANCE["http"] | {"query": query}}
    box.apply(refund=http_kind(facts={"charge": fact}, checks=ENOUGH))
    effects = [refund(box, cents, cents=cents) for cents in (80, 70, 60)]
    box.dispatch()
    assert ends(box, effects) == ["done", "rejected", "rejected"]


def test_a_rule_and_a_table_take_turns_too(box):
    box.sql("CREATE TABLE refunds (key text PRIMARY KEY, charge text, cents int)")
    fields = {"charge": "{{ payload.charge }}", "cents": "{{ payload.cents }}"}
    asked = "select 100 - coalesce(sum(cents), 0) as left from refunds where charge = :charge"
    box.apply(
        refund=kind(
            "upsert",
            sql={"table": "refunds", "key_column": "key", "columns": fields},
            facts={"charge": {"sql": asked, "params": {"charge": "{{ payload.charge }}"}}},
            policy=[
                {"name": "fits", "when": ENOUGH[0]["that"], "then": "allow"},
                {"name": "rest", "then": "deny"},
            ],
        )
    )
    effects = [refund(box, n, f"ch_{n % 5}", 30) for n in range(30)]
    box.dispatch(), box.dispatch()
    assert ends(box, effects).count("done") == 15
    assert box.sql("SELECT DISTINCT sum(cents) FROM refunds GROUP BY charge") == [(90,)]


def test_transfers_in_opposite_directions_never_wait_for_each_other_in_a_circle(box, provider):
    other = {"http": BALANCE["http"] | {"query": {"of": "{{ payload.to }}"}}}
    both = [*ENOUGH, {"that": "facts.to.left >= 0", "else": "Closed."}]
    box.apply(refund=http_kind(facts={"charge": BALANCE, "to": other}, checks=both))
    pairs = [("a", "b"), ("b", "a"), ("b", "c"), ("c", "a")] * 3
    effects = [
        box.record("refund", n, {"charge": source, "to": target, "cents": 40})
        for n, (source, target) in enumerate(pairs)
    ]
    box.dispatch(), box.dispatch()
    assert ends(box, effects).count("done") == 6
    assert [left(provider, each) for each in "abc"] == [20] * 3


@pytest.mark.parametrize(
    ("fact", "charges"),
    [
        (BALANCE, "abc"),
        (BALANCE | {"stable": True}, "aaa"),
        ({"http": "${PROVIDER_URL}/left"}, "aaa"),
    ],
    ids=["other parameters", "stable", "no parameters"],
)
def test_those_that_share_no_changing_fact_go_side_by_side(box, provider, fact, charges):
    box.apply(refund=http_kind(facts={"charge": fact}, checks=ENOUGH))

    async def slowly(provider, request, writer):
        while provider.most_in_flight < 3 or len(provider.effects) < 3:
            provider.act(request)
            await asyncio.sleep(0.01)
        return await answer()(provider, request, writer)

    provider.default = slowly
    effects = [refund(box, n, charge, 1) for n, charge in enumerate(charges)]
    box.dispatch()
    assert ends(box, effects) == ["done"] * 3


def test_a_fact_that_hangs_delays_only_those_that_read_it_with_those_parameters(box, provider, sdk):
    mended = threading.Event()
    box.callback(mended.set)
    sdk.balance = lambda params: (params["charge"] != "hung" or mended.wait()) and {"left": 100}
    fact = {"python": "sdk:balance", "timeout": "10m"}
    box.apply(refund=http_kind(facts={"charge": fact}, checks=ENOUGH))
    hung = [refund(box, f"H-{n}", "hung") for n in range(2)]
    others = [refund(box, n, "ch_1", 1) for n in range(3)]
    box.dispatch()
    assert (ends(box, others), len(provider.effects)) == (["done"] * 3, 3)
    mended.set()
    assert ends(box, hung) == ["done"] * 2


def test_a_doubt_keeps_its_turn_and_the_next_says_whom_it_waits_for(box, provider):
    box.apply(refund=http_kind("at_most_once", facts={"charge": BALANCE}, checks=ENOUGH))
    provider.then(act_then("close"))
    box.dispatch()
    first = box.reaches(refund(box, 1, cents=10), "in_doubt")
    second = box.reaches(refund(box, 2, cents=10), "waiting")
    until(lambda: f"effect {first.id}, which is in doubt" in box.get(second).reason)
    assert box.cli("resolve", first.id, "--as", "done").code == 0
    assert (box.reaches(second, "done").attempt, left(provider, "ch_1")) == (1, 80)


def test_two_that_were_each_approved_are_checked_again_one_at_a_time(box, provider):
    box.apply(refund=http_kind(facts={"charge": BALANCE}, checks=ENOUGH, policy=[]))
    effects = [refund(box, n) for n in range(2)]
    box.drain()
    assert [box.cli("approve", each.id).code for each in effects] == [0, 0]
    box.dispatch()
    assert (ends(box, effects), left(provider, "ch_1")) == (["done", "rejected"], 20)
