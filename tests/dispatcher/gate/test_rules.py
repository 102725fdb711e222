import asyncio
import json
import sys
import threading
import types

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

import oncebox
from tests.support.api import new_token, post
from tests.support.http_provider import answer
from tests.support.kinds import SMALL, http_kind, order, purchase_kind
from tests.support.waiting import until

DENY = {"name": "never", "then": "deny"}


def test_rules_allow_review_and_reject(shop, provider):
    effects = [
        shop.record("order", n, p)
        for n, p in enumerate([order(5), order(500), order(5, "x' or '1")])
    ]
    shop.drain()
    assert [shop.get(effect).state for effect in effects] == [
        "done",
        "awaiting_approval",
        "rejected",
    ]
    assert shop.get(effects[0]).facts == {"supplier": {"active": True, "price": 38.0}}
    assert shop.get(effects[2]).reason == "No active supplier x' or '1."
    assert shop.record("order", 2, order(6)).outcome == "replaced"
    shop.drain()
    assert [request.json for request in provider.requests] == [order(5), order(6)]


def test_no_way_in_reaches_the_provider_past_a_denial(shop, api, provider):
    async def through_mcp():
        headers = {"Authorization": f"Bearer {new_token(shop, 'agent')}", "Prefer": "wait=0"}
        async with (
            httpx2.AsyncClient(headers=headers) as http,
            Client(streamable_http_client(f"{api.url}/mcp?key=mcp", http_client=http)) as client,
        ):
            await client.call_tool("order", order(1))

    shop.apply(order=purchase_kind(policy=[DENY]))
    shop.record("order", "library", order(1))
    shop.record_raw("order", "sql", order(1))
    post(api.client("agent"), "order", "http", order(1))
    asyncio.run(through_mcp())
    shop.drain()
    assert (shop.counts(), provider.requests) == ({"rejected": 4}, [])
    with pytest.raises(oncebox.Conflict):
        shop.record("order", "library", order(2))


@pytest.mark.parametrize("broken", ["facts.supplier.banned", "dyn(facts.supplier.price)"])
def test_a_deny_rule_that_errors_never_falls_through(shop, provider, broken):
    shop.apply(order=purchase_kind(policy=[DENY | {"when": broken}, SMALL]))
    effect = shop.record("order", "K", order(1))
    shop.drain()
    assert (shop.get(effect).state, provider.requests) == ("awaiting_approval", [])
    assert "never could not be applied" in shop.get(effect).reason


def test_a_check_that_errors_holds(shop, provider):
    shop.apply(order=purchase_kind(checks=[{"that": "facts.supplier.missing", "else": "No."}]))
    effect = shop.record("order", "K", order(1))
    shop.drain()
    assert (shop.get(effect).state, provider.requests) == ("waiting", [])


def test_a_source_that_is_down_holds_and_is_asked_again(shop, provider):
    shop.sql("ALTER TABLE suppliers RENAME TO gone")
    effect = shop.record("order", "K", order(1))
    shop.dispatch()
    assert 'relation "suppliers" does not exist' in shop.reaches(effect, "waiting").reason
    shop.sql("ALTER TABLE gone RENAME TO suppliers")
    assert shop.settles(effect).state == "done"


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("select nextval('counter')", "read-only"),
        ("select pg_sleep(60)", "statement timeout"),
        ("select generate_series(1, 2)", "too many rows"),
        ("select repeat('x', 70000)", "64 KiB"),
    ],
)
def test_a_sql_fact_is_read_only_and_bounded(box, provider, sql, reason):
    box.sql("CREATE SEQUENCE counter")
    box.apply(charge=http_kind(facts={"it": {"sql": sql, "timeout": "300ms"}}))
    effect = box.record()
    box.drain()
    assert (box.get(effect).state, reason in box.get(effect).reason) == ("waiting", True)


def test_one_effects_bad_parameter_holds_no_other(box, provider):
    source = {"sql": "select 10 / :n as tenth", "params": {"n": "{{ payload.n }}"}, "many": True}
    box.apply(charge=http_kind(facts={"it": source}, http={"json": "{{ facts.it[0] }}"}, slots=1))
    for number in (1, 0, 2):
        box.record(key=number, payload={"n": number})
    box.drain()
    assert sorted(request.json["tenth"] for request in provider.requests) == [5, 10]


