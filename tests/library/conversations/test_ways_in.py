"""Every way in gets the same answers, and a person can see what was stopped."""

import asyncio
import json
import secrets

import httpx2
import pytest
from mcp import Client as McpClient
from mcp.client.streamable_http import streamable_http_client

import oncebox
from oncebox.client import Client
from tests.support.api import new_token, post
from tests.support.kinds import http_kind

A, B, C = ({"order": order, "n": n} for n, order in enumerate("ABC"))
FIRST_RUN = [(A, "created"), (A, "duplicate"), (B, "created"), (B | {"n": 9}, "conflict")]
RERUN = [(B, "duplicate"), (C, "conflict"), (A, "duplicate"), (C, "created")]


def through_tools(outbox):
    tools = outbox.tools("M-1", wait=0)
    return lambda payload: tools.call("refund", payload).receipt.outcome


def library(box, api):
    return through_tools(box.outbox)


def granted_role(box, api):
    role, url = box.new_role()
    assert box.cli("grant", role, "--kind", "refund").code == 0
    box.callback((outbox := oncebox.Outbox(url)).engine.dispose)
    return through_tools(outbox)


def client(box, api):
    return through_tools(box.enter_context(Client(api.url, new_token(box, "agent"))))


def asynchronous(box, api):
    runner, outbox = box.enter_context(asyncio.Runner()), oncebox.AsyncOutbox(box.url)
    box.callback(lambda: runner.run(outbox.engine.dispose()))
    tools = runner.run(outbox.tools("M-1", wait=0))
    return lambda payload: runner.run(tools.acall("refund", payload)).receipt.outcome


def sql(box, api):
    run = json.dumps({"execution": secrets.token_hex()})
    statement = "SELECT outcome FROM oncebox.record('refund', 'M-1', %s, %s)"
    return lambda payload: box.value(statement, json.dumps(payload), run)


def http(box, api):
    agent, execution = api.client("agent"), secrets.token_hex()
    outcomes = {201: "created", 200: "duplicate", 422: "conflict"}
    return lambda payload: outcomes[
        post(agent, "refund", "M-1", payload, X_Agent_Execution=execution).status_code
    ]


def mcp(box, api):
    headers = {"Authorization": f"Bearer {new_token(box, 'agent')}", "Prefer": "wait=0"}
    headers["X-Agent-Execution"] = secrets.token_hex()

    async def call(payload):
        async with (
            httpx2.AsyncClient(headers=headers, timeout=60) as web,
            McpClient(streamable_http_client(f"{api.url}/mcp?key=M-1", http_client=web)) as session,
        ):
            return (await session.call_tool("refund", payload)).structured_content["outcome"]

    return lambda payload: asyncio.run(call(payload))


@pytest.mark.parametrize("way", [library, granted_role, client, asynchronous, sql, http, mcp])
def test_a_run_and_its_rerun(box, api, provider, way):
    box.apply(refund=http_kind("at_most_once"))
    for calls in (FIRST_RUN, RERUN):
        call = way(box, api)
        assert [(payload, call(payload)) for payload, _ in calls] == calls
    box.drain()
    assert provider.numbers() == [0, 1, 2]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_plan_is_judged_by_the_same_rule(box, api, provider, is_remote):
    box.apply(refund=http_kind("at_most_once"))
    remote = box.enter_context(Client(api.url, new_token(box, "agent")))
    plan = (remote if is_remote else box.outbox).plan("M-1")
    told = [str(plan.call("refund", each)) for each in (A, A, B, *[B | {"n": 9}] * 2, A | {"n": 8})]
    assert [each.split(",")[0] for each in told] == [
        "refund is planned",
        "Nothing more was planned",
        "refund is planned",
        "This call was not carried out",
        "refund is planned",
        "This call was not carried out",
    ]
    plan.record()
    box.drain()
    assert (provider.numbers(), box.counts()["awaiting_approval"]) == ([0, 1], 1)
    assert box.sql("SELECT payload FROM oncebox.stopped_call") == [(A | {"n": 8},)]


def test_a_malformed_header_records_nothing(box, api):
    box.apply(refund=http_kind())
    agent = api.client("agent")
    for headers in (
        {"X_Agent_Execution": "x" * 256},
        {"X_Agent_Execution": "x", "X_Agent_Call_Id": "undefined"},
        {"X_Agent_Call_Id": "c1"},
    ):
        assert post(agent, "refund", "M-1", A, **headers).status_code == 400
    assert box.counts() == {}
