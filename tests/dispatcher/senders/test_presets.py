import subprocess
import sys
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qsl

import httpx
import pytest
import stripe

from oncebox_service.postgres import free_port
from tests.support.http_provider import answer
from tests.support.waiting import until

# Its own start-up listens on every address, and it saves its objects to a shared file.
LOCALSTRIPE = """
import sys
from aiohttp import web
from localstripe import resources, server
resources.Store.dump_to_disk = lambda self: None
web.run_app(server.app, host="127.0.0.1", port=int(sys.argv[1]), print=None)
"""


def preset(name, url="${PROVIDER_URL}/", http=(), **keys):
    own = {"schema": {"type": "object"}, "retry": {"first": "9m"}, "breaker": False}
    return own | {"preset": name, "http": {"url": url} | dict(http)} | keys


@pytest.fixture
def localstripe(monkeypatch):
    port = free_port()
    monkeypatch.setenv("STRIPE_KEY", "sk_test_12345")
    server = subprocess.Popen([sys.executable, "-c", LOCALSTRIPE, str(port)])
    with httpx.Client(
        base_url=f"http://127.0.0.1:{port}/v1/", auth=("sk_test_12345", "")
    ) as client:

        def answers():
            with suppress(httpx.TransportError):
                return client.get("charges")

        try:
            until(answers)
            yield client
        finally:
            server.kill()
            server.wait()


def test_stripe_charges_and_refunds_against_localstripe(box, localstripe):
    def customer_with(number):
        fields = {"number": number, "exp_month": 12, "exp_year": 2040, "cvc": "123"}
        token = localstripe.post("tokens", data={f"card[{k}]": v for k, v in fields.items()}).json()
        return localstripe.post("customers", data={"source": token["id"]}).json()["id"]

    login = {"headers": {"Authorization": "Bearer ${STRIPE_KEY}"}}
    form = {"amount": "{{ minor_units(payload.amount, 2) }}", "currency": "mxn"}
    form |= {"customer": "{{ payload.customer }}", "metadata": {"order": "{{ key }}"}}
    undo = {"kind": "refund", "payload": {"charge": "{{ result.id }}"}}
    box.apply(
        charge=preset(
            "stripe", f"{localstripe.base_url}charges", login | {"form": form}, undo=undo
        ),
        refund=preset("stripe", f"{localstripe.base_url}refunds", login),
    )
    box.dispatch()
    charge = box.settles(
        box.record(payload={"amount": 19.99, "customer": customer_with("4242424242424242")})
    )
    assert charge.state == "done", charge.reply
    box.settles(box.cli("undo", "ORD-1", "--json").json["reversals"]["1"])
    (theirs,) = localstripe.get("charges").json()["data"]
    assert (theirs["id"], theirs["amount"], theirs["metadata"]) == (
        charge.result["id"],
        1999,
        {"order": "ORD-1"},
    )
    assert [refund["amount"] for refund in localstripe.get("refunds").json()["data"]] == [1999]
    declined = box.record(
        key="ORD-2", payload={"amount": 5, "customer": customer_with("4000000000000341")}
    )
    assert box.settles(declined).state == "failed"


def test_stripes_form_matches_its_sdks(box, provider):
    params = {"amount": 5, "capture": False, "description": "ñ &=+", "expand": ["a", "b"]}
    params |= {"metadata": {"k y": "v"}, "items": [{"price": "p", "tax": {"rates": [1, 2]}}]}
    stripe.StripeClient("sk_test_1", base_addresses={"api": provider.url}).v1.charges.create(params)
    box.apply(charge=preset("stripe"))
    box.record(payload=params)
    box.drain()
    theirs, ours = provider.requests
    assert sorted(parse_qsl(ours.body.decode())) == sorted(parse_qsl(theirs.body.decode()))
    assert ours.headers["content-type"] == theirs.headers["content-type"]


