import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import post
from tests.support.http_provider import answer
from tests.support.kinds import http_kind, order, purchase_kind
from tests.support.paths import EXAMPLES
from tests.support.waiting import until


@pytest.fixture
def waiting(shop):
    def waiting(key="K", **keys):
        shop.apply(order=purchase_kind(**keys))
        effect = shop.record("order", key, order(500))
        shop.drain()
        assert shop.get(effect).state == "awaiting_approval"
        return effect.id

    return waiting


def test_an_approval_days_later_is_stored_and_a_repeat_reports_it(shop, waiting, provider):
    effect = waiting()
    shop.sql(
        "UPDATE oncebox.effect SET state_since = now() - interval '9d', gated_at = now() - interval '9d'"
    )
    for by in ("ops", "ops", "other"):
        assert shop.cli("approve", effect, "--by", by, "--reason", "Stock is short").code == 0
        shop.drain()
    (approval,) = shop.get(effect).approvals
    assert (approval["by"], approval["reason"], bool(approval["at"])) == (
        "user:ops",
        "Stock is short",
        True,
    )
    assert (shop.events(effect).count("approved"), len(provider.requests)) == (1, 1)
    assert "is done" in shop.cli("reject", effect).err


def test_approve_against_reject_has_one_winner(shop, api, provider):
    approver, rejecter = api.client("approver"), api.client("approver")
    effects = [shop.record("order", n, order(500 + n)) for n in range(20)]
    shop.drain()
    shop.dispatch()
    barrier, sent = threading.Barrier(2), []

    def rule(client, verb, effect):
        barrier.wait()
        return client.post(f"/v1/effects/{effect.id}/{verb}").status_code

    for effect in effects:
        with ThreadPoolExecutor() as pool:
            statuses = list(
                pool.map(rule, [approver, rejecter], ["approve", "reject"], [effect] * 2)
            )
        assert sorted(statuses) == [200, 409]
        sent += [shop.get(effect).payload] * (statuses[0] == 200)
    shop.comes_to_rest()
    assert sorted(str(request.json) for request in provider.requests) == sorted(map(str, sent))


def test_a_rejection_stands_and_a_repeat_reports_it(shop, waiting):
    effect = waiting()
    assert [shop.cli(verb, effect).code for verb in ("reject", "reject", "approve")] == [0, 0, 1]
    assert shop.record("order", "K", order(500)).correctable is False


def test_whoever_recorded_it_cannot_approve_it(shop, api):
    both = api.client("agent", "approver")
    effect = post(both, "order", payload=order(500)).json()["id"]
    shop.drain()
    refusal = both.post(f"/v1/effects/{effect}/approve")
    assert (refusal.status_code, "someone else" in refusal.json()["detail"]) == (403, True)


def test_two_different_named_approvers(shop, waiting, provider):
    effect = waiting(
        policy=[{"name": "two", "then": "review", "approvals": 2, "approvers": ["a", "b"]}]
    )
    assert "must be approved by a or b" in shop.cli("approve", effect, "--by", "c").err
    for _ in range(2):
        shop.cli("approve", effect, "--by", "a")
        shop.drain()
    shop.cli("approve", effect, "--by", "b", "--set", "quantity=400")
    shop.drain()
    assert "has changed" in shop.cli("approve", effect, "--by", "a", "--revision", 1).err
    assert provider.requests == []
    shop.cli("approve", effect, "--by", "a", "--revision", 2)
    shop.drain()
    assert [request.json for request in provider.requests] == [order(400)]


def test_a_correction_is_sent_and_both_payloads_are_kept(shop, waiting, provider):
    effect = waiting()
    assert [shop.cli("approve", effect, "--set", "quantity=300").code for _ in range(2)] == [0, 0]
    shop.drain()
    assert [request.json for request in provider.requests] == [order(300)]
    (approved,) = [entry for entry in shop.history(effect) if entry.event == "approved"]
    assert approved.detail == {"previous_payload": order(500), "set": {"quantity": 300}}
    assert shop.record("order", "K", order(500)).outcome == "duplicate"


def test_a_supplier_deactivated_after_approval_gets_no_order(shop, waiting, provider):
    effect = waiting()
    shop.cli("approve", effect)
    shop.sql("UPDATE suppliers SET active = false")
    shop.drain()
    assert (shop.get(effect).state, provider.requests) == ("rejected", [])


