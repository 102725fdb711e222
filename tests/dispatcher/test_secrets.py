"""No secret reaches a row, a model or a customer, with no option set."""

import os

import pytest

from tests.support.api import post
from tests.support.bank import ACCEPTS, payout_kind, settle
from tests.support.http_provider import answer
from tests.support.kinds import http_kind, kind
from tests.support.tenants import HELPDESK, connected_kind, open_accounts

ECHO = answer(body=lambda request: {"id": "ch_1", "you_sent": list(request.headers.values())})


@pytest.mark.parametrize(
    ("name", "secret"),
    [("STRIPE_SK", "sk_live_51Hx"), ("SHOP_LOGIN", "k7Qm2xw9"), ("ERP_PASSWORD", "p4ss!")],
)
def test_what_a_provider_or_a_function_echoes_is_masked(
    box, provider, sdk, monkeypatch, name, secret
):
    def fail(payload, key):
        raise RuntimeError(f"Bad login {os.environ[name]}")

    monkeypatch.setenv(name, secret)
    provider.default, sdk.fail = ECHO, fail
    sdk.echo = lambda payload, key: {"used": os.environ[name]}
    box.apply(
        charge=http_kind(http={"headers": {"X-Login": f"${{{name}}}"}}),
        echo=kind("at_most_once", python="sdk:echo"),
        fail=kind("at_most_once", python="sdk:fail"),
    )
    effects = [box.record(each) for each in ("charge", "echo", "fail")]
    box.drain()
    assert all(f"${{{name}}}" in str(box.get(each)) for each in effects)
    assert secret not in box.everything_stored()


def test_a_connections_fields_are_secret_unless_they_are_declared_plain(box, provider):
    open_accounts(box, provider, "acme")
    box.sql("UPDATE accounts SET account = 'account-7781'")
    provider.default = ECHO
    kind = connected_kind(
        http={"headers": {"X-A": "{{ connection.account }}", "X-T": "{{ connection.token }}"}}
    )
    shown = []
    for plain in ([], ["account"]):
        box.apply(reply=kind, connections={"helpdesk": HELPDESK | {"secret": [], "plain": plain}})
        effect = box.record("reply", len(shown), tenant="acme")
        box.drain()
        shown.append("account-7781" in box.get(effect).result["you_sent"])
    assert (shown, "token-of-acme" in box.everything_stored()) == ([False, True], False)


