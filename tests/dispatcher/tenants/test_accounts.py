"""Each call carries its own tenant's credentials, and goes only where the catalog allows."""

import base64
import re
from contextlib import nullcontext

import pytest
from ruamel.yaml import YAML

from oncebox.errors import CatalogError
from oncebox.shared.outcomes import Hold
from oncebox.shared.schemas import Shape
from oncebox_core.catalog.expressions import Scope
from oncebox_dispatcher.outbound.requests import require_allowed
from tests.support.dumps import dump
from tests.support.http_provider import HttpProvider, act_then, answer
from tests.support.kinds import KEYED, http_kind, kind, ledger_lookup
from tests.support.mail_server import MailServer
from tests.support.paths import ROOT
from tests.support.tenants import (
    CONNECTED,
    HELPDESK,
    connected_kind,
    open_accounts,
    record_for_each,
    tenant_kind,
)
from tests.support.waiting import until

REVIEW = [{"name": "all", "then": "review"}]


def apply(box, connection=HELPDESK, **kinds):
    box.apply(connections={"helpdesk": connection}, **kinds)


def test_200_tenants_with_rotating_tokens_never_get_each_others(box, provider, mode_if_thorough):
    tenants = [f"t{number}" for number in range(200)]
    open_accounts(box, provider, *tenants)
    apply(box, reply=connected_kind())
    rotation = [1]

    async def check(provider, request, writer):
        is_current = request.headers["authorization"].endswith(f"-{rotation[0]}")
        echo = {"you_sent": request.headers["authorization"]}
        return await answer(200 if is_current else 401, echo)(provider, request, writer)

    provider.default = check
    dispatchers = [box.spawn_dispatcher(lease="30s") for _ in range(2)]
    for count in (2, 4, 6):
        record_for_each(box, "reply", tenants, count)
        until(lambda: len(provider.effects) > (count - 1) * 200)  # noqa: B023
        rotation[0] += 1
        box.sql("UPDATE accounts SET token = 'token-of-' || tenant || '-' || %s", str(rotation[0]))

    assert box.comes_to_rest() == {"done": 1200}
    assert len(provider.requests) > len(provider.effects) == 1200
    for request in provider.requests:
        tenant = request.headers["x-key"].partition(":")[0]
        assert request.target == f"/{tenant}/replies"
        assert request.headers["authorization"].startswith(f"Bearer token-of-{tenant}-")
    stored = dump(box.url, "--schema=oncebox")
    assert "Bearer [secret]" in stored
    assert "token-of" not in stored + "".join(each.log for each in dispatchers)


def test_what_an_expression_makes_of_a_secret_is_hidden_too(box, provider, api):
    open_accounts(box, provider, "acme")
    login = "Basic {{ base64.encode(bytes('me:' + connection.token)) }}"
    fact = {
        "http": {"url": "http://{{ connection.host }}/me", "query": {"t": "{{ connection.token }}"}}
    }
    apply(box, reply=connected_kind(http={"headers": {"Authorization": login}}, facts={"me": fact}))
    provider.default = answer(
        body=lambda request: {"got": [request.target, request.headers.get("authorization")]}
    )
    effect = box.record("reply", tenant="acme")
    box.drain()

    encoded = base64.b64encode(b"me:token-of-acme-1").decode()
    assert provider.effects[-1].headers["authorization"] == f"Basic {encoded}"
    explained = box.cli("explain", "reply", "--payload", "{}", "--tenant", "acme").out
    shown = (
        box.everything_stored()
        + explained
        + api.client("viewer").get(f"/v1/effects/{effect.id}").text
    )
    assert "/me?t=[secret]" in explained
    assert [secret for secret in ("token-of", encoded) if secret in shown] == []


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("DELETE FROM accounts WHERE tenant = 'acme'", "no row"),
        ("INSERT INTO accounts SELECT * FROM accounts WHERE tenant = 'acme'", "exactly one"),
        ("UPDATE accounts SET token = NULL WHERE tenant = 'acme'", "is null"),
        ("UPDATE accounts SET token = E'one\\nX-Two: 2' WHERE tenant = 'acme'", "line break"),
        ("UPDATE accounts SET account = '..' WHERE tenant = 'acme'", "'..'"),
        (
            "UPDATE accounts SET host = replace(host, '127.0.0.1', 'localhost') WHERE tenant = 'acme'",
            "localhost",
        ),
        ("UPDATE accounts SET host = host || '@' || host WHERE tenant = 'acme'", "connection"),
        ("UPDATE accounts SET host = host || '/other?' WHERE tenant = 'acme'", "connection"),
    ],
)
def test_a_faulty_connection_holds_only_its_tenants_effect(box, provider, fault, said):
    open_accounts(box, provider, "acme", "beta")
    apply(box, reply=connected_kind())
    box.sql(fault)
    effect, _ = (box.record("reply", tenant=tenant) for tenant in ("acme", "beta"))
    box.drain()
    assert (box.get(effect).state, said in box.get(effect).reason) == ("waiting", True)
    assert [request.target for request in provider.requests] == ["/beta/replies"]
    assert box.cli("tenants", "--json").json[0]["held"] == {"reply": box.get(effect).reason}

    box.sql("DELETE FROM accounts")
    open_accounts(box, provider, "acme")
    box.drain()
    assert box.get(effect).state == "done"


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://a.desk.example/x", True),
        ("https://A.b.DESK.example:8443", True),
        ("https://api.example:8443", True),
        ("https://api.example", False),
        ("https://desk.example", False),
        ("https://evildesk.example", False),
        ("https://a.desk.example.other.example", False),
        ("https://a.desk.example@other.example", False),
        ("https://other.example/.desk.example", False),
        ("https://other.example#.desk.example", False),
        ("https://other.example\\.desk.example", False),
        ("https://other.example%2f.desk.example", False),
    ],
)
def test_hosts_are_checked_on_the_parsed_url(url, is_allowed):
    scope = Scope({"hosts": ["*.desk.example", "api.example:8443"]}, Shape({}, []), str)
    with nullcontext() if is_allowed else pytest.raises(Hold):
        assert require_allowed(url, scope)