def test_http_and_python_facts_build_on_each_other(box, provider, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "risk", types.SimpleNamespace(score=lambda p: {"ok": p["tier"] == "gold"})
    )
    provider.routes = {
        "/c/gold": answer(body={"tier": "gold"}, acts=False),
        "/c/none": answer(404),
        "/c/down": answer(503),
        "/c/page": answer(body=b"<html>", acts=False),
        "/c/slow": answer(delay=60, acts=False),
    }
    facts = {
        "customer": {"http": "${PROVIDER_URL}/c/{{ key }}", "timeout": "2s"},
        "risk": {
            "python": "risk:score",
            "params": {"tier": "{{ facts.customer == null ? '' : facts.customer.tier }}"},
        },
    }
    box.apply(
        charge=http_kind(facts=facts, checks=[{"that": "facts.risk.ok", "else": "Too risky."}])
    )
    effects = [box.record(key=path[3:]) for path in provider.routes]
    box.dispatch()
    for effect, state in zip(
        effects, ["done", "rejected", "waiting", "waiting", "waiting"], strict=True
    ):
        box.reaches(effect, state)
    assert len(provider.effects) == 1


def test_a_slow_verdict_never_applies_to_a_replaced_payload(box, provider, monkeypatch):
    asked, release = [], threading.Event()

    def stock(payload):
        asked.append(payload["amount"])
        return len(asked) == 1 and release.wait(60)  # Only the first, slow answer says yes.

    monkeypatch.setitem(sys.modules, "erp", types.SimpleNamespace(stock=stock))
    facts = {"ok": {"python": "erp:stock", "timeout": "90s"}}
    box.apply(charge=http_kind(facts=facts, checks=[{"that": "facts.ok", "else": "No."}]))
    effect = box.record(payload={"amount": 1})
    slow = box.dispatch()
    until(lambda: asked)
    box.sql("UPDATE oncebox.effect SET due_at = now()")
    until(lambda: box.drain() or box.get(effect).state == "rejected")
    box.cli("pause", "charge")
    assert box.record(payload={"amount": 1000}).outcome == "replaced"
    release.set()
    slow.stop()
    assert (box.get(effect).state, box.events(effect)[-1]) == ("proposed", "replaced")
    assert provider.requests == []


@pytest.mark.parametrize("change", ["facts age", "the kind changes"])
def test_an_effect_that_waits_its_turn_is_gated_again(shop, provider, change):
    provider.then(answer(429, headers={"Retry-After": 600}))
    effect = shop.record("order", "K", order(1))
    shop.drain()
    if change == "facts age":
        shop.sql("UPDATE suppliers SET active = false")
        shop.sql("UPDATE oncebox.effect SET gated_at = gated_at - interval '6 minutes'")
    else:
        shop.apply(order=purchase_kind(policy=[DENY]))
    shop.sql("UPDATE oncebox.effect SET due_at = now()")
    shop.drain()
    assert (shop.events(effect)[-2:], len(provider.requests)) == (["regated", "rejected"], 1)


def test_facts_are_frozen_once_it_may_have_been_sent(shop, provider):
    shop.apply(order=purchase_kind(http={"json": "{{ facts.supplier }}"}, facts_valid_for="5s"))
    provider.then(answer(500, headers={"Retry-After": 600}))
    effect = shop.record("order", "K", order(1))
    shop.drain()
    shop.sql("UPDATE suppliers SET price = 99, active = false")
    shop.sql("UPDATE oncebox.effect SET due_at = now(), gated_at = now() - interval '1 hour'")
    shop.drain()
    assert (shop.get(effect).state, [r.json["price"] for r in provider.requests]) == (
        "done",
        [38, 38],
    )


def test_a_rule_settles_recommendations_that_disagree(shop):
    says = "run.recommendations.exists(r, r.action == 'wait' && r.confidence >= 0.7)"
    shop.apply(
        order=purchase_kind(policy=[{"name": "waits", "when": says, "then": "review"}, SMALL])
    )
    buy = {"source": "forecast", "action": "buy", "evidence": {"days": 9}, "confidence": 0.9}
    runs = [{"recommendations": [buy, buy | {"action": "wait", "confidence": c}]} for c in (1, 0.4)]
    effects = [shop.record("order", n, order(1), run=run) for n, run in enumerate([*runs, None])]
    shop.drain()
    assert [shop.get(effect).state for effect in effects] == ["awaiting_approval", "done", "done"]


