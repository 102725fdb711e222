"""An answer that bears the usual marks of an error is not taken for a success, or for a fact."""

import json
import sys
from subprocess import CompletedProcess

import httpx
import pytest

from tests.support.bank import payout_kind
from tests.support.http_provider import answer
from tests.support.kinds import KEYED, http_kind, kind
from tests.support.tools_files import apply_tools

ERRORS = [
    {"ok": False},
    {"success": False},
    {"error": "Card declined"},
    {"errors": [{"message": "No"}], "data": None},
    {"status": "error"},
    "Error sending SMS",
    "Failed to send",
    "SMS failed: bad number",
    "<!doctype html><title>Sign in</title>",
    '<?xml version="1.0"?><Error><Code>InternalError</Code></Error>',
    {"ok": 0},
    [{"success": False}],
    {"statusCode": 500},
    {"data": {"refund": {"userErrors": [{"message": "No"}]}}},
]
SUCCESSES = [
    {"ok": True},
    {"error": None, "errors": [], "error_code": 0},
    {"id": 1, "status": "sent"},
    "Sent the error report",
    "<html><title>Thank you</title>",
    [{"success": False}, {"success": True}],
    [],
]
RECEIPT = [{"on": "done", "kind": "receipt"}]
SDK_SERVER = """
import json, sys
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("bank")

@server.tool()
def pay(how: str) -> str:
    if how == "refuse":
        raise ToolError("Only 600 are left")
    with open(sys.argv[1], "a") as ledger:
        print(how, file=ledger)
    if how == "crash":
        raise KeyError("after the write")
    return json.dumps({"ok": how == "well"})

server.run()
"""


@pytest.mark.parametrize("sender", ["keyed", "keyless", "python"])
def test_the_marks_of_an_error_are_not_done_and_no_receipt_goes_out(box, provider, sdk, sender):
    answers, asked = ERRORS + SUCCESSES, []

    def reply(payload, *_):
        asked.append(payload["n"])
        return answers[payload["n"]]

    sdk.send, provider.routes["/charges"] = reply, answer(body=lambda request: reply(request.json))
    senders = {
        "keyed": http_kind(KEYED),
        "keyless": http_kind("at_most_once"),
        "python": kind("at_most_once", python="sdk:send"),
    }
    receipt = http_kind(http={"url": "${PROVIDER_URL}/receipts"})
    box.apply(charge=senders[sender] | {"notify": RECEIPT}, receipt=receipt)
    effects = [box.record(key=n, payload={"n": n}) for n in range(len(answers))]
    box.drain()
    assert [box.get(each).state for each in effects] == ["in_doubt"] * len(ERRORS) + ["done"] * len(
        SUCCESSES
    )
    assert sorted(asked) == list(range(len(answers)))
    assert sum(each.target == "/receipts" for each in provider.effects) == len(SUCCESSES)


def test_a_failure_that_a_function_returns_unchecked_is_not_done(box, sdk):
    returned = [
        httpx.Response(500),
        RuntimeError("declined"),
        CompletedProcess([], 1),
        (False, "No"),
    ]
    sdk.send = lambda payload, key: [*returned, httpx.Response(201)][payload["n"]]
    box.apply(send=kind("at_most_once", python="sdk:send"))
    effects = [box.record("send", n, {"n": n}) for n in range(5)]
    box.drain()
    assert [box.get(each).state for each in effects] == ["in_doubt"] * 4 + ["done"]


def test_replies_overrides_the_marks_also_for_a_function(box, provider):
    apply_tools(
        box,
        """
        @oncebox.effect(repeat="at_most_once", replies=[
            {"when": "reply.body.error == 'declined'", "then": "failed"},
            {"when": "reply.body.error == 'none'", "then": "done"},
        ])
        def text(error: str):
            return {"error": error.lower()}
        """,
    )
    effects = [box.record("text", each, {"error": each}) for each in ("DECLINED", "NONE", "OTHER")]
    box.drain()
    assert [box.get(each).state for each in effects] == ["failed", "done", "in_doubt"]


def test_202_is_accepted_on_a_kind_that_has_accepted(box, provider):
    box.apply(payout=payout_kind(http={"replies": []}), charge=http_kind())
    provider.default = answer(202)
    effects = [box.record("payout"), box.record()]
    box.drain()
    assert [box.get(each).state for each in effects] == ["accepted", "done"]


@pytest.mark.parametrize(
    ("status", "body", "state"),
    [
        (404, b"<html>Not Found</html>", "waiting"),
        (404, b"", "waiting"),
        (200, b"<!DOCTYPE html><title>Sign in</title>", "waiting"),
        (200, {"ok": False, "error": "ratelimited"}, "waiting"),
        (404, {"error": "No such entry"}, "done"),
    ],
)
def test_a_proxys_page_is_no_answer_to_a_fact(box, provider, status, body, state):
    provider.routes["/blocked"] = answer(status, body, acts=False)
    free = [{"that": "type(facts.entry) != map || !has(facts.entry.since)", "else": "Blocked."}]
    box.apply(charge=http_kind(facts={"entry": {"http": "${PROVIDER_URL}/blocked"}}, checks=free))
    effect = box.record()
    box.drain()
    assert (box.get(effect).state, len(provider.effects)) == (state, state == "done")


@pytest.mark.parametrize("returned", [{"error": "The list is down"}, "<html>404</html>"])
def test_nor_is_an_error_that_a_function_returns(box, provider, sdk, returned):
    sdk.entry = lambda params: returned
    free = [{"that": "type(facts.entry) != map || !has(facts.entry.since)", "else": "Blocked."}]
    box.apply(charge=http_kind(facts={"entry": {"python": "sdk:entry"}}, checks=free))
    effect = box.record()
    box.drain()
    assert (box.get(effect).state, provider.requests) == ("waiting", [])


def test_the_real_sdks_bare_error_is_unknown_and_a_tools_own_words_are_a_refusal(box):
    (script := box.folder / "bank.py").write_text(SDK_SERVER)
    server = {
        "command": [sys.executable, str(script), str(ledger := box.folder / "ledger")],
        "errors": "refused",
    }
    pay = kind("at_most_once", mcp={"server": "bank", "tool": "pay"}, may_correct=True)
    (catalog := box.folder / "c.yaml").write_text(
        json.dumps({"mcp_servers": {"bank": server}, "kinds": {"pay": pay}})
    )
    assert box.cli("apply", catalog).err == ""
    effects = {
        how: box.record("pay", how, {"how": how}) for how in ("crash", "refuse", "ill", "well")
    }
    box.dispatch()
    assert [box.settles(each).state for each in effects.values()] == [
        "in_doubt",
        "failed",
        "in_doubt",
        "done",
    ]
    with box.outbox.tools("crash") as tools:
        assert not tools.call("pay", {"how": "corrected"}).receipt.created
    assert sorted(ledger.read_text().split()) == ["crash", "ill", "well"]