@pytest.mark.parametrize(
    ("change", "state"), [("token = 'rotated-token'", "done"), ("account = 'moved'", "in_doubt")]
)
def test_what_may_have_been_sent_is_not_repeated_to_another_account(box, provider, change, state):
    open_accounts(box, provider, "acme")
    slow = {"first": "1h", "max": "1h"}
    lookup = ledger_lookup(provider, absent_after="1ms")
    apply(box, reply=connected_kind(retry=slow, lookup=lookup))
    provider.then(act_then("close"))
    effect = box.record("reply", tenant="acme")
    box.drain()
    box.sql(f"UPDATE accounts SET {change}")
    box.make_due()
    box.drain()

    assert box.get(effect).state == state
    assert {request.target for request in provider.requests} == {"/acme/replies"}


@pytest.mark.parametrize(
    ("change", "state"),
    [("token = 'rotated-token'", "done"), ("account = 'moved'", "awaiting_approval")],
)
def test_an_approval_is_for_one_account(box, provider, change, state):
    open_accounts(box, provider, "acme")
    apply(box, reply=connected_kind(policy=REVIEW))
    effect = box.record("reply", tenant="acme")
    box.drain()
    assert box.cli("approve", effect.id, "--set", "amount=6").code == 0
    box.sql(f"UPDATE accounts SET {change}")
    box.drain()
    assert (box.get(effect).state, len(provider.effects)) == (state, int(state == "done"))


def test_tenants_with_equal_oauth_clients_still_get_a_token_each(box, provider):
    open_accounts(box, provider, "acme", "beta")
    box.sql("UPDATE accounts SET token = 'the-same-secret'")
    issued = iter(range(9))
    provider.routes["/token"] = answer(
        body=lambda _: {"access_token": f"access-{next(issued)}"}, acts=False
    )
    oauth2 = {
        "token_url": "http://{{ connection.host }}/token",
        "client_id": "app",
        "client_secret": "{{ connection.token }}",
    }
    apply(box, reply=connected_kind(http={"headers": {}, "oauth2": oauth2}))
    record_for_each(box, "reply", ["acme", "beta"], 3)
    box.drain()
    pairs = {(each.target, each.headers["authorization"]) for each in provider.effects}
    assert len(pairs) == len({token for _, token in pairs}) == 2


