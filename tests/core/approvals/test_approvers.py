"""Who counts as an approver: one person by any way in, a delegate, and a stolen token."""

import pytest

from tests.support.api import post
from tests.support.http_provider import answer
from tests.support.kinds import charge_kind, http_kind, order, purchase_kind


def review(box, **keys):
    box.apply(charge=charge_kind(policy=[{"name": "all", "then": "review"} | keys]))


def waiting(box, key="ORD-1"):
    effect = box.record(key=key)
    box.drain()
    return f"/v1/effects/{effect.id}"


def test_one_person_counts_once_by_any_way_in(box, api, provider):
    review(box, approvals=2, approvers=["ann", "Ann", "bob"], delegates=["bot"])
    path, bot = waiting(box), api.client("delegate", name="bot")
    assert box.cli("approve", 1, "--by", "ann").code == 0
    api.client("approver", name="Ann").post(f"{path}/approve").raise_for_status()
    bot.post(f"{path}/approve", json={"on_behalf_of": "ann"}).raise_for_status()
    box.drain()
    assert (len(box.get(1).approvals), provider.effects) == (1, [])
    bot.post(f"{path}/approve", json={"on_behalf_of": "bob"}).raise_for_status()
    box.drain()
    assert len(provider.effects) == 1
    assert "Approved by delegate:bob through token:bot." in [each.reason for each in box.history(1)]


def test_an_approval_that_follows_a_correction_at_once_counts(box, provider):
    review(box, approvals=2)
    waiting(box)
    box.cli("approve", 1, "--by", "ann", "--set", "amount=4")
    box.cli("approve", 1, "--by", "bob", "--revision", 2)
    box.drain()
    assert [each.json for each in provider.effects] == [{"amount": 4}]


def test_the_recorder_is_barred_by_any_way_in(box, api, provider):
    review(box)
    post(api.client("agent", name="Ann"))
    box.drain()
    assert "someone else must approve" in box.cli("approve", 1, "--by", "ann").err


@pytest.mark.parametrize("verb", ["approve", "reject"])
def test_a_delegate_counts_only_where_it_is_listed_and_for_a_named_approver(
    box, api, provider, verb
):
    review(box, approvers=["ann"], delegates=["bot"])
    path, bot = waiting(box), api.client("delegate", name="bot")
    tries = [
        (bot, "eve"),
        (bot, None),
        (api.client("delegate"), "ann"),
        (api.client("approver"), "ann"),
    ]
    statuses = [
        client.post(f"{path}/{verb}", json={"on_behalf_of": who}).status_code
        for client, who in tries
    ]
    assert (statuses, box.get(1).state) == ([403, 400, 403, 403], "awaiting_approval")
    assert (
        bot.post(f"{path}/approve", json={"on_behalf_of": "ann", "set": {"amount": 9}}).status_code
        == 403
    )
    decided = bot.post(f"{path}/{verb}", json={"on_behalf_of": "ann"}).json()
    assert decided["reason"].endswith("by delegate:ann through token:bot.")
    assert (
        "cannot also be"
        in box.cli("token", "create", "x", "--role", "agent", "--role", "delegate").err
    )


def test_a_stolen_tokens_approvals_and_corrections_are_taken_back(box, api, provider):
    review(box)
    thief = api.client("approver", name="stolen")
    sent, failed, corrected, plain, honest = (waiting(box, key) for key in "ABCDE")
    for path, reply in ((sent, answer()), (failed, answer(402))):
        provider.then(reply)
        thief.post(f"{path}/approve")
        box.drain()
    box.cli("pause", "charge")
    thief.post(f"{corrected}/approve", json={"set": {"amount": 9000}}).raise_for_status()
    thief.post(f"{plain}/approve")
    api.client("approver").post(f"{honest}/approve")
    said = box.cli("token", "revoke", "stolen", "--void-approvals").out
    assert "approval of 3 effects" in said and "may have been sent: 1." in said
    box.cli("resume", "charge"), box.cli("retry", 2)
    box.drain()
    assert (box.counts(), len(provider.effects)) == ({"done": 2, "awaiting_approval": 3}, 2)
    assert box.get(3).payload == {"amount": 5}
    assert box.cli("audit", "verify").code == 0


def test_an_approval_lapses_if_the_cost_has_risen_but_not_if_it_has_fallen(shop, provider):
    spend = "double(payload.quantity) * facts.supplier.price"
    budgets = [{"name": "buying", "limit": 10**6, "period": "1d", "amount": spend}]
    shop.apply(order=purchase_kind(budgets=budgets, policy=[]))
    effect = shop.record("order", payload=order(500))
    shop.drain()
    for price in (90, 80):
        shop.sql("UPDATE suppliers SET price = %s", price)
        seen = ("--revision", shop.get(effect).revision)
        assert (shop.cli("approve", effect.id, *seen).code, provider.effects) == (0, [])
        shop.drain()
        assert price == 80 or "risen from 19000 to 45000" in shop.get(effect).reason
    assert len(provider.effects) == 1


def test_an_approval_lapses_when_a_fact_that_a_rule_read_changes(shop, provider):
    shop.sql("UPDATE suppliers SET price = 10")
    effect = shop.record("order", payload=order(2000))
    shop.drain()
    shop.cli("approve", effect.id)
    shop.sql("UPDATE suppliers SET price = 1000")
    shop.drain()
    again = shop.get(effect)
    assert (again.state, provider.requests) == ("awaiting_approval", [])
    assert "facts.supplier.price has changed from 10.0 to 1000.0" in again.reason
    assert "--revision" in shop.cli("approve", effect.id).err


def test_a_repeated_approve_request_does_not_approve_another_payload(box, api, provider):
    box.apply(charge=http_kind(policy=[], may_correct=True))
    approver = api.client("approver")
    provider.then(answer(422))
    box.dispatch()
    effect = box.reaches(box.record(payload={"amount": 10}), "awaiting_approval")
    assert approver.post(f"/v1/effects/{effect.id}/approve").status_code == 200
    box.reaches(effect, "failed")
    corrected = box.reaches(box.record(payload={"amount": 99999}), "awaiting_approval")
    assert approver.post(f"/v1/effects/{effect.id}/approve").status_code == 409
    assert (box.get(corrected).state, provider.effects) == ("awaiting_approval", [])


def test_nor_does_it_approve_the_payload_that_replaced_a_rejected_one(box, provider):
    enough = [{"that": "payload.amount != 10 || facts.open.is_open", "else": "Closed."}]
    box.sql("CREATE TABLE shop AS SELECT true AS is_open")
    box.apply(
        charge=http_kind(policy=[], checks=enough, facts={"open": {"sql": "select * from shop"}})
    )
    effect = box.record(payload={"amount": 10})
    box.drain()
    box.sql("UPDATE shop SET is_open = false")
    assert box.cli("approve", effect.id).code == 0
    box.drain()
    assert box.record(payload={"amount": 99999}).id == effect.id
    box.drain()
    assert "has changed since" in box.cli("approve", effect.id).err
    box.drain()
    assert provider.requests == []