def test_a_token_in_a_settled_result_is_not_stored_by_any_way_in(box, api, provider, monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", "tok_from_the_environment")
    provider.default = ACCEPTS
    box.apply(payout=payout_kind())
    effects = [box.record("payout", key) for key in "ABC"]
    box.drain()
    result = {
        "fee": 3,
        "echo": "tok_from_the_environment",
        "auth": {"access_token": "tok_by_its_name"},
    }
    settle(box, "po_A", result=result)
    body = {"reference": "po_B", "outcome": "done", "result": result}
    api.client("reporter").post("/v1/kinds/payout/settle", json=body).raise_for_status()
    box.sql(
        """SELECT oncebox.settle('payout', 'po_C', 'done', '{"fee": 3, "api_key": "tok_by_sql"}')"""
    )
    assert [box.get(each).result["fee"] for each in effects] == [3] * 3
    assert "tok_" not in box.everything_stored()


def test_stripes_client_secret_reaches_no_row_and_no_model(box, provider):
    intent = {
        "id": "pi_1",
        "object": "payment_intent",
        "status": "succeeded",
        "client_secret": "pi_1_secret_x",
    }
    provider.default = answer(body=intent)
    box.apply(
        charge={
            "schema": {"type": "object"},
            "preset": "stripe",
            "http": {"url": "${PROVIDER_URL}/"},
        }
    )
    box.dispatch()
    with box.outbox.tools("M-1") as tools:
        heard = str(tools.call("charge", {"amount": 5}))
    assert ("pi_1" in heard, "secret_x" in heard + box.everything_stored()) == (True, False)


def test_a_mask_that_a_model_copies_is_never_sent(box, provider, monkeypatch):
    monkeypatch.setenv("SHOP", "corner-shop")
    provider.then(answer(body={"url": "https://corner-shop.example/1"}))
    box.apply(order=http_kind(http={"headers": {"X-Shop": "${SHOP}"}}), reply=http_kind())
    box.dispatch()
    with box.outbox.tools("M-1") as tools:
        url = tools.call("order", {"sku": "A"}).receipt.result["url"]
        heard = str(tools.call("reply", {"text": f"See {url}"}))
        tools.call("reply", {"text": "In a shell, write ${HOME}."})
    assert "${SHOP}, which only stands for" in heard
    assert [each.json for each in provider.effects[1:]] == [{"text": "In a shell, write ${HOME}."}]


def test_an_agents_token_has_its_own_effects_and_no_facts(box, api, provider):
    facts = {"customer": {"sql": "select 'PRIVATE' as rating"}}
    box.apply(charge=http_kind(facts=facts, policy=[]))
    ana, bob = api.client("agent", name="ana"), api.client("agent", name="bob")
    own, theirs = post(ana, key="A").json()["id"], post(bob, key="B").json()["id"]
    box.drain()
    assert "PRIVATE" in api.client("viewer").get(f"/v1/effects/{own}").text

    box.cli("token", "revoke", "ana")
    ana = api.client("agent", name="ana")
    paths = [
        f"/v1/effects/{own}",
        "/v1/effects",
        "/v1/effects.csv",
        "/v1/tools/charge/effect?key=A",
    ]
    for reply in map(ana.get, paths):
        assert (reply.status_code, "PRIVATE" in reply.text, "token:bob" in reply.text) == (
            200,
            False,
            False,
        )
    assert [each["id"] for each in ana.get("/v1/effects").json()["effects"]] == [own]
    assert (
        ana.get(f"/v1/effects/{theirs}").status_code
        == ana.get("/v1/tools/charge/effect?key=B").status_code
        == 404
    )
    assert [
        ana.post("/v1/tools/charge/cancel", json={"key": key}).json()["outcome"] for key in "BA"
    ] == [
        "not_found",
        "changed",
    ]
    assert {ana.get(path).status_code for path in ("/v1/report", "/v1/tenants", "/v1/reports")} == {
        403
    }


def test_neither_a_conflict_nor_a_decision_shows_an_agent_anothers_effect(box, api, provider):
    box.apply(charge=http_kind())
    provider.default = answer(body={"id": "PRIVATE"})
    ana, bob = api.client("agent", name="ana"), api.client("agent", name="bob")
    effects = [{"kind": "charge", "payload": {"to": "PRIVATE"}}]
    ana.post("/v1/decisions", json={"key": "A", "effects": effects})
    box.drain()
    replies = [
        post(bob, key="A"),
        post(bob, key="A", X_Agent_Execution="x"),
        bob.post("/v1/decisions", json={"key": "A", "effects": []}),
        bob.get("/v1/effects"),
    ]
    assert [each.status_code for each in replies] == [422, 422, 200, 200]
    assert ["PRIVATE" in each.text for each in replies] == [False] * 4
    assert "PRIVATE" in post(ana, key="A").text


def test_a_tenant_reads_only_that_a_kind_is_paused(box, api):
    box.apply(reply=http_kind(per_tenant=True))
    effect = box.record("reply", tenant="acme")
    box.cli("pause", "reply", "--reason", "Globex owes us money")
    role, url = box.new_role()
    box.cli("grant", role, "--tenant", "acme")
    viewer = api.client("viewer", tenants=["acme"])
    seen = [viewer.get(path).text for path in (f"/v1/effects/{effect.id}", "/v1/effects")]
    seen += box.connect(url).execute("SELECT reason FROM oncebox.effects").fetchone()
    assert [("is paused" in each, "Globex" in each) for each in seen] == [(True, False)] * 3
    assert "Globex" in box.get(effect).reason


def test_an_operator_can_erase_a_report_that_fits_no_effect(box):
    box.apply(payout=payout_kind())
    settle(box, "po_1", result={"holder": "Ana Ruiz"})
    settle(box, "po_2", "failed", reason="Bob Chen has left")
    settle(box, "po_3", result={"holder": "Cyd"})
    assert box.cli("erase", "--reports", "ana ruiz").out == "Erased 1 report.\n"
    assert box.cli("erase", "po_2").code == 0
    assert [name in box.everything_stored() for name in ("Ruiz", "Chen", "Cyd")] == [
        False,
        False,
        True,
    ]


def test_access_can_be_revoked_where_every_table_is_published(box):
    box.apply(charge=http_kind())
    role, url = box.new_role()
    box.cli("grant", role)
    box.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    assert box.cli("revoke", role).code == 0
    with pytest.raises(Exception, match="may not record"):
        box.connect(url).execute("SELECT oncebox.record('charge', 'K', '{}')")
    keyless = """SELECT relname FROM pg_class c WHERE relnamespace = 'oncebox'::regnamespace AND relkind = 'r'
                 AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)"""
    assert box.sql(keyless) == []
