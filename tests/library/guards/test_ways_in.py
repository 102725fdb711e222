"""A guard through a granted role, a client, plain HTTP and tenants, and where its effects show."""

import subprocess
import sys

import pytest

import oncebox
from oncebox.client import Client
from oncebox.shared.claims import ClaimTerms, Ending
from tests.library.guards.test_gate import POLICY
from tests.support.api import new_token
from tests.support.http_provider import answer
from tests.support.waiting import until

LEASE = "a-random-name-0123"


@pytest.fixture(params=["role", "client"])
def agent(request, box):
    """Makes an outbox with no more rights than an agent's."""

    def make(tenant=None):
        if request.param == "client":
            token = new_token(box, "agent", tenants=[tenant] if tenant else ())
            return Client(request.getfixturevalue("api").url, token)
        role, url = box.new_role()
        assert box.cli("grant", role, *(["--tenant", tenant] if tenant else [])).code == 0
        return oncebox.Outbox(url)

    return make


def test_an_agent_declares_claims_waits_for_the_gate_and_settles(
    box, agent, store, provider, deliver
):
    box.dispatch()
    outbox, refund = agent(), oncebox.guard(store.refund, policy=POLICY)
    provider.then(answer(422, {"error": "No"}))
    calls = (refund, "A-1", 9), (refund, "A-1", 5), (refund, "A-1", 6), (refund, "B-1", 2000)
    _, result, stopped, waiting = deliver("M-1", *calls, outbox=outbox)
    assert (result, stopped.receipt.outcome, waiting.receipt.state) == (
        {"id": 1},
        "conflict",
        "awaiting_approval",
    )
    box.cli("approve", waiting.receipt.id)
    again = deliver("M-1", *calls[:2], calls[3], outbox=outbox)
    assert (again[1:], store.paid) == ([{"id": 1}, {"id": 2}], [5, 2000])


def test_a_caller_settles_and_renews_only_its_own_attempt(box, agent):
    own, other = agent(), agent()
    own.declare("pay", {})
    terms = ClaimTerms(LEASE)
    assert own.claim(oncebox.Intent("pay", {}, "M-1"), terms).next == "run"
    assert other.claim(oncebox.Intent("pay", {}, "M-1"), terms).next == "wait"
    assert (other.renew([LEASE], 60), own.renew([LEASE], 60)) == ([], [LEASE])
    with pytest.raises(oncebox.NotFound, match="Only its own"):
        other.end_attempt(LEASE, Ending("confirmed"))
    with pytest.raises(oncebox.InvalidInput, match="another call"):
        own.claim(oncebox.Intent("pay", {}, "M-2"), terms)
    assert [own.end_attempt(LEASE, Ending(each)) for each in ("errored", "confirmed")] == [
        "errored"
    ] * 2
    with pytest.raises(oncebox.InvalidInput, match="not a key that a guard can set"):
        own.declare("pay", {"facts": {"all": {"sql": "SELECT * FROM oncebox.token"}}})


def test_tenants_keep_their_keys_apart_and_cannot_set_what_all_share(box, agent, store, deliver):
    box.apply(refund={"per_tenant": True})
    call, acme = (oncebox.guard(store.refund), "A-1", 5), agent("acme")
    assert deliver("M-1", call, outbox=acme) == deliver("M-1", call, tenant="acme") == [{"id": 1}]
    assert deliver("M-1", call, tenant="bolt") == [{"id": 2}]
    shared = oncebox.guard(store.open_issue), "Hello"
    assert deliver("M-2", shared, tenant="acme") != deliver("M-2", shared, tenant="bolt")
    with pytest.raises(oncebox.Forbidden, match="limited to tenants"):
        deliver("M-3", (oncebox.guard(store.refund, several=9), "A-1", 5), outbox=acme)


def test_any_language_can_use_the_routes(box, api):
    http = api.client("agent")
    assert http.put("/v1/guards/pay", json={}).json()["in_place"] is True

    def claim(lease, execution):
        body = {
            "key": "M-1",
            "payload": {"cents": 5},
            "lease": lease,
            "run": {"execution": execution},
        }
        return http.post("/v1/guards/pay/claim", json=body).json()

    assert [claim(LEASE, "E-1")["next"] for _ in range(2)] == ["run", "run"]
    assert claim(LEASE + "-other", "E-2")["next"] == "wait"
    assert http.post("/v1/attempts/renew", json={"leases": [LEASE]}).json() == {"held": [LEASE]}
    ending = {"lease": LEASE, "outcome": "confirmed", "result": {"id": 7}}
    assert http.post("/v1/attempts/settle", json=ending).json() == {"state": "done"}
    told = claim(LEASE + "-other", "E-2")
    assert (told["next"], told["receipt"]["result"], told["receipt"]["repeat"]) == (
        "tell",
        {"id": 7},
        "rerun",
    )
    assert api.client("viewer").put("/v1/guards/pay", json={}).status_code == 403


DJANGO = """
import sys, django, oncebox
from django.conf import settings
from django.db import transaction
from oncebox.shared.database import parse_url

at = parse_url(sys.argv[1])
names = {"NAME": "dbname", "USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port"}
database = {"ENGINE": "django.db.backends.postgresql"} | {key: at[name] for key, name in names.items()}
settings.configure(DATABASES={"default": database})
django.setup()
import oncebox.django

pay = oncebox.guard(lambda cents: print("paid") or cents, name="pay")
for _ in range(2):
    with oncebox.django.tools("M-1"):
        print(pay(5))
with transaction.atomic(), oncebox.django.tools("M-2"):
    pay(5)
"""


def test_django(box):
    ran = subprocess.run([sys.executable, "-c", DJANGO, box.url], capture_output=True, text=True)
    assert ran.stdout.split() == ["paid", "5", "5"]
    assert "cannot do inside transaction.atomic()" in ran.stderr


def test_guarded_effects_are_counted_sealed_and_need_no_dispatcher_to_be_healthy(
    box, store, deliver
):
    call = oncebox.guard(store.refund), "A-1", 5
    deliver("M-1", call, run={"id": "R-1"}), deliver("M-1", call)
    measures = box.cli("report", "--json").json
    assert (measures["duplicates"]["absorbed"], measures["first_attempt_success"]["rate"]) == (1, 1)
    assert "refund" in box.cli("trace", "R-1").out
    assert "None is needed" in box.cli("doctor").out
    box.dispatch()
    until(lambda: box.value("SELECT count(*) FROM oncebox.seal"))
    assert box.cli("audit", "verify").code == 0
