import base64
import hmac
import json
import re
import time
from datetime import UTC, datetime, timedelta

import pytest
import stripe
from prometheus_client import REGISTRY

from oncebox.errors import CatalogError
from tests.support.bank import ACCEPTS, SECRET, event, payout_kind, signed, webhook
from tests.support.http_provider import answer
from tests.support.tenants import HELPDESK, open_accounts

URL = "/v1/webhooks/bank"


def secret_of(name):
    return "whsec_" + base64.b64encode(f"the signing secret of {name}".encode()).decode()


@pytest.fixture
def client(box, api, provider, monkeypatch):
    monkeypatch.setenv("BANK_WEBHOOK_SECRET", SECRET)
    provider.default = ACCEPTS
    return api.client()


def accept(box, *keys, **options):
    effects = [box.record("payout", key, **options) for key in keys]
    box.drain()
    return effects


def test_a_signed_report_is_stored_before_it_is_answered(box, client):
    hook = webhook(result="{{ webhook.body.data }}", reason="{{ webhook.body.data.why }}")
    box.apply(payout=payout_kind(), webhooks={"bank": hook})
    paid, failed = accept(box, "A", "B")
    bodies = [event("po_A", fee=3, echo=SECRET)] * 2 + [
        event("po_B", "payout.failed", why="Closed\0")
    ]
    bodies += [
        event("po_C"),
        event("po_A", "payout.created"),
        event(None),
        event("po_A", "payout.failed"),
    ]
    outcomes = [
        client.post(URL, **signed(body)).raise_for_status().json()["outcome"] for body in bodies
    ]
    assert outcomes == ["settled", "duplicate", "settled", "kept", "ignored", "flagged", "flagged"]
    assert box.get(paid).result == {"id": "po_A", "fee": 3, "echo": "${BANK_WEBHOOK_SECRET}"}
    assert box.get(failed).reason.startswith("webhook:bank reported it as failed: Closed")
    assert SECRET not in box.everything_stored()


def test_what_is_unsigned_oversized_or_malformed_is_refused_and_stores_nothing(box, client):
    box.apply(payout=payout_kind(), webhooks={"bank": webhook()})
    accept(box, "A")
    before, body, now = box.everything_stored(), event("po_A"), datetime.now(UTC)
    odd = {"webhook-signature": "v1,é".encode()}
    refusals = [
        ({"content": body}, 401, "not signed"),
        (signed(body, secret_of("a forger")), 401, "does not match"),
        (signed(body) | {"content": body + " "}, 401, "does not match"),
        ({"content": body, "headers": signed(body)["headers"] | odd}, 401, "does not match"),
        (signed(body, at=now - timedelta(minutes=6)), 401, "five minutes"),
        (signed(body, at=now + timedelta(minutes=10)), 401, "five minutes"),
        (signed(event("po_A", note="x" * 2**20)), 413, "1024 KiB"),
        (signed("type=payout.paid"), 400, "JSON"),
        (signed("[" * 100_000), 400, "deep|JSON"),
        (signed("[]"), 200, "No rule matches"),
        (signed(event("x" * 300)), 400, "255"),
    ]
    for request, status, complaint in refusals:
        response = client.post(URL, **request)
        assert (response.status_code, bool(re.search(complaint, response.text))) == (
            status,
            True,
        ), response.text
    for path in ("/v1/webhooks/other", f"{URL}/acme"):
        assert client.post(path, **signed(body)).status_code == 404
    assert box.everything_stored() == before


def test_stripes_scheme_with_a_secret_that_is_being_rotated(box, client, monkeypatch):
    def post(secret, reference, age=0):
        at, body = int(time.time()) - age, event(reference, note="café")
        signature = stripe.WebhookSignature._compute_signature(f"{at}.{body}", secret)
        header = f"t={at},v1={'0' * 64},v1={signature},v0=old"
        assert stripe.WebhookSignature.verify_header(body, header, secret)
        return client.post(URL, content=body, headers={"Stripe-Signature": header}).status_code

    box.apply(
        payout=payout_kind(), webhooks={"bank": webhook(verify={"stripe": ["${OLD}", "${NEW}"]})}
    )
    accept(box, "A", "B", "C")
    assert post("whsec_old_one", "po_A") == 503
    monkeypatch.setenv("OLD", "whsec_old_one"), monkeypatch.setenv("NEW", "whsec_new_one")
    statuses = [post("whsec_old_one", "po_A"), post("whsec_new_one", "po_B")]
    statuses += [post("whsec_neither", "po_C"), post("whsec_new_one", "po_C", age=400)]
    assert (statuses, box.counts()) == ([200, 200, 401, 401], {"done": 2, "accepted": 1})