def test_an_agents_role_does_not_read_the_facts(shop):
    role, url = shop.new_role()
    shop.cli("grant", role)
    shop.record("order", "K", order(1))
    shop.drain()
    assert shop.connect(url).execute("SELECT state, facts FROM oncebox.effects").fetchall() == [
        ("done", None)
    ]


def test_explain_shows_facts_checks_and_rule_and_records_nothing(shop):
    command = ["explain", "order", "--payload", json.dumps(order(500))]
    found = shop.cli(*command, "--json").json
    assert (found["decision"], found["facts"]["supplier"]["price"]) == ("review", 38)
    assert [(each["stage"], each["gave"]) for each in found["tested"]] == [
        ("check", True),
        ("rule", False),
    ]
    assert ("No rule allows it" in shop.cli(*command).out, shop.counts()) == (True, {})


def test_simulate_reports_the_verdicts_that_would_change(shop, tmp_path):
    effects = [shop.record("order", n, order(n)) for n in (10, 300, 400, 900)]
    shop.drain()
    shop.cli("approve", effects[1].id, "--set", "quantity=2")
    shop.cli("reject", effects[2].id)
    shop.drain()
    shop.sql("UPDATE suppliers SET price = 0")
    wider = purchase_kind(policy=[SMALL | {"when": SMALL["when"].replace("10000", "20000")}])
    (tmp_path / "wider.yaml").write_text(json.dumps({"kinds": {"order": wider}}))
    report = shop.cli("simulate", tmp_path / "wider.yaml", "--json").json
    assert report["human_intervention_rate"] == {"before": 0.75, "after": 0.25}
    assert [(c["key"], c["would_be"], c["person"]) for c in report["changes"]] == [
        ("300", "allow", "corrected"),
        ("400", "allow", "rejected"),
    ]
    assert (
        "allow 2 that a person rejected or corrected"
        in shop.cli("simulate", tmp_path / "wider.yaml").out
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"policy": [SMALL | {"when": "facts.suplier.active"}]}, "Did you mean supplier?"),
        ({"policy": [SMALL | {"when": "payload.quantity * 2.5 < 9.0"}]}, "double(x)"),
        ({"policy": [DENY, SMALL]}, "put it last"),
        ({"facts": {"supplier": {"sql": "select :sku"}}}, "params has no sku"),
        ({"facts": {"supplier": {"sql": "select '{{ key }}'"}}}, "never a template"),
        ({"notify": [{"on": "done", "kind": "order"}]}, "order -> order"),
        ({"notify": [{"on": "done", "kind": "ordre"}]}, "Did you mean order?"),
    ],
)
def test_check_catches_mistakes_in_the_gate(box, keys, message):
    with pytest.raises(oncebox.CatalogError) as refusal:
        box.apply(order=purchase_kind(**keys))
    assert message in str(refusal.value)


@pytest.mark.parametrize(("approvals", "state"), [(1, "awaiting_approval"), (2, "waiting")])
def test_a_rule_that_errors_keeps_its_named_approver(shop, approvals, state):
    broken = {"name": "a", "when": "facts.supplier.risky", "then": "review", "approvers": ["cfo"]}
    shop.apply(
        order=purchase_kind(
            policy=[broken, {"name": "b", "then": "review", "approvals": approvals}]
        )
    )
    effect = shop.record("order", "K", order(1))
    shop.drain()
    assert (shop.get(effect).state, shop.cli("approve", effect.id, "--by", "other").code) == (
        state,
        1,
    )


def test_a_fact_that_is_cancelled_or_cannot_be_bound_holds_only_its_own_effect(
    box, provider, monkeypatch
):
    async def fact(payload):
        if payload["list"] == [0]:
            raise asyncio.CancelledError

    monkeypatch.setitem(sys.modules, "erp", types.SimpleNamespace(fact=fact))
    count = {"sql": "select cardinality(:list) as n", "params": {"list": "{{ payload.list }}"}}
    box.apply(charge=http_kind(facts={"a": {"python": "erp:fact"}, "b": count}))
    effects = [
        box.record(key=n, payload={"list": each})
        for n, each in enumerate([[0], [1, "a"], [1, 2.5]])
    ]
    box.drain()
    assert [box.get(effect).state for effect in effects] == ["waiting", "waiting", "done"]
