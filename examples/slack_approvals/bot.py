"""Takes the presses of Slack's buttons, and decides for whoever pressed."""

import json
import os
from urllib.parse import parse_qs

import httpx
from fastapi import BackgroundTasks, FastAPI, Request, Response
from slack_sdk.signature import SignatureVerifier

# People can edit their names in Slack, so they are known by their member ids.
APPROVERS = {"U0FINANCE": "finance@example.com"}

app = FastAPI()
verifier = SignatureVerifier(os.environ["SLACK_SIGNING_SECRET"])
outbox = httpx.Client(
    base_url=os.environ["ONCEBOX_URL"],
    headers={"Authorization": f"Bearer {os.environ['ONCEBOX_TOKEN']}"},
    timeout=30,
)


@app.post("/slack/actions")
async def pressed(request: Request, later: BackgroundTasks):
    body = await request.body()
    if not verifier.is_valid_request(body, dict(request.headers)):
        return Response(status_code=401)
    # Slack wants its answer within three seconds, so the work is done afterwards.
    later.add_task(answer, json.loads(parse_qs(body.decode())["payload"][0]))
    return Response()


def answer(press):
    text = decide(press["user"]["id"], press["actions"][0])
    block = {"type": "section", "text": {"type": "plain_text", "text": text}}
    httpx.post(press["response_url"], json={"replace_original": False, "blocks": [block]})


def decide(member, action):
    if member not in APPROVERS:
        return "This bot does not know you as an approver."
    effect_id, revision = map(int, action["value"].split(":"))
    verb = {"approve": "approve", "reject": "reject"}[action["action_id"]]
    ruling = {"on_behalf_of": APPROVERS[member], "revision": revision}
    try:
        decided = outbox.post(f"/v1/effects/{effect_id}/{verb}", json=ruling).json()
    except (httpx.TransportError, ValueError):
        return "The outbox did not answer. Press again, which is safe."
    return decided.get("detail") or f"It is {decided['state']}. {decided['reason'] or ''}"
