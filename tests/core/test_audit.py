import hashlib
import json

import pytest

import oncebox
from oncebox_core import audit
from oncebox_core.effects import history
from tests.support.api import post
from tests.support.kinds import order, purchase_kind
from tests.support.waiting import until


def test_the_trace_of_a_run(shop, api, provider):
    shop.apply(order=purchase_kind(http={"headers": {"X-Agent-Step": "{{ run.step }}"}}))
    agent = api.client("agent")
    claims = json.dumps({"workflow": "restock", "tools_used": ["forecast"], "cost": 0.1})
    effect = post(
        agent,
        "order",
        "K",
        order(500),
        X_Agent_Run="a/1",
        X_Agent_Step="buy",
        X_Agent_Claims=claims,
    ).json()["id"]
    shop.drain()
    api.client("approver", name="manager").post(f"/v1/effects/{effect}/approve")
    shop.drain()
    note = {"tools_used": ["erp"], "cost": 0.2, "outcome": "restocked"}
    assert [agent.post("/v1/runs/a/1/notes", json=note).status_code for _ in range(2)] == [204, 204]
    assert agent.post("/v1/runs/a/1/notes", json={"thoughts": "..."}).status_code == 400
    viewer = api.client("viewer")
    trace = viewer.get("/v1/runs/a/1").json()
    assert trace == shop.cli("trace", "a/1", "--json").json
    assert (trace["workflow"], trace["tools_used"], trace["cost"], len(trace["notes"])) == (
        "restock",
        ["forecast", "erp"],
        0.3,
        1,
    )
    (step,) = trace["effects"]
    assert (step["decision"]["payload"], step["approval"]["approved_by"]) == (
        order(500),
        "token:manager",
    )
    assert (
        step["policy_applied"]["catalog_version"],
        step["policy_applied"]["facts"]["supplier"]["price"],
    ) == (2, 38)
    assert (step["execution"]["idempotency_key"], step["execution"]["provider_reference"]) == (
        "K",
        1,
    )
    assert provider.requests[0].headers["x-agent-step"] == "buy"
    assert viewer.get("/v1/runs/unknown").status_code == 404


def test_a_granted_role_adds_notes(shop):
    role, url = shop.new_role()
    shop.cli("grant", role)
    outbox = oncebox.Outbox(url)
    outbox.note("r", outcome="won", value=5)
    outbox.engine.dispose()
    assert shop.cli("trace", "r", "--json").json["notes"][0]["by"] == f"role:{role}"


@pytest.fixture
def sealed(shop):
    """Two seals over some history, and the head."""
    for key in (1, 500):
        shop.record("order", key, order(key))
        shop.drain()
        shop.cli("approve", 2, "--set", "quantity=400")
        head = shop.cli("audit", "head").out.strip()
    assert shop.cli("audit", "verify", "--head", head).out.startswith(
        "7 sealed history rows are intact"
    )
    return head


def tamper(box, statement):
    box.was_tampered_with = True
    box.sql(f"SET LOCAL session_replication_role = replica; {statement}")


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        (
            "UPDATE oncebox.history SET actor = 'x' WHERE id IN (3, 7)",
            "row 3, of effect 1, is altered",
        ),
        ("UPDATE oncebox.history SET detail = NULL WHERE id = 6", "row 6, of effect 2, is altered"),
        ("DELETE FROM oncebox.history WHERE id = 5", "row 5 is missing"),
        ("UPDATE oncebox.intent SET idempotency_key = 'x' WHERE id = 2", "row 5, of effect 2"),
        ("UPDATE oncebox.intent SET payload = '{}' WHERE id = 1", "payload of effect 1"),
        ("UPDATE oncebox.effect SET correction = '{}' WHERE id = 2", "payload of effect 2"),
        ("DELETE FROM oncebox.seal WHERE number = 1", "Seal 1 is altered or missing"),
    ],
)
def test_verify_names_the_first_fault(shop, sealed, statement, fault):
    tamper(shop, statement)
    ran = shop.cli("audit", "verify")
    assert (ran.code, fault in ran.err) == (1, True), ran.err


def test_a_chain_that_was_redone_shows_only_against_a_kept_head(shop, sealed):
    tamper(
        shop,
        "DELETE FROM oncebox.seal WHERE number > 1; UPDATE oncebox.history SET actor = 'x' WHERE id = 7",
    )
    assert "missing" in shop.cli("audit", "verify", "--head", sealed).err
    shop.cli("audit", "head")
    assert [shop.cli("audit", "verify", *more).code for more in ([], ["--head", sealed])] == [0, 1]


def test_an_export_rebuilds_the_head(shop, sealed):
    chain, entries = b"", b""
    for line in map(json.loads, shop.cli("audit", "export").out.splitlines()):
        if line["type"] == "history":
            entries += bytes.fromhex(line["entry"])
        else:
            chain, entries = (
                hashlib.sha256(chain + line["upto"].to_bytes(8) + entries).digest(),
                b"",
            )
    assert sealed.endswith(f":{chain.hex()}")


def test_dispatchers_seal_and_wait_for_a_row_that_commits_late(shop):
    slow = shop.connect()
    shop.outbox.record(slow, "order", "late", order(1))
    shop.record("order", "early", order(1))
    horizon = shop.outbox.database.run(history.horizon)
    assert not shop.outbox.database.run(history.has_passed, horizon)
    shop.dispatch()
    shop.settles(2)
    slow.commit()
    until(lambda: shop.outbox.database.run(audit.head).upto >= horizon.upto)
    assert shop.cli("audit", "verify").code == 0