def test_a_connection_serves_mail_functions_and_a_tenants_own_database(box, provider, sdk):
    got = []
    sdk.send = lambda payload, provider_key, connection: got.append(connection["from"])
    mail = {
        "url": "smtp://{{ connection.smtp }}",
        "from": "{{ connection.from }}",
        "to": "a@example.com",
        "subject": "{{ facts.who.name }}",
        "text": "Hi",
    }
    who = {"sql": "select current_user::text as name", "database": "{{ connection.database }}"}
    roles = {tenant: box.new_role() for tenant in ("acme", "beta")}
    with MailServer() as server:
        sdk.account = lambda params: {
            "smtp": f"127.0.0.1:{server.port}",
            "from": f"desk@{params['tenant']}.example",
            "database": roles[params["tenant"]][1],
        }
        own = {"per_tenant": True, "connection": "helpdesk"}
        apply(
            box,
            {"python": "sdk:account", "secret": ["database"], "hosts": ["127.0.0.1"]},
            mail=kind("at_most_once", smtp=mail, facts={"who": who}, **own),
            call=kind("at_most_once", python="sdk:send", **own),
        )
        for name in ("mail", "call"):
            record_for_each(box, name, roles)
        box.drain()
    mails = server.delivered["a@example.com"]
    sent = {each["From"]: each["Subject"] for each in mails}
    assert sent == {f"desk@{tenant}.example": role for tenant, (role, _) in roles.items()}
    assert sorted(got) == sorted(sent)


def test_the_documented_recipe_reads_vault(box, provider, monkeypatch):
    """The mock answers as "Read secret version" of Vault's KV version 2 API is published to."""
    secrets = {"acme": {"subdomain": "acme", "token": "vault-kept-1"}}

    async def vault(provider, request, writer):
        tenant = request.target.removeprefix("/v1/secret/data/helpdesk/")
        if request.headers.get("x-vault-token") != "hvs.dispatcher":
            reply = answer(403, {"errors": ["permission denied"]})
        elif tenant not in secrets:
            reply = answer(404, {"errors": []})
        else:
            metadata = {
                "created_time": "2026-01-01T00:00:00Z",
                "destroyed": False,
                "version": len(provider.requests),
            }
            reply = answer(
                body={
                    "request_id": str(len(provider.requests)),
                    "data": {"data": secrets[tenant], "metadata": metadata},
                },
                acts=False,
            )
        return await reply(provider, request, writer)

    (recipe,) = re.findall(
        r"```yaml\n(connections:\n  helpdesk:\n    http:.*?)```",
        (ROOT / "docs/tenants.md").read_text(),
        re.S,
    )
    http = {"url": "${PROVIDER_URL}/{{ connection.subdomain }}", "headers": CONNECTED["headers"]}
    apply(box, YAML().load(recipe)["connections"]["helpdesk"], reply=connected_kind(http=http))
    with HttpProvider() as store:
        store.default = vault
        monkeypatch.setenv("VAULT_ADDR", store.url)
        monkeypatch.setenv("VAULT_TOKEN", "hvs.dispatcher")
        provider.then(
            act_then("close")
        )  # A new request_id and version must not look like a new account.
        sent, held = (box.record("reply", tenant=tenant) for tenant in ("acme", "beta"))
        box.dispatch()
        assert box.settles(sent).state == "done"
        assert "no row" in box.reaches(held, "waiting").reason
    assert [(e.target, e.headers["authorization"]) for e in provider.effects] == [
        ("/acme", "Bearer vault-kept-1")
    ]


@pytest.mark.parametrize(
    ("connection", "reply", "said"),
    [
        ({}, http_kind(connection="helpdesk"), "per_tenant: true"),
        ({}, tenant_kind(connection="helpdsk"), "Did you mean helpdesk"),
        ({}, tenant_kind(after=["shared"]), "reply is per_tenant, and shared is not"),
        ({}, tenant_kind(notify=[{"on": "done", "kind": "shared"}]), "Make both so"),
        ({}, tenant_kind(undo={"kind": "shared", "payload": {}}), "Make both so"),
        ({}, http_kind(http={"url": "https://x.example/{{ tenant }}"}), "tenant is not known"),
        ({}, tenant_kind(http={"url": "https://{{ tenant }}.example/"}), "only a connection may"),
        (
            {},
            connected_kind(http={"url": "https://{{ connection.host + payload.x }}/"}),
            "never chooses a host",
        ),
        ({}, connected_kind(result="{{ connection.token }}"), "connection is not known"),
        (
            {},
            connected_kind(KEYED | {"key_value": "{{ event_key }}"}),
            "could share a provider key",
        ),
        ({"hosts": []}, connected_kind(), "in its `hosts`"),
        ({"hosts": ["https://x.example"]}, connected_kind(), "a host alone"),
        ({"params": {"tenant": "{{ payload.tenant }}"}}, connected_kind(), "payload is not known"),
        ({"params": {"tenant": "acme"}}, connected_kind(), "the same account"),
        (
            {},
            tenant_kind(budgets=[{"name": "b", "period": "1d", "limit": "payload.most"}]),
            "payload is not known",
        ),
        ({}, tenant_kind(policy=[REVIEW[0] | {"approvers_from": "[run.id]"}]), "run is not known"),
    ],
)
def test_check_refuses_what_could_cross_tenants(box, connection, reply, said):
    with pytest.raises(CatalogError, match=re.escape(said)):
        apply(box, HELPDESK | connection, reply=reply, shared=http_kind())


