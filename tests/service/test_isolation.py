"""As tenant A, walk everything that the application offers, with all of tenant B's names."""

import itertools
import re

import psycopg
import pytest
from starlette.routing import Mount

from oncebox import Intent
from oncebox.shared.tenants import scoped_to
from oncebox_service.api import create_app
from oncebox_service.backend import Backend
from oncebox_service.console import add_console
from oncebox_service.settings import load_settings
from tests.support.api import Api, new_token
from tests.support.bank import settle
from tests.support.http_provider import act_then, answer
from tests.support.kinds import http_kind
from tests.support.tenants import tenant_kind

# Whatever is B's, or has no tenant, has this in its data. No request holds it.
MARK = "private-to-b"
KEY, RUN, CONVERSATION = "done", "run-1", "T-1"
ROLES = ("agent", "approver", "operator")
PROVIDER_KEY = "SELECT provider_key FROM oncebox.effect WHERE state = 'in_doubt'"
REVIEW = [
    {"name": "big", "when": "payload.big", "then": "review"},
    {"name": "rest", "then": "allow"},
]
OF_OTHERS = """SELECT array_agg(row ORDER BY row) FROM (
    SELECT e::text AS row FROM oncebox.effect e WHERE tenant <> 'a'
    UNION ALL SELECT i::text FROM oncebox.intent i WHERE tenant <> 'a'
    UNION ALL SELECT h::text FROM oncebox.history h JOIN oncebox.effect e ON e.id = effect_id
        WHERE tenant <> 'a'
    UNION ALL SELECT d::text FROM oncebox.decision d WHERE tenant <> 'a'
    UNION ALL SELECT n.note::text FROM oncebox.run_note n WHERE tenant <> 'a'
    UNION ALL SELECT p::text FROM oncebox.tenant_pause p WHERE tenant <> 'a'
    UNION ALL SELECT u::text FROM oncebox.undo_request u WHERE tenant <> 'a'
    UNION ALL SELECT r::text FROM oncebox.report r WHERE tenant <> 'a'
    UNION ALL SELECT k::text FROM oncebox.kind k) rows"""


@pytest.fixture
def others(box, provider):
    """B has an effect in each state that a person can act on. Nothing may change any of that."""
    box.apply(
        reply=tenant_kind(
            "at_most_once",
            policy=REVIEW,
            may_correct=True,
            accepted={},
            subject="{{ payload.?n.orValue(key) }}",
        ),
        charge=http_kind(),
    )
    provider.default = answer(body={"id": MARK})
    run = {"id": RUN, "conversation": CONVERSATION, "workflow": MARK, "cost": 987654}
    for key, behaviour in (
        ("done", None),
        ("doubt", act_then("close")),
        ("failed", answer(402, MARK)),
        ("big", None),
    ):
        provider.then(*filter(None, [behaviour]))
        box.outbox.commit_decision(
            key,
            [
                Intent(
                    "reply", {"text": MARK, "big": key == "big"} | ({"n": 5} if key == KEY else {})
                )
            ],
            "default",
            run,
            "b",
        )
        box.drain()
    box.record("reply", "unsent", {"text": MARK}, run=run, tenant="b")
    box.outbox.commit_decision(KEY, [Intent("charge", {"text": MARK})], "default", run)
    box.outbox.note(RUN, outcome=MARK, tenant="b")
    box.cli("pause", "reply", "--tenant", "b", "--reason", MARK)
    settle(box, "ref-1", kind="reply", tenant="b", reason=MARK)
    box.sql("UPDATE oncebox.report SET look_at = 'infinity'")
    assert box.counts() == {
        "done": 1,
        "in_doubt": 1,
        "failed": 1,
        "awaiting_approval": 1,
        "proposed": 2,
    }
    before = box.value(OF_OTHERS)
    yield [row[0] for row in box.sql("SELECT id FROM oncebox.effect ORDER BY id")]
    assert box.value(OF_OTHERS) == before


def routes(url):
    app, settings = create_app(Backend(url), load_settings()), load_settings()
    add_console(app, settings)
    found, waiting = [], list(app.routes)
    while waiting:
        route = waiting.pop()
        if inner := getattr(route, "original_router", None):
            waiting += inner.routes
        elif not isinstance(route, Mount):
            found += [
                (method, route.path) for method in route.methods or {"POST"} if method != "HEAD"
            ]
    return found


