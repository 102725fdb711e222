import random

from oncebox_core import gate
from oncebox_core.catalog import Budget
from tests.support.bank import ACCEPTS, payout_kind, settle
from tests.support.http_provider import answer
from tests.support.kinds import http_kind

DAILY = {"name": "daily", "limit": 100, "period": "1d", "amount": "payload.amount"}


def spend(box, key, amount, kind="charge", **more):
    effect = box.record(kind, key, {"amount": amount} | more)
    box.drain()
    return box.get(effect)


def test_200_racing_effects_on_four_dispatchers_never_overspend(box, provider):
    budget = DAILY | {"limit": 1000, "amount": "7"}
    facts = {"slow": {"http": "${PROVIDER_URL}/fact"}}
    provider.routes["/fact"] = answer(acts=False, delay=0.05)
    box.apply(**{name: http_kind(budgets=[budget], facts=facts, slots=5) for name in ("a", "b")})
    for process in [box.spawn("dispatch") for _ in range(4)]:
        process.await_log("dispatcher started")
    box.record_numbered("a", 100)
    box.record_numbered("b", 100)
    assert box.comes_to_rest() == {"done": 142, "awaiting_approval": 58}
    assert len(provider.effects) == 142
    assert (
        box.value("SELECT count(DISTINCT actor) FROM oncebox.history WHERE event = 'allowed'") > 1
    )


def test_past_the_limit_a_person_decides_and_that_counts_too(box, provider):
    box.apply(charge=http_kind(budgets=[DAILY]))
    first, over = spend(box, 1, 99.9), spend(box, 2, 0.2)
    assert (first.state, over.reason) == ("done", "It would exceed the budget daily.")
    assert over.verdict["budgets"] == [{"name": "daily", "amount": 0.2, "left": 0.1}]
    box.cli("approve", over.id)
    assert spend(box, 3, 0.1).state == "awaiting_approval"
    box.sql("UPDATE oncebox.spending SET at = at - interval '25 hours'")
    assert (spend(box, 4, 100).state, len(provider.effects)) == ("done", 3)


def test_what_never_happened_gives_its_share_back_and_doubt_does_not(box, provider):
    box.apply(charge=http_kind("at_most_once", budgets=[DAILY]))
    provider.then(answer(400), answer(429, headers={"Retry-After": 600}), answer(500))
    assert spend(box, 1, 100).state == "failed"
    assert box.cli("cancel", spend(box, 2, 100).id).code == 0
    assert [spend(box, key, 100).state for key in (3, 4)] == ["in_doubt", "awaiting_approval"]


def test_a_count_for_each_customer(box, provider):
    box.apply(
        charge=http_kind(budgets=[{"name": "n", "limit": 1, "period": "1d", "per": "payload.who"}])
    )
    states = [spend(box, key, 5, who=who).state for key, who in enumerate("aba")]
    assert states == ["done", "done", "awaiting_approval"]


def test_an_amount_that_is_no_amount_goes_to_review(box, provider):
    box.apply(charge=http_kind(budgets=[DAILY]))
    assert {spend(box, n, amount).state for n, amount in enumerate([-5, "5", None])} == {
        "awaiting_approval"
    }


def test_an_approval_does_not_cover_overspending_that_arose_later(box, provider):
    policy = [{"name": "small", "when": "payload.amount < 60.0", "then": "allow"}]
    box.apply(charge=http_kind(budgets=[DAILY], policy=policy))
    large = spend(box, 1, 70)
    spend(box, 2, 50)
    box.cli("approve", large.id)
    box.drain()
    assert ("exceed the budget" in box.get(large).reason, len(provider.effects)) == (True, 1)


def test_a_share_is_taken_again_when_a_report_overturns_a_failure(box, provider):
    budget = {"name": "payouts", "limit": 100, "period": "1d", "amount": "payload.amount"}
    box.apply(payout=payout_kind(budgets=[budget]))
    provider.default = ACCEPTS
    box.record("payout", "A", {"amount": 100})
    box.drain()
    settle(box, "po_A", "failed")
    settle(box, "po_A", "done")
    second = box.record("payout", "B", {"amount": 100})
    box.drain()
    assert (box.get(second).state, len(provider.effects)) == ("awaiting_approval", 1)


def test_the_running_total_is_the_plain_sum_whatever_happens_to_the_shares(box):
    dice, run = random.Random(7), box.outbox.database.run
    changes = [
        "INSERT INTO oncebox.spending (effect_id, budget, scope, at, amount) "
        "VALUES ({n}, 'b', '', now() - interval '{hours}h 30m', {n})",
        "UPDATE oncebox.spending SET amount = 0 WHERE effect_id % 7 = {hours}",
        "UPDATE oncebox.spending SET amount = 3, at = at - interval '1h' WHERE effect_id % 7 = {hours}",
        "DELETE FROM oncebox.spending WHERE effect_id % 23 = {hours}",
    ]
    for n in range(1, 200):
        box.sql(dice.choices(changes, [5, 1, 1, 1])[0].format(n=n, hours=dice.randrange(7)))
        if dice.random() < 0.03:
            run(gate.forget_totals)
        hours, again = dice.randint(1, 6), dice.sample(range(200), 20)
        share = gate.Share(Budget(name="b", limit=1, period=f"{hours}h"), "", 0, 0)
        ledger = run(gate.read_ledger, [share], again, lock=dice.random() < 0.6)
        assert ledger.spent[share.pot] == box.value(
            """SELECT coalesce(sum(amount), 0) FROM oncebox.spending
               WHERE at > now() - make_interval(hours => %s) AND effect_id <> ALL (%s)""",
            hours,
            again,
        )
