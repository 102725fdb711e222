"""Two tenants' keys never meet, nor a tenant's and one that has none."""

import asyncio
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

import oncebox
from oncebox import Intent
from oncebox.client import Client
from oncebox.errors import CatalogError
from tests.support.api import new_token
from tests.support.kinds import http_kind, kind
from tests.support.tenants import keys_sent, tenant_kind
from tests.support.waiting import until

KEY = {"headers": {"X-Key": "{{ key }}"}}


@pytest.fixture
def box(box):
    box.apply(reply=tenant_kind(), charge=http_kind(http=KEY))
    return box


def test_one_key_is_an_effect_for_each_tenant(box, provider):
    first = [box.record("reply", "1042", tenant=tenant) for tenant in ("acme", "Acme", 7)]
    box.record("charge", "acme:1042")
    assert box.record("reply", "1042", tenant="acme").id == first[0].id
    box.drain()

    assert keys_sent(provider) == ["7:1042", "Acme:1042", "acme:1042", "acme:1042"]
    effect = box.outbox.get(kind="reply", key="1042", tenant="acme")
    assert (effect.id, effect.tenant, effect.event_key) == (first[0].id, "acme", "1042")
    assert box.outbox.get(kind="reply", key="1042", tenant="beta") is None
    assert box.record("reply", "k" * 255, tenant="t" * 64).created


@pytest.mark.parametrize(
    ("name", "tenant", "said"),
    [
        ("reply", None, "is a per_tenant kind"),
        ("charge", "acme", "takes no tenant"),
        *(
            ("reply", bad, "is no tenant")
            for bad in ("", "a b", "a:b", "undefined", "..", "é", "a\n", "t" * 65)
        ),
    ],
)
def test_a_wrong_tenant_is_refused_and_the_transaction_goes_on(box, name, tenant, said):
    with box.engine.begin() as connection:
        attempts = [
            lambda: box.outbox.record(connection, name, "1", {}, tenant=tenant),
            lambda: box.outbox.record_many(connection, [Intent(name, {}, "1", tenant=tenant)]),
            lambda: box.outbox.cancel(connection, name, "1", tenant=tenant),
            lambda: box.outbox.get(kind=name, key="1", tenant=tenant),
        ]
        if name == "reply":  # A tenant's block or decision may hold a kind that has no tenants.
            attempts += [
                lambda: box.outbox.decide(connection, "1", [Intent(name, {})], tenant=tenant),
                lambda: box.outbox.tools("1", kinds=[name], tenant=tenant),
            ]
        for attempt in attempts:
            with pytest.raises(oncebox.InvalidInput, match=said):
                attempt()
        box.outbox.record(connection, "charge", "after", {})
    assert (box.counts(), box.value("SELECT count(*) FROM oncebox.decision")) == (
        {"proposed": 1},
        0,
    )
    with pytest.raises(psycopg.Error, match=said):
        box.sql("SELECT oncebox.record(%s, '1', '{}', tenant => %s)", name, tenant)


def test_decisions_runs_and_conversations_are_each_tenants_own(box):
    run = {"id": "run-1", "conversation": "T-1", "cost": 2}
    with box.engine.begin() as connection:
        for tenant in ("acme", "beta"):
            made = box.outbox.decide(
                connection, "1", [Intent("reply", {"to": tenant})], run=run, tenant=tenant
            )
            assert made.created
        for key in ("1", "acme:1"):
            assert box.outbox.decide(connection, key, [Intent("charge", {})], run=run).created
    for tenant in ("acme", "beta"):
        box.outbox.note("run-1", cost=1, tenant=tenant)

    assert [e.tenant for e in box.outbox.decision("1", tenant="beta").effects] == ["beta"]
    assert [e.kind for e in box.outbox.decision("1").effects] == ["charge"]
    assert box.outbox.decision("1", tenant="other") is None
    assert [e.payload for e in box.outbox.effects(conversation="T-1", tenant="acme")] == [
        {"to": "acme"}
    ]
    assert {e.kind for e in box.outbox.effects(conversation="T-1")} == {"charge"}
    trace = box.cli("trace", "run-1", "--tenant", "beta", "--json").json
    assert (len(trace["effects"]), float(trace["cost"])) == (1, 3)
    reports = [box.cli("report", "--json", *flag).json for flag in (["--tenant", "acme"], [])]
    assert [(r["rejection"]["of"], r["cost"]["runs"], r["cost"]["cost"]) for r in reports] == [
        (1, 1, 3),
        (4, 3, 8),
    ]


@pytest.mark.parametrize(
    ("arguments", "hit"), [(["acme:1042"], 2), (["1042", "--tenant", "acme"], 1), (["1042"], 4)]
)
def test_search_undo_and_erase_match_tenant_and_key_together(box, arguments, hit):
    for name, key, tenant in [
        ("reply", "1042", "acme"),
        ("charge", "acme:1042", None),
        ("reply", "1042", "beta"),
        ("charge", "1042", None),
        ("reply", "acme:1042", "beta"),
    ]:
        box.record(name, key, tenant=tenant)
    assert [each["id"] for each in box.cli("list", "--json", "--key", *arguments).json] == [hit]
    assert box.cli("undo", "--json", *arguments).json["cancelled"] == [hit]
    assert box.cli("cancel", "--state", "proposed").code == 0
    assert box.cli("erase", *arguments).code == 0
    assert box.sql("SELECT id FROM oncebox.effect WHERE erased") == [(hit,)]