def filled(path, ids):
    """A new path parameter must be given B's value here, or this fails."""
    values = {
        "effect_id": ids,
        "kind": ["reply", "charge"],
        "key": [KEY, f"b:{KEY}"],
        "run_id": [RUN],
        "tenant": ["b"],
        "name": ["any"],
        "report_id": ["0" * 16],
        "token": [f"1-1-{'0' * 16}-YQ-{'0' * 32}"],
        "verb": ["approve", "reject", "retry", "dismiss", "cancel", "resolve", "pause", "resume"],
    }
    names = re.findall(r"{(\w+)", path)
    for chosen in itertools.product(*(values[name] for name in names)):
        yield re.sub(r"{[^}]+}", "{}", path).format(*chosen)


def signed_in(api, token):
    client = api.client(token=token)
    proof = re.search(r'name="proof" value="(\w+)"', client.get("/sign-in").text)[1]
    client.post("/sign-in", data={"proof": proof, "token": token})
    return client, re.search(r'name="proof" value="(\w+)"', client.get("/").text)[1]


def test_no_route_or_page_shows_or_changes_anothers(box, others):
    api = Api(box, link_secret="x" * 32)
    client, proof = signed_in(api, new_token(box, *ROLES, tenants=["a"]))
    reporter = api.client("reporter", tenants=["a"])
    for named, name in itertools.product(
        ({}, {"tenant": "b"}), ({"reference": "ref-1"}, {"provider_key": box.value(PROVIDER_KEY)})
    ):
        heard = reporter.post(
            "/v1/kinds/reply/settle", params=named, json={"outcome": "done"} | name
        )
        assert heard.status_code == 403 if named else heard.json()["outcome"] == "kept"
    cursor = api.client("viewer").get("/v1/effects?limit=1").json()["cursor"]
    queries = [
        {},
        {"tenant": "b"},
        {"key": KEY},
        {"key": f"b:{KEY}"},
        {"run_id": RUN},
        {"run": RUN},
        {"id": RUN},
    ]
    queries += [
        {"id": CONVERSATION},
        {"conversation": CONVERSATION},
        {"cursor": cursor},
        {"kind": "charge"},
    ]
    queries += [
        {"state": "failed"},
        {"about": "5"},
        *({"q": each} for each in (KEY, f"b:{KEY}", RUN, CONVERSATION, "#1")),
    ]
    form = {
        "proof": proof,
        "revision": 1,
        "attempt": 1,
        "reason": "x",
        "as": "done",
        "effects": " ".join(f"{n}:1" for n in others),
    }
    bodies = [
        {},
        {"as": "done"},
        {"cost": 1},
        {"key": "unsent"},
        {"key": "unsent", "run_at": "2031-01-01T00:00Z"},
    ]
    bodies.append({"key": KEY, "effects": []})

    walked, answered = [each for each in routes(box.url) if not each[1].startswith("/sign-")], set()
    assert len(walked) > 35
    for method, template in walked:
        for path in filled(template, others):
            if method == "GET":
                tries = [
                    {"params": query, "follow_redirects": True}
                    for query in queries[: 2 if "{" in template else None]
                ]
            elif path.startswith(("/v1", "/mcp")):
                tries = [
                    {"json": body, "headers": {"Idempotency-Key": KEY} | named}
                    for body in bodies
                    for named in ({}, {"X-Oncebox-Tenant": "b"})
                ]
            else:
                tries = [{"data": form, "params": query} for query in queries[:2]]
            for options in tries:
                response = client.request(method, path, **options)
                assert response.status_code < 500, (method, path, options)
                assert not re.search(f"{MARK}|987,?654", response.text), (method, path, options)
                answered |= {template} if response.status_code < 400 else set()
    assert {"/", "/tenants", "/bulk/{verb}", "/v1/report", "/v1/tools/{kind}"} <= answered


def test_counts_and_errors_are_as_if_nobody_else_were_there(box, api, others):
    client, _ = signed_in(api, new_token(box, *ROLES, tenants=["a"]))
    assert "Nothing needs a person" in (overview := client.get("/").text)
    assert "0 done, 0 failed" in overview and "0 unfinished now" in overview
    assert client.get("/v1/report").json()["rejection"]["of"] == 0
    assert client.get("/v1/tenants").json() == {"tenants": []}
    for path in ("/v1/effects/{}", "/effects/{}"):
        assert (
            client.get(path.format(1)).text.replace("effect 1.", "effect 99.")
            == client.get(path.format(99)).text
        )
    refusals = [client.get("/v1/effects", params={"tenant": name}) for name in ("b", "z")]
    assert (refusals[0].status_code, refusals[0].text.replace("tenant b", "tenant z")) == (
        403,
        refusals[1].text,
    )