@pytest.mark.parametrize(
    ("later", "price", "lapses"),
    [
        ({"http": {"json": "{{ facts.supplier }}", "method": "PUT"}}, 38, True),
        ({}, 39, True),
        ({"slots": 3}, 38, False),
    ],
)
def test_an_approval_lapses_only_if_the_request_would_differ(
    shop, waiting, provider, later, price, lapses
):
    keys = {"http": {"json": "{{ facts.supplier }}"}}
    effect = waiting(**keys)
    shop.cli("approve", effect)
    shop.apply(order=purchase_kind(**keys | later))
    shop.sql("UPDATE suppliers SET price = %s", price)
    shop.drain()
    assert len(provider.requests) == (not lapses)
    if lapses:
        assert "approval has lapsed" in shop.get(effect).reason
        assert shop.cli("approve", effect, "--revision", 1).code == 1
        assert shop.cli("approve", effect, "--revision", 2).code == 0
        shop.drain()
        assert len(provider.requests) == 1


def notified_kinds(**notify):
    on = ["awaiting_approval", "in_doubt", "done", "failed", "rejected"]
    source = purchase_kind(repeat="at_most_once", notify=[{"on": on, "kind": "tell"} | notify])
    return {"order": source, "tell": http_kind(http={"url": "${PROVIDER_URL}/tell"})}


def test_each_state_is_notified_once_in_its_own_transaction(shop, provider):
    shop.apply(**notified_kinds())
    provider.routes["/tell"] = answer()
    provider.then(answer(500))
    effect = shop.record("order", "K", order(500), run={"id": "r"}).id
    for command in (["approve"], ["resolve", "--as", "failed"], ["retry"]):
        shop.drain()
        shop.cli(command[0], effect, *command[1:])
    shop.record("order", "other", order(1, "unknown"))
    shop.drain()
    told = [
        r.json["state"] for r in provider.requests if r.target == "/tell" and r.json["key"] == "K"
    ]
    assert told == ["awaiting_approval", "in_doubt", "failed", "done"]
    assert shop.counts() == {"done": 6, "rejected": 1}
    same_transaction = """SELECT count(*) FROM oncebox.intent i JOIN oncebox.history h ON h.xmin = i.xmin
        WHERE i.kind = 'tell' AND h.effect_id::text = i.payload ->> 'effect_id'
          AND h.state = i.payload ->> 'state'"""
    assert shop.value(same_transaction) == 5


def test_a_notification_that_cannot_be_made_is_held_and_goes_once_it_is_mended(shop, provider):
    shop.apply(**notified_kinds(payload={"text": "{{ result.missing }}"}))
    effect = shop.record("order", "K", order(1))
    shop.drain()
    held = shop.get(effect.id + 1)
    assert (shop.get(effect).state, held.state, len(provider.effects)) == ("done", "waiting", 1)
    assert "result.missing" in held.reason
    shop.apply(**notified_kinds(payload={"text": "Order {{ result.id }}"}))
    shop.drain()
    assert [each.json for each in provider.effects[1:]] == [{"text": "Order 1"}]


def test_a_langgraph_run_pauses_for_approval_and_resumes_in_a_new_process(
    shop, provider, monkeypatch
):
    folder = EXAMPLES / "approval"
    for name in ("ERP_URL", "WORKFLOW_URL"):
        monkeypatch.setenv(name, provider.url)
    monkeypatch.setenv("ONCEBOX_DATABASE_URL", shop.url)
    assert shop.cli("apply", folder / "oncebox.yaml").code == 0

    def run(*arguments):
        return subprocess.check_output(
            [sys.executable, folder / "graph.py", *arguments], cwd=shop.folder, text=True
        )

    shop.dispatch()
    assert run("start", "EVT-9") == "paused on effect 1\n"
    shop.reaches(1, "awaiting_approval")
    shop.cli("approve", 1)
    (webhook,) = until(
        lambda: [request for request in provider.requests if request.target == "/resume"]
    )
    assert run("resume", json.loads(webhook.body)["thread_id"]) == "finished: done\n"
    assert [request.target for request in provider.requests] == ["/purchase-orders", "/resume"]
