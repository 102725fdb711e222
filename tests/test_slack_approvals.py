"""The provider plays Slack: it takes messages, and presses their buttons as Slack's protocol says."""

import hmac
import json
import runpy
import time
from datetime import UTC, datetime
from urllib.parse import urlencode

from fastapi.testclient import TestClient

from tests.support.api import new_token
from tests.support.http_provider import answer
from tests.support.paths import EXAMPLES

FOLDER = EXAMPLES / "slack_approvals"


def test_only_a_named_approvers_signed_press_on_the_current_request_counts(
    box, api, provider, monkeypatch
):
    assert box.cli("apply", FOLDER / "oncebox.yaml").err == ""
    variables = {"SLACK_API": provider.url, "GATEWAY_URL": provider.url, "ONCEBOX_URL": api.url}
    variables |= {"SLACK_BOT_TOKEN": "xoxb-token", "SLACK_SIGNING_SECRET": "signing-secret"}
    variables["ONCEBOX_TOKEN"] = new_token(box, "delegate", name="slack-bot", kinds=["refund"])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    provider.routes["/chat.postMessage"] = answer(body={"ok": True, "ts": "1.2"})
    bot = TestClient(runpy.run_path(FOLDER / "bot.py")["app"])

    def got(path):
        return [each.json for each in provider.effects if each.target == path]

    def press(message, place=0, member="U0FINANCE", secret=b"signing-secret", age=0):
        button = got("/chat.postMessage")[message]["blocks"][1]["elements"][place]
        payload = {"type": "block_actions", "user": {"id": member}, "actions": [button]}
        body = urlencode(
            {"payload": json.dumps(payload | {"response_url": f"{provider.url}/said"})}
        )
        at = int(time.time()) - age
        signature = hmac.digest(secret, f"v0:{at}:{body}".encode(), "sha256").hex()
        headers = {"X-Slack-Request-Timestamp": str(at), "X-Slack-Signature": f"v0={signature}"}
        status = bot.post("/slack/actions", content=body, headers=headers).status_code
        box.drain()
        return got("/said")[-1]["blocks"][0]["text"]["text"] if status == 200 else status

    for key in "AB":
        box.record("refund", key, {"cents": 500})
        box.drain()
    assert (press(0, secret=b"forged"), press(0, age=600)) == (401, 401)
    assert "does not know you" in press(0, member="U0OTHER")
    with box.engine.begin() as connection:
        box.outbox.reschedule(connection, "refund", "A", datetime.now(UTC))
    box.drain()
    assert ("has changed since" in press(0), got("/refunds")) == (True, [])
    assert "Rejected by delegate:finance@example.com through token:slack-bot" in press(1, place=1)
    press(2), press(2)
    assert got("/refunds") == [{"cents": 500}]
