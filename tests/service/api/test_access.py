import pytest

from tests.support.api import Api, post
from tests.support.http_provider import answer
from tests.support.kinds import charge_kind, http_kind

EVERYONE = {"agent", "approver", "operator", "viewer", "reporter", "delegate"}
ALLOWED = {
    "POST /v1/tools/{kind}": {"agent"},
    "POST /v1/tools/{kind}/cancel": {"agent"},
    "POST /v1/tools/{kind}/reschedule": {"agent"},
    "POST /v1/decisions": {"agent"},
    "POST /mcp": {"agent"},
    "GET /v1/guards": {"agent"},
    "PUT /v1/guards/{kind}": {"agent"},
    "POST /v1/guards/{kind}/claim": {"agent"},
    "POST /v1/attempts/renew": {"agent"},
    "POST /v1/attempts/settle": {"agent"},
    "GET /v1/tools": EVERYONE,
    "GET /v1/tools/{kind}/effect": EVERYONE,
    "POST /v1/tools/{kind}/plan": {"agent"},
    "GET /v1/decisions": EVERYONE,
    "GET /v1/report": EVERYONE - {"agent"},
    "GET /v1/tenants": EVERYONE - {"agent"},
    "GET /v1/effects": EVERYONE,
    "GET /v1/effects/{effect_id}": EVERYONE,
    "GET /v1/runs/{run_id}": EVERYONE - {"agent"},
    "POST /v1/runs/{run_id}/notes": {"agent"},
    "GET /v1/effects.csv": EVERYONE,
    "GET /v1/reports": EVERYONE - {"agent"},
    "POST /v1/reports/{report_id}/dismiss": {"operator"},
    "POST /v1/kinds/{kind}/settle": {"reporter"},
    "POST /v1/effects/{effect_id}/approve": {"approver", "delegate"},
    "POST /v1/effects/{effect_id}/reject": {"approver", "delegate"},
    "POST /v1/effects/{effect_id}/dismiss": {"operator"},
    "POST /v1/effects/{effect_id}/retry": {"operator"},
    "POST /v1/effects/{effect_id}/cancel": {"operator"},
    "POST /v1/effects/{effect_id}/resolve": {"operator"},
    "POST /v1/events/{key}/undo": {"operator"},
    "POST /v1/kinds/{kind}/pause": {"operator"},
    "POST /v1/kinds/{kind}/resume": {"operator"},
    "POST /v1/tenants/{tenant}/pause": {"operator"},
    "POST /v1/tenants/{tenant}/resume": {"operator"},
}


@pytest.fixture(autouse=True)
def catalog(box, provider):
    box.apply(charge=charge_kind(), secret=charge_kind())


def test_every_route_with_every_role_and_with_none(box, api):
    box.record()
    paths = api.client().get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    signed = {"POST /v1/webhooks/{name}", "POST /v1/webhooks/{name}/{tenant}"}
    assert routes | {"POST /mcp"} == set(ALLOWED) | signed
    clients = {role: api.client(role) for role in EVERYONE}
    clients |= {"none": api.client(), "forged": api.client(token="obx_forged")}
    for route, allowed in ALLOWED.items():
        values = {"kind": "charge", "effect_id": 1, "run_id": "r", "key": "other", "tenant": "a"}
        method, path = route.format(**values, report_id="0").split()
        for who, client in clients.items():
            # Nobody may guard a kind that dispatchers send.
            status = client.request(method, path.replace("guards/charge", "guards/new")).status_code
            refusal = None if who in allowed else 403 if who in EVERYONE else 401
            assert (route, who, status if status in (401, 403) else None) == (route, who, refusal)
            assert status < 500


def test_a_token_sees_and_touches_only_its_kinds(box, api):
    with box.engine.begin() as connection:
        chosen = [{"kind": kind, "payload": {"amount": 5}} for kind in ("charge", "secret")]
        mine, hidden = box.outbox.decide(
            connection, "K", chosen, run={"workflow": "secret"}
        ).effects
    client = api.client("agent", "operator", kinds=["charge"])
    decision = {"key": "other", "effects": chosen}
    assert [
        post(client, "secret").status_code,
        client.post("/v1/decisions", json=decision).status_code,
        client.post("/v1/decisions", json={"key": "K", "effects": chosen[:1]}).status_code,
        client.get("/v1/effects?kind=secret").status_code,
        client.post("/v1/kinds/secret/pause").status_code,
        client.get(f"/v1/effects/{hidden.id}").status_code,
        client.post(f"/v1/effects/{hidden.id}/cancel").status_code,
    ] == [403, 403, 403, 403, 403, 404, 404]
    assert [effect["id"] for effect in client.get("/v1/effects").json()["effects"]] == [mine.id]
    for path in ("/v1/tools", "/v1/decisions?key=K", "/openapi.json"):
        assert ("charge" in client.get(path).text, "secret" in client.get(path).text) == (
            True,
            False,
        )