REPLIES = [
    ("stripe", 500, {}, {"Stripe-Should-Retry": "false"}, "unknown", "in_doubt"),
    ("stripe", 500, {}, {"Idempotent-Replayed": "true"}, "unknown", "in_doubt"),
    ("stripe", 502, b"<html>", {}, "unknown", "ready"),
    (
        "stripe",
        400,
        {"error": {"type": "api_error"}},
        {"Stripe-Should-Retry": "true"},
        "unknown",
        "ready",
    ),
    ("stripe", 400, {"error": {"type": "idempotency_error"}}, {}, "unknown", "in_doubt"),
    ("stripe", 400, {"error": {"type": "invalid_request_error"}}, {}, "refused", "failed"),
    ("stripe", 429, b"slow down", {"Stripe-Should-Retry": "true"}, "not_sent", "ready"),
    (
        "stripe",
        200,
        {"object": "payment_intent", "status": "requires_action"},
        {},
        "unknown",
        "in_doubt",
    ),
    ("stripe", 200, {"object": "refund", "status": "failed"}, {}, "refused", "failed"),
    ("stripe", 200, {"object": "customer"}, {}, "confirmed", "done"),
    ("paypal", 500, {}, {}, "unknown", "ready"),
    ("resend", 409, {"name": "concurrent_idempotent_requests"}, {}, "unknown", "ready"),
    ("resend", 409, {"name": "invalid_idempotent_request"}, {}, "unknown", "in_doubt"),
    ("sendgrid", 202, b"", {"X-Message-Id": "m-1"}, "confirmed", "done"),
    ("sendgrid", 500, {}, {}, "unknown", "in_doubt"),
    ("twilio", 201, {"sid": "SM1"}, {}, "confirmed", "done"),
    ("slack", 200, {"ok": True}, {}, "confirmed", "done"),
    ("slack", 200, {"ok": False, "error": "channel_not_found"}, {}, "refused", "failed"),
    ("slack", 200, {"ok": False, "error": "fatal_error"}, {}, "unknown", "in_doubt"),
    ("slack", 200, {"ok": False, "error": "ratelimited"}, {}, "not_sent", "ready"),
    ("slack", 429, b"", {}, "not_sent", "ready"),
    ("paypal", 204, b"", {}, "confirmed", "done"),
    (
        "paypal",
        422,
        {"details": [{"issue": "ORDER_COMPLETION_IN_PROGRESS"}]},
        {},
        "unknown",
        "ready",
    ),
    ("paypal", 422, {"details": [{"issue": "INSTRUMENT_DECLINED"}]}, {}, "refused", "failed"),
    ("stripe", 403, {"error": {"type": "invalid_request_error"}}, {}, "not_sent", "ready"),
    ("resend", 403, {"name": "invalid_api_Key"}, {}, "not_sent", "ready"),
    ("resend", 403, {"name": "validation_error"}, {}, "refused", "failed"),
    ("sendgrid", 403, {"errors": [{"message": "access forbidden"}]}, {}, "not_sent", "ready"),
    ("sendgrid", 413, b"<html>", {}, "refused", "failed"),
    ("twilio", 400, {"code": 21611}, {}, "not_sent", "ready"),
    ("twilio", 400, {"code": 21211}, {}, "refused", "failed"),
    ("twilio", 403, {"code": 20403}, {}, "not_sent", "ready"),
    ("paypal", 403, {"name": "NOT_AUTHORIZED"}, {}, "not_sent", "ready"),
    (
        "paypal",
        403,
        {"name": "NOT_AUTHORIZED", "details": [{"issue": "CONSENT_NEEDED"}]},
        {},
        "refused",
        "failed",
    ),
]
for error in ("token_revoked", "account_inactive", "missing_scope", "org_login_required"):
    REPLIES.append(("slack", 200, {"ok": False, "error": error}, {}, "not_sent", "ready"))


def order_with(made, *statuses):
    payments = {made: [{"status": status} for status in statuses]}
    return {"status": "COMPLETED", "purchase_units": [{"payments": payments}, {}]}


def add_statuses(name, body, done, failed, in_doubt=""):
    outcomes = {
        ("confirmed", "done"): done,
        ("refused", "failed"): failed,
        ("unknown", "in_doubt"): in_doubt,
    }
    for outcome, statuses in outcomes.items():
        for status in statuses.split():
            REPLIES.append((name, 200 if name == "stripe" else 201, body(status), {}, *outcome))