def test_an_undo_that_waits_stops_no_other_tenants_event(box, provider):
    provider.holding = True
    running = box.record("reply", "1", tenant="acme")
    box.dispatch()
    box.reaches(running, "running")
    assert box.cli("undo", "1", "--tenant", "acme", "--json").json["waiting_on"] == [running.id]
    others = [box.record("reply", "1", tenant="beta"), box.record("charge", "1")]
    provider.holding = False
    assert [box.settles(each).state for each in others] == ["done", "done"]
    until(lambda: "undo_failed" in box.events(running))


def test_follow_ups_inherit_the_tenant_and_are_told_the_plain_key(box, provider):
    box.apply(
        reply=tenant_kind(
            notify=[{"on": "done", "kind": "tell"}],
            undo={"kind": "tell", "payload": {"of": "{{ key }}"}},
        ),
        tell=tenant_kind(),
        close=tenant_kind(after=["reply"]),
    )
    box.record("reply", "1", tenant="acme")
    waiting = [box.record("close", "1", tenant=tenant) for tenant in ("acme", "beta")]
    box.drain()
    assert [box.get(each).state for each in waiting] == ["done", "waiting"]
    box.cli("undo", "1", "--tenant", "acme")
    box.drain()

    told = [each.json for each in provider.effects if each.headers["x-key"].startswith("acme:1#")]
    assert (told[0]["key"], told[1]) == ("1", {"of": "acme:1"})
    box.cli("erase", "1", "--tenant", "acme")
    assert box.sql("SELECT DISTINCT tenant, erased FROM oncebox.effect ORDER BY 1") == [
        ("acme", True),
        ("beta", False),
    ]


def test_a_block_offers_only_the_kinds_that_fit_its_tenant(box):
    assert [tool.name for tool in box.outbox.tools("1")] == ["charge"]
    tools = box.outbox.tools("1", tenant="acme", wait=0)
    assert [tool.name for tool in tools] == ["charge", "reply"]
    result = tools.call("reply", {"tenant": "beta"})
    assert (result.receipt.tenant, "acme" in str(result)) == ("acme", False)

    plan = box.outbox.plan("2", tenant="beta")
    plan.call("reply", {})
    assert plan.record().effects[0].idempotency_key == "beta:2"


def test_a_grant_for_one_tenant_fixes_it(box):
    role, url = box.new_role()
    assert "for acme" in box.cli("grant", role, "--tenant", "acme").out
    theirs = box.record("reply", "1", tenant="beta")
    outbox = oncebox.Outbox(url)
    box.callback(outbox.engine.dispose)

    assert outbox.tools("1", wait=0).call("reply", {}).receipt.tenant == "acme"
    assert outbox.get(kind="reply", key="1").tenant == "acme"
    assert outbox.get(theirs) is outbox.get(theirs.id) is None
    with outbox.engine.begin() as connection:
        for name, tenant in (("reply", "beta"), ("reply", "Acme"), ("charge", None)):
            with pytest.raises(oncebox.Forbidden, match="tenant"):
                outbox.record(connection, name, "2", {}, tenant=tenant)
        assert outbox.cancel(connection, "reply", "1") == "changed"
    assert box.get(theirs).state == "proposed"

    box.cli("grant", role, "--tenant", "gamma")
    with pytest.raises(oncebox.InvalidInput, match="say whose"):
        outbox.commit(Intent("reply", {}, "3"))
    assert "no kind" in box.cli("revoke", role, "--tenant", "acme", "--tenant", "gamma").out


def test_the_client_and_the_async_outbox_take_a_tenant(box, api):
    later = datetime.now(UTC) + timedelta(days=1)
    with Client(api.url, new_token(box, "agent")) as client:
        receipt = client.record("reply", "1", {}, run={"conversation": "c"}, tenant="acme")
        assert (
            client.get(receipt).tenant
            == client.effects(conversation="c", tenant="acme")[0].tenant
            == "acme"
        )
        assert client.reschedule("reply", "1", later, tenant="beta") == "not_found"
        assert client.cancel("reply", "1", tenant="acme") == "changed"
        assert client.decide("2", [Intent("reply", {})], tenant="acme").created
        assert client.decision("2") is None
        with pytest.raises(oncebox.InvalidInput, match="per_tenant"):
            client.get(kind="reply", key="1")
    with Client(api.url, new_token(box, "agent", tenants=["beta"])) as client:
        assert client.tools("1", wait=0).call("reply", {}).receipt.idempotency_key == "beta:1"
        with pytest.raises(oncebox.Forbidden, match="not for the tenant acme"):
            client.record("reply", "1", {}, tenant="acme")

    async def record():
        outbox = oncebox.AsyncOutbox(box.url)
        async with outbox.engine.begin() as connection:
            await outbox.record(connection, "reply", "3", {}, tenant="acme")
        found = await outbox.get(kind="reply", key="3", tenant="acme")
        await outbox.engine.dispose()
        return found

    assert asyncio.run(record()).idempotency_key == "acme:3"


def test_per_tenant_cannot_change_once_a_kind_has_effects(box):
    box.apply(reply=http_kind(), charge=tenant_kind())
    box.record("reply")
    with pytest.raises(CatalogError, match="per_tenant of reply cannot change"):
        box.apply(reply=tenant_kind())


def test_a_python_function_gets_the_tenant_if_it_asks(box, sdk):
    got = []
    sdk.send = lambda payload, provider_key, tenant: got.append(tenant)
    box.apply(call=kind("at_most_once", python="sdk:send", per_tenant=True))
    box.record("call", tenant="acme")
    box.drain()
    assert got == ["acme"]