def test_tokens_are_stored_hashed_and_end_when_revoked_or_expired(box, api):
    def create(name, *more):
        return box.cli("token", "create", name, "--role", "viewer", *more)

    first, second = create("first").out, create("second", "--expires", "1h", "--kind", "charge").out
    assert first.count("\n") == 1
    assert first.strip() not in box.everything_stored() + box.cli("token", "list").out
    assert "exists" in create("first").err
    clients = [api.client(token=token.strip()) for token in (first, second)]
    assert [client.get("/v1/tools").status_code for client in clients] == [200, 200]
    box.cli("token", "revoke", "first")
    box.sql("UPDATE oncebox.token SET expires_at = now() WHERE name = 'second'")
    assert [client.get("/v1/tools").status_code for client in clients] == [401, 401]
    assert [token["status"] for token in box.cli("token", "list", "--json").json] == [
        "revoked",
        "expired",
    ]
    assert (create("first").code, create("second").code) == (0, 0)


def test_operators_routes_do_what_the_commands_do(box, api, provider):
    operator = api.client("operator", name="oncall")
    provider.then(answer(400), answer(500, headers={"Retry-After": 600}))
    path = f"/v1/effects/{box.record().id}"
    box.drain()
    assert operator.post(f"{path}/retry", json={"set": {"amount": 3}}).json()["payload"] == {
        "amount": 3
    }
    box.drain()
    assert operator.post(f"{path}/retry").status_code == 409
    assert operator.post(f"{path}/cancel").json()["state"] == "in_doubt"
    assert (
        operator.post(f"{path}/resolve", json={"as": "not-sent", "attempt": 1}).status_code == 409
    )
    resolved = operator.post(
        f"{path}/resolve", json={"as": "done", "reason": "Seen at the gateway"}
    )
    assert resolved.json()["reason"] == "Resolved as done by token:oncall: Seen at the gateway."
    assert operator.post("/v1/kinds/charge/pause").json() == {
        "kind": "charge",
        "paused": True,
        "changed": True,
    }
    assert operator.post("/v1/kinds/charge/resume").json()["paused"] is False


def test_a_limited_token_reads_only_its_own_part_of_a_shared_run(box, api):
    box.apply(mine=http_kind(), theirs=http_kind())
    clients = {name: api.client("agent", "viewer", kinds=[name]) for name in ("mine", "theirs")}
    for cost, (name, client) in enumerate(clients.items(), 1):
        post(client, name, X_Agent_Run="shared")
        client.post(
            "/v1/runs/shared/notes", json={"workflow": name, "tools_used": [name], "cost": cost}
        )
    for cost, (name, other) in enumerate([("mine", "theirs"), ("theirs", "mine")], 1):
        trace = clients[name].get("/v1/runs/shared")
        assert (other in trace.text, trace.json()["cost"], len(trace.json()["notes"])) == (
            False,
            cost,
            1,
        )
    clients["theirs"].post("/v1/runs/only-notes/notes", json={"cost": 1})
    assert clients["mine"].get("/v1/runs/only-notes").status_code == 404
    assert len(api.client("viewer").get("/v1/runs/shared").json()["notes"]) == 2


def test_mcp_refuses_a_foreign_origin(box):
    api = Api(box, mcp_origins="https://app.example")
    client, ping = api.client("agent"), {"jsonrpc": "2.0", "id": 1, "method": "ping"}

    def status(**headers):
        headers |= {"Accept": "application/json, text/event-stream"}
        return client.post("/mcp", json=ping, headers=headers).status_code

    assert [status(), status(Origin=api.url), status(Origin="https://app.example")] == [200] * 3
    foreign = ["https://other.example", "null", "http://127.0.0.1:1"]
    assert [status(Origin=each) for each in foreign] == [403] * 3
    assert status(Origin="http://other.example", Host="other.example") == 403