def stripes(object_name):
    return lambda status: {"object": object_name, "status": status}


NEEDS_MORE = "processing requires_action requires_confirmation requires_payment_method"
add_statuses("stripe", stripes("charge"), "succeeded", "failed", "pending")
add_statuses("stripe", stripes("refund"), "succeeded", "canceled", "pending requires_action")
add_statuses(
    "stripe", stripes("payment_intent"), "succeeded requires_capture", "canceled", NEEDS_MORE
)
add_statuses(
    "stripe",
    stripes("setup_intent"),
    "succeeded requires_confirmation requires_payment_method",
    "canceled",
    "processing requires_action",
)
add_statuses("stripe", stripes("payout"), "paid", "failed canceled", "pending in_transit")
add_statuses("stripe", stripes("topup"), "succeeded", "failed canceled", "pending reversed")
add_statuses(
    "stripe", stripes("subscription"), "active trialing", "incomplete_expired", "incomplete"
)
add_statuses(
    "paypal",
    lambda status: {"status": status},
    "CREATED SAVED APPROVED COMPLETED CAPTURED PARTIALLY_CAPTURED REFUNDED PARTIALLY_REFUNDED ACTIVE",
    "DECLINED DENIED FAILED CANCELLED VOIDED EXPIRED",
    "PENDING PAYER_ACTION_REQUIRED APPROVAL_PENDING",
)
add_statuses("paypal", partial(order_with, "captures"), "COMPLETED", "DECLINED FAILED", "PENDING")
add_statuses("paypal", partial(order_with, "authorizations"), "CREATED", "DENIED VOIDED", "PENDING")
add_statuses("paypal", partial(order_with, "captures", "COMPLETED"), "REFUNDED", "", "DECLINED")
add_statuses(
    "paypal",
    lambda status: {"batch_header": {"batch_status": status}},
    "SUCCESS",
    "DENIED CANCELED",
    "PENDING PROCESSING",
)
add_statuses(
    "twilio",
    lambda status: {"status": status},
    "queued accepted scheduled sent",
    "failed undelivered canceled",
)


def test_each_documented_reply(box, provider):
    box.apply(
        **{name: preset(name, "${PROVIDER_URL}/{{ kind }}/{{ key }}") for name, *_ in REPLIES}
    )
    for number, (name, status, body, headers, *_) in enumerate(REPLIES, 1):
        provider.routes[f"/{name}/{number}"] = answer(status, body, headers)
        box.record(name, number, {"MediaUrl": ["a", "b"]})
    box.drain()
    for number, case in enumerate(REPLIES, 1):
        assert (box.events(number)[-1], box.get(number).state) == case[-2:], case
    sent = {request.target.split("/")[1]: request for request in provider.requests}
    assert (sent["twilio"].body, len(sent["paypal"].headers["paypal-request-id"])) == (
        b"MediaUrl=a&MediaUrl=b",
        36,
    )
    assert box.get(14).result == {"reference": "m-1"}


def test_cancelled_is_what_a_call_to_cancel_asks_for(box, provider):
    provider.routes["/pi_1/cancel"] = answer(
        body={"object": "payment_intent", "status": "canceled"}
    )
    provider.routes["/a1/void"] = answer(body={"status": "VOIDED"})
    box.apply(
        a=preset("stripe", "${PROVIDER_URL}/pi_1/cancel"),
        b=preset("paypal", "${PROVIDER_URL}/a1/void"),
    )
    for name in "ab":
        box.record(name)
    box.drain()
    assert box.counts() == {"done": 2}


def test_a_delete_has_no_body(box, provider):
    box.apply(release=preset("twilio", "${PROVIDER_URL}/{{ payload.sid }}", {"method": "DELETE"}))
    box.record("release", payload={"sid": "PN1"})
    box.drain()
    assert [(each.method, each.target, each.body) for each in provider.effects] == [
        ("DELETE", "/PN1", b"")
    ]