@pytest.mark.parametrize(
    ("secret", "echo"),
    [
        ("https://hooks.example/T01/B02/s3cr3t", "https://hooks.example/T01/B02/s3cr3t"),
        ("s3cr3t&key", "<p>s3cr3t&amp;key</p>"),
        ("s3cr3t/key", "x({'t': 's3cr3t\\/key'})"),
    ],
)
def test_a_secret_is_masked_as_a_url_and_when_escaped(box, provider, secret, echo):
    open_accounts(box, provider, "a")
    box.sql("UPDATE accounts SET token = %s", secret)
    apply(box, reply=connected_kind())
    provider.then(answer(400, echo.encode()))
    effect = box.record("reply", tenant="a")
    box.drain()
    assert "[secret]" in box.get(effect).reply["body"]
    assert "s3cr3t" not in box.everything_stored()


def test_a_repeat_never_takes_another_connections_credentials(box, provider):
    def own(token):
        return {
            "sql": f"select '{token}' as token, :t as t",
            "params": {"t": "{{ tenant }}"},
            "secret": ["token"],
        }

    def use(name):
        http = {"headers": {"Authorization": "{{ connection.token }}"}}
        box.apply(
            connections={name: own(f"token-{name}")}, reply=tenant_kind(http=http, connection=name)
        )

    use("old")
    provider.then(answer(500, headers={"Retry-After": 600}))
    effect = box.record("reply", tenant="a")
    box.drain()
    use("new")
    box.make_due()
    box.drain()
    assert (box.get(effect).state, len(provider.requests)) == ("in_doubt", 1)


def test_a_reversal_waits_for_its_originals_account(box, provider):
    open_accounts(box, provider, "a")
    apply(
        box,
        reply=connected_kind(undo={"kind": "delete", "payload": {"id": 1}}),
        delete=connected_kind(),
    )
    box.record("reply", tenant="a")
    box.drain()
    box.sql("UPDATE accounts SET account = 'moved'")
    box.cli("undo", "ORD-1", "--tenant", "a")
    box.drain()
    assert "another account" in box.get(2).reason
    box.sql("UPDATE accounts SET account = 'a'")
    box.make_due()
    box.drain()
    assert [each.target for each in provider.effects] == ["/a/replies"] * 2


def test_getting_by_id_minds_the_tenant(box, provider):
    box.apply(reply=tenant_kind())
    receipt = box.record("reply", tenant="a")
    found = [
        box.outbox.get(each, tenant=tenant) for each in (receipt, receipt.id) for tenant in "ab"
    ]
    assert [each and each.id for each in found] == [receipt.id, None] * 2


@pytest.mark.parametrize(
    ("columns", "state", "tokens"),
    [("host, token", "in_doubt", 1), ("host, account, token", "done", 2)],
    ids=["unnamed", "named"],
)
def test_another_token_under_an_unknown_call_is_a_doubt_unless_the_account_is_named(
    box, provider, columns, state, tokens
):
    connection = HELPDESK | {"sql": f"select {columns} from accounts where tenant = :tenant"}
    kind = connected_kind(
        http={"url": "http://{{ connection.host }}/replies"}, retry={"first": "9m"}
    )
    open_accounts(box, provider, "acme")
    box.apply(reply=kind, connections={"helpdesk": connection})
    provider.then(act_then("close"))
    effect = box.record("reply", tenant="acme")
    box.drain()
    box.sql("UPDATE accounts SET token = 'token-of-another-account'")
    box.make_due()
    box.drain()
    used = {each.headers["authorization"] for each in provider.requests}
    assert (box.get(effect).state, len(used)) == (state, tokens)


def test_another_token_in_the_environment_under_an_unknown_call_is_a_doubt_too(
    box, provider, monkeypatch
):
    box.apply(
        charge=http_kind(
            http={"headers": {"Authorization": "Bearer ${TOKEN}"}}, retry={"first": "9m"}
        )
    )
    provider.then(act_then("close"))
    effect = box.record()
    for token in ("one account's token", "another account's"):
        monkeypatch.setenv("TOKEN", token)
        box.make_due()
        box.drain()
    assert (box.get(effect).state, len(provider.requests)) == ("in_doubt", 1)