def test_no_mcp_tool_shows_or_changes_anothers(box, api, others):
    client = api.client("agent", tenants=["a"])

    def ask(method, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = {"Accept": "application/json, text/event-stream"}
        return client.post(
            f"/mcp?conversation={CONVERSATION}&run={RUN}", json=message, headers=headers
        )

    listed = [tool["name"] for tool in ask("tools/list").json()["result"]["tools"]]
    assert listed == ["reply", "oncebox_status"]
    for name, key, more in itertools.product(
        [*listed, "charge"], ("failed", f"b:{KEY}"), ({}, {"oncebox/tenant": "b"})
    ):
        result = ask(
            "tools/call", name=name, arguments={}, _meta={"oncebox/key": key} | more
        ).json()["result"]
        assert MARK not in str(result)
        assert result["isError"] == (bool(more) or name == "charge")


def test_no_sql_function_or_view_shows_or_changes_anothers(box, others):
    role, url = box.new_role()
    box.cli("grant", role, "--tenant", "a", "--settle")
    agent = box.connect(url, autocommit=True)
    agent.execute("SET oncebox.tenants = '{b}'")
    relations = box.sql(
        """SELECT relname FROM pg_class WHERE relnamespace = 'oncebox'::regnamespace AND relkind IN ('r', 'v')
           AND has_table_privilege(%s, oid, 'SELECT, INSERT, UPDATE, DELETE')""",
        role,
    )
    functions = box.sql(
        """SELECT proname, coalesce(proargnames[1:pronargs], '{}'), proargtypes::regtype[]::text[] FROM pg_proc
           WHERE pronamespace = 'oncebox'::regnamespace AND has_function_privilege(%s, oid, 'EXECUTE')""",
        role,
    )
    entry = '[{"kind": "reply", "payload": {}%s}]'
    values = {
        "kind": ["reply", "charge", None],
        "keys": ["{}"],
        "is_answered": [True],
        "lease": ["a-random-name-0123"],
        "leases": ["{a-random-name-0123}"],
        "mode": ["claim", "observe"],
        "key": [KEY, f"b:{KEY}", "unsent"],
        "tenant": [None, "b", ""],
        "effects": [entry % "", entry % ', "key": "failed", "tenant": "b"', "[]"],
        "payload": ["{}"],
        "note": ['{"cost": 1}'],
        "name": ["default"],
        "run_id": [RUN],
        "effect_id": others,
        "verb": ["cancel", "reschedule"],
        "run_at": ["2031-01-01Z"],
        "seconds": [0],
        "reference": ["ref-1"],
        "provider_key": [box.value(PROVIDER_KEY)],
        "outcome": ["done", "confirmed"],
        "actor": ["someone"],
        "matched": [None],
        "sealed": [None],
        "occurred_at": [None],
        "known": ["0012"],
        "earlier": ['[{"payload": {}}]'],
        "run": [None, '{"execution": "x"}'],
        **{
            name: [None]
            for name in (
                "checked_version",
                "fault",
                "server",
                "caller",
                "result",
                "reason",
                "reply",
                "call_id",
            )
        },
    }
    seen = [agent.execute(f"TABLE oncebox.{name}").fetchall() for (name,) in relations]
    for name, arguments, types in functions:
        call = f"SELECT f::text FROM oncebox.{name}({', '.join(f'%s::{each}' for each in types)}) f"
        tried = values | ({"seconds": [5], "earlier": [None]} if name == "try_claim" else {})
        for chosen in itertools.product(*(tried[argument] for argument in arguments)):
            try:
                seen.append(found := agent.execute(call, chosen).fetchall())
            except psycopg.Error as error:
                seen.append(str(error))
            else:
                assert name != "is_open_refusal" or found == [("false",)]
    assert len(functions) > 15 and "a:done" in str(seen)
    assert MARK not in str(seen) and not re.search(r",b\)", str(seen))


def test_a_scoped_transaction_reads_only_its_tenants_from_the_public_view(box, others):
    box.record("reply", "own", {"big": False}, tenant="a")
    database = scoped_to(box.outbox.database, ["a"])
    assert database.run(lambda tx: tx.values("SELECT DISTINCT tenant FROM oncebox.effects")) == [
        "a"
    ]


def test_a_customers_manager_approves_that_customers_effect(box, api, provider, others):
    own = box.record("reply", "big", {"big": True}, tenant="a")
    box.cli("pause", "charge")
    box.drain()
    client, proof = signed_in(api, new_token(box, "approver", tenants=["a", "c"]))
    assert re.findall(r'href="/effects/(\d+)', client.get("/approvals").text) == [str(own.id)]
    client.post(f"/effects/{own.id}/approve", data={"proof": proof, "revision": 1, "attempt": 0})
    box.drain()
    assert provider.effects[-1].headers["x-key"] == "a:big"
    box.cli("resume", "charge")
