"""Through the official MCP client."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import pytest
import shop
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.support.api import new_token
from tests.support.box import COMMAND
from tests.support.kinds import http_kind
from tests.support.proxies import Link

NAME, CHARGE = shop.CHARGE
QUERY = "?key=ORD-2041&bound.customer_id=007"


@pytest.fixture
def connect(box, api, mail):
    token = new_token(box, "agent", name="bot")

    @asynccontextmanager
    async def connect(query="", url=api.url, mode="auto", **headers):
        headers = {"Authorization": f"Bearer {token}", "Prefer": "wait=0"} | headers
        async with (
            httpx2.AsyncClient(headers=headers, timeout=60) as http,
            Client(
                streamable_http_client(f"{url}/mcp{query}", http_client=http), mode=mode
            ) as client,
        ):
            yield client

    return connect


def call(connection, name=NAME, arguments=CHARGE, **options):
    async def once():
        async with connection as client:
            return await client.call_tool(name, arguments, **options)

    return asyncio.run(once())


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_tool_for_each_kind_and_one_for_status(box, connect, provider, mode):
    async def scenario():
        async with connect(QUERY, mode=mode, Prefer="wait=60") as client:
            tools = (await client.list_tools()).tools
            calls = [
                await client.call_tool(NAME, CHARGE | more) for more in ({}, {}, {"amount": 1})
            ]
            return tools, calls, await client.call_tool("oncebox_status", {})

    box.dispatch()
    tools, calls, status = asyncio.run(scenario())
    assert [tool.name for tool in tools] == [NAME, "send_confirmation", "oncebox_status"]
    assert list(tools[0].input_schema["properties"]) == ["amount", "currency"]
    assert (tools[0].annotations.idempotent_hint, tools[2].annotations.read_only_hint) == (
        True,
        True,
    )
    outcomes = [(c.structured_content["outcome"], c.is_error) for c in calls]
    assert outcomes == [("created", False), ("duplicate", False), ("conflict", True)]
    assert [(e["state"], e["result"]) for e in status.structured_content["effects"]] == [
        ("done", {"id": 1})
    ]
    assert "ORD-2041" not in str([calls, status])
    assert [request.json["customer_id"] for request in provider.requests] == ["007"]


def test_headers_query_and_meta_all_bind_the_same_effect(box, connect):
    bound = {"customer_id": "007"}
    results = [
        call(connect(QUERY)),
        call(connect(**{"Idempotency-Key": "ORD-2041", "X-Oncebox-Bound": json.dumps(bound)})),
        call(connect(), meta={"oncebox/key": "ORD-2041", "oncebox/bound": bound}),
    ]
    assert [r.structured_content["outcome"] for r in results] == [
        "created",
        "duplicate",
        "duplicate",
    ]
    assert box.get(1).recorded_by == "token:bot"


def test_arguments_carry_neither_the_key_nor_a_bound_field(box, connect):
    for result, message in [
        (
            call(connect("?bound.customer_id=C"), arguments=CHARGE | {"key": "K"}),
            "For the integrator: No event key",
        ),
        (call(connect("?key=K")), "For the integrator: charge_customer needs the bound field"),
        (call(connect(QUERY), meta={"oncebox/key": "other"}), "two different event keys"),
        (call(connect(QUERY), arguments=CHARGE | {"customer_id": "X"}), "is set for you"),
        (call(connect(QUERY + "&kind=send_confirmation")), "no tool named charge_customer"),
    ]:
        assert (result.is_error, message in result.content[0].text) == (True, True), result
    assert box.counts() == {}


def test_a_reply_lost_after_commit_is_a_duplicate_on_a_new_connection(box, api, connect, provider):
    with Link(api.url).drop_ack(b"tools/call", b"HTTP/1.1 200") as proxy:
        with pytest.raises(ExceptionGroup):
            call(connect(QUERY, proxy.url))
        assert call(connect(QUERY, proxy.url)).structured_content["outcome"] == "duplicate"
    box.drain()
    assert len(provider.requests) == 1


def test_stdio_on_a_restricted_role(box, mail):
    role, url = box.new_role()
    box.cli("grant", role, "--kind", NAME)
    arguments = [
        *COMMAND[1:],
        "mcp",
        "--key",
        "ORD-2041",
        "--bound",
        "customer_id=007",
        "--wait",
        "60",
    ]
    server = StdioServerParameters(
        command=COMMAND[0], args=arguments, env={"ONCEBOX_DATABASE_URL": url}
    )

    async def scenario():
        async with Client(server) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            await client.call_tool(NAME, CHARGE)
            return names, (await client.call_tool("oncebox_status", {})).structured_content

    box.dispatch()
    names, status = asyncio.run(scenario())
    assert (names, status["effects"][0]["state"]) == ([NAME, "oncebox_status"], "done")


def test_an_execution_comes_by_header_query_or_meta_and_status_lists_the_conversation(
    box, connect, provider
):
    box.apply(reply=http_kind(several=5, may_differ=["text"]))
    one = {"X-Agent-Execution": "one", "X-Agent-Conversation": "T-1"}
    results = [
        call(connect("?key=M-1", **one), "reply", {"text": "a"}),
        call(connect("?key=M-1&execution=one&conversation=T-1"), "reply", {"text": "b"}),
        call(
            connect("?key=M-1"), "reply", {"text": "A"}, meta={"oncebox/run": {"execution": "two"}}
        ),
        call(connect("?key=M-1"), "reply", {"text": "c"}),
    ]
    said = [each.structured_content for each in results]
    assert [each["outcome"] for each in said] == ["created", "created", "duplicate", "conflict"]
    assert said[2]["stands"] == {"payload": {"text": "a"}}
    status = call(connect("?key=M-2&conversation=T-1"), "oncebox_status", {})
    assert len(status.structured_content["effects"]) == 2


def test_each_stdio_process_is_an_execution_of_its_own(box, provider):
    box.apply(reply=http_kind(several=5, may_differ=["text"]))
    server = StdioServerParameters(
        command=COMMAND[0],
        args=[*COMMAND[1:], "mcp", "--key", "M-1", "--wait", "0"],
        env={"ONCEBOX_DATABASE_URL": box.url},
    )

    async def outcomes(texts):
        async with Client(server) as client:
            results = [await client.call_tool("reply", {"text": text}) for text in texts]
        return [each.structured_content["outcome"] for each in results]

    assert asyncio.run(outcomes("ab")) == ["created", "created"]
    assert asyncio.run(outcomes("ABc")) == ["duplicate", "duplicate", "created"]