def test_a_tenants_secret_settles_only_its_own(box, client, provider):
    open_accounts(box, provider, "a", "b")
    for tenant in "ab":
        box.sql("UPDATE accounts SET token = %s WHERE tenant = %s", secret_of(tenant), tenant)
    provider.default = answer(202, {"id": "po_1"})
    box.apply(
        connections={"helpdesk": HELPDESK},
        payout=payout_kind(per_tenant=True, connection="helpdesk"),
        webhooks={
            "bank": webhook(verify={"standard_webhooks": "{{ connection.token }}"}),
            "platform": webhook(tenant="{{ webhook.body.data.account }}"),
        },
    )
    effects = [accept(box, "K", tenant=tenant)[0] for tenant in "ab"]
    answers = [
        client.post(f"{URL}/{path}", **signed(event("po_1"), secret_of("a"))) for path in "bza"
    ]
    assert [each.status_code for each in answers] == [401, 401, 200]
    assert answers[0].text == answers[1].text
    assert client.post(URL, **signed(event("po_1"), secret_of("a"))).status_code == 404
    assert [box.get(each).state for each in effects] == ["done", "accepted"]
    client.post("/v1/webhooks/platform", **signed(event("po_1", "payout.failed", account="b")))
    assert [box.get(each).state for each in effects] == ["done", "failed"]


@pytest.mark.parametrize(
    ("kind", "hook", "complaint"),
    [
        (payout_kind(), webhook("payuot"), "Did you mean payout"),
        (payout_kind(), webhook(verify={"stripe": []}), "exactly one of"),
        (payout_kind(), webhook(reference="{{ payload.id }}"), "payload"),
        (payout_kind(), webhook() | {"rules": webhook()["rules"] * 2}, "Tell them apart"),
        (payout_kind(), webhook(reference=None), "reference or provider_key"),
        (payout_kind(per_tenant=True), webhook(), "per_tenant"),
        (payout_kind() | {"accepted": None}, webhook(), "lacks `accepted`"),
        (payout_kind(lookup={"sql": "select 1"}), webhook(), "still pending"),
    ],
)
def test_check_names_the_mistake(box, kind, hook, complaint):
    with pytest.raises(CatalogError, match=complaint):
        box.apply(payout=kind, webhooks={"bank": hook})


@pytest.mark.parametrize("arrival", [1, -1], ids=["in order", "late"])
def test_a_returned_payout_ends_by_the_providers_own_order(box, client, arrival):
    box.apply(payout=payout_kind(), webhooks={"bank": webhook()})
    (effect,) = accept(box, "A")
    now = int(time.time())
    bodies = [
        json.dumps({"type": type, "created": now + later, "data": {"id": "po_A"}})
        for type, later in (("payout.paid", 1), ("payout.failed", 2))
    ]
    for body in bodies[::arrival] * 2:
        client.post(URL, **signed(body)).raise_for_status()
    assert box.get(effect).state == "failed"
    assert [each["id"] for each in box.cli("list", "--state", "failed", "--json").json] == [
        effect.id
    ]


def test_a_rule_that_reads_what_the_event_lacks_is_passed_over(box, client):
    hook = webhook()
    hook["rules"].insert(0, hook["rules"][1] | {"when": "webhook.body.error.code == 'closed'"})
    box.apply(payout=payout_kind(), webhooks={"bank": hook})
    (effect,) = accept(box, "A")

    def ignored():
        return REGISTRY.get_sample_value("oncebox_webhooks_ignored_total", {"webhook": "bank"}) or 0

    before = ignored()
    answers = [client.post(URL, **signed(body)).json() for body in (event("po_A"), "{}", "[]")]
    assert [each["outcome"] for each in answers] == ["settled", "ignored", "ignored"]
    assert (box.get(effect).state, ignored() - before) == ("done", 2)


def test_svixs_headers_are_verified(box, client):
    box.apply(payout=payout_kind(), webhooks={"bank": webhook()})
    accept(box, "A")
    request = signed(event("po_A"))
    request["headers"] = {n.replace("webhook", "svix"): v for n, v in request["headers"].items()}
    assert client.post(URL, **request | {"content": event("po_B")}).status_code == 401
    assert client.post(URL, **request).json()["outcome"] == "settled"


@pytest.mark.parametrize(
    ("header", "written"),
    [
        ("X-Hub-Signature-256", lambda digest: f"sha256={digest.hex()}"),
        ("X-Shopify-Hmac-Sha256", lambda digest: base64.b64encode(digest).decode()),
    ],
    ids=["github", "shopify"],
)
def test_a_plain_hmac_of_the_body_is_verified(box, client, header, written):
    verify = {"hmac": {"secret": "${BANK_WEBHOOK_SECRET}", "header": header}}
    box.apply(payout=payout_kind(), webhooks={"bank": webhook(verify=verify)})
    accept(box, "A")
    body = event("po_A")
    headers = {header: written(hmac.digest(SECRET.encode(), body.encode(), "sha256"))}
    assert client.post(URL, content=body).status_code == 401
    assert client.post(URL, content=event("po_B"), headers=headers).status_code == 401
    assert client.post(URL, content=body, headers=headers).json()["outcome"] == "settled"
