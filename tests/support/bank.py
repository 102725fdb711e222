"""A provider that answers later: its kind, its webhook, and reports signed by the schemes' own libraries."""

import base64
import json
from datetime import UTC, datetime

import standardwebhooks

from tests.support.http_provider import answer
from tests.support.kinds import KEYED, http_kind

SECRET = "whsec_" + base64.b64encode(b"the bank's own signing secret").decode()
ACCEPTS = answer(202, lambda request: {"id": f"po_{request.headers['x-key']}"})
PENDING = {
    "headers": {"X-Key": "{{ key }}", "X-Reference": "{{ provider_key }}"},
    "replies": [{"when": "reply.status == 202", "then": "accepted"}],
}


def payout_kind(repeat=KEYED, deadline="3d", http=(), **keys):
    accepted = {"reference": "{{ reply.body.id }}", "deadline": deadline}
    return http_kind(repeat, PENDING | dict(http), accepted=accepted, **keys)


def webhook(kind="payout", verify=None, **more):
    common = {"kind": kind, "reference": "{{ webhook.body.data.id }}"} | more
    return {
        "verify": verify or {"standard_webhooks": "${BANK_WEBHOOK_SECRET}"},
        "rules": [
            common | {"when": "webhook.body.type == 'payout.paid'", "then": "done"},
            common | {"when": "webhook.body.type == 'payout.failed'", "then": "failed"},
        ],
    }


def event(reference, type="payout.paid", **data):
    return json.dumps({"type": type, "data": {"id": reference} | data})


def signed(body, secret=SECRET, at=None):
    """The arguments with which httpx posts it."""
    at = at or datetime.now(UTC)
    headers = {"webhook-id": "msg_1", "webhook-timestamp": str(int(at.timestamp()))}
    headers["webhook-signature"] = standardwebhooks.Webhook(secret).sign("msg_1", at, body)
    return {"content": body, "headers": headers}


def settle(box, reference, outcome="done", kind="payout", **options):
    with box.engine.begin() as connection:
        return box.outbox.settle(connection, kind, reference, outcome, **options)
