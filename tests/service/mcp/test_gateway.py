import asyncio
import json
from functools import partial
from itertools import chain, repeat

import pytest
from mcp import MCPError

from oncebox_service.postgres import free_port
from tests.support.api import new_token
from tests.support.box import with_url
from tests.support.kinds import http_kind
from tests.support.mcp import (
    CREATE,
    agent_of,
    create_kind,
    node_folder,
    over_http,
    over_stdio,
    run_node,
    said,
    start_gateway,
    stdio_command,
)
from tests.support.paths import ROOT
from tests.support.waiting import until

REVIEW = [
    {"name": "big", "when": "payload.title == 'big'", "then": "review"},
    {"name": "rest", "then": "allow"},
]
SCRIPT = [("picture", {}), (CREATE, {"title": "a"}), (CREATE, {"title": "big"})]
VERSIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}


def create(title, **more):
    return CREATE, {"title": title, **more}


def with_python(box, mode, url, token, command, env):
    async def run():
        connection = (
            over_http(url, token, mode) if url else over_stdio(command, *env.values(), mode)
        )
        async with connection as client:
            tools = (await client.list_tools()).tools
            results = [await client.call_tool(*each) for each in SCRIPT]
            return client.protocol_version, tools, results

    version, *lists = asyncio.run(run())
    tools, results = (
        [each.model_dump(by_alias=True, exclude_none=True) for each in one] for one in lists
    )
    return {"version": version, "tools": tools, "results": results}


def with_typescript(box, mode, url, token, command, env):
    node_folder(box.folder, ROOT / "tests/support/mcp_client.mjs")
    plan = {
        "url": url,
        "token": token,
        "command": command,
        "env": env,
        "mode": mode,
        "calls": SCRIPT,
    }
    return json.loads(run_node("node", box.folder / "mcp_client.mjs", json.dumps(plan)))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("way", ["stdio", "http"])
@pytest.mark.parametrize("host", [with_python, with_typescript])
@pytest.mark.thorough
def test_official_clients_read_write_and_leave_an_approval_behind(box, tracker, host, way, version):
    tracker.apply(create=create_kind(several=5, policy=REVIEW))
    role, database_url = box.new_role()
    box.cli("grant", role, "--kind", "create")
    box.dispatch()
    box.settles(box.record("create", "M-1", {"title": "a"}))
    url = f"{start_gateway(box, wait=0)}?key=M-1&execution=x" if way == "http" else None
    command = stdio_command("--key", "M-1", "--wait", "0")
    got = host(
        box, version, url, new_token(box, "agent"), command, {"ONCEBOX_DATABASE_URL": database_url}
    )
    assert got["version"] == VERSIONS[version]
    has_output_schema = {tool["name"]: "outputSchema" in tool for tool in got["tools"]}
    assert has_output_schema == {
        "search": True,
        "picture": False,
        "surroundings": False,
        CREATE: False,
    }
    picture, repeat, waiting = got["results"]
    assert picture["content"][0]["mimeType"] == "image/gif"
    assert (repeat["content"][0]["text"], repeat["structuredContent"]) == (
        "Opened #1.",
        {"number": 1},
    )
    assert (waiting["isError"], "do not call it again" in waiting["content"][0]["text"]) == (
        False,
        True,
    )
    big = box.reaches(box.outbox.get(kind="create", key="M-1#2"), "awaiting_approval")
    box.cli("approve", big.id)
    assert (box.settles(big).state, tracker.titles()) == ("done", ["a", "big"])


def test_mistakes_get_their_cause_and_their_fix(box, tracker):
    tracker.apply(create=create_kind(bound=["owner"]), charge=http_kind())
    url = start_gateway(box)
    agent, outsider = agent_of(box, url), agent_of(box, url, kinds=["charge"])
    for (result,), words in [
        (agent((CREATE, {}), query="?key=K"), "title: is required. Correct that"),
        (agent(create("a", owner="x"), query="?key=K"), "owner: is set for you"),
        (agent(("wipe", {}), query="?key=K"), "There is no tool named wipe."),
        (agent(("charge", {}), query="?key=K"), "There is no tool named charge."),
        (outsider(("picture", {})), "none of this server's kinds"),
    ]:
        assert (result.is_error, words in said(result)) == (True, True), result
    with pytest.raises(ExceptionGroup) as raised:
        agent(("search", {}))
    assert raised.group_contains(MCPError, match="Give a title")
    assert box.counts() == {}
    assert "no MCP server nope" in box.cli("gateway", "nope").err


def test_a_gateway_outlasts_an_outage_that_begins_as_it_reads_its_entry(box, tracker):
    tracker.apply()
    urls = chain([with_url(box.url, port=free_port())], repeat(box.url))
    box.dispatch()
    agent_of(box, start_gateway(box, find_url=partial(next, urls)))(create("a"), query="?key=K")
    assert tracker.titles() == ["a"]


def test_while_the_server_is_down_reads_say_so_and_writes_wait_for_it(box, tracker):
    tracker.listen().apply()
    agent = agent_of(box, start_gateway(box, wait=0))
    (before,) = agent(None)
    tracker.process.destroy()
    tools, read, write = agent(None, ("picture", {}), create("a"), query="?key=K")
    assert (tools, read.is_error, write.is_error) == (before, True, False)
    assert "Connection refused. Check that it is running" in said(read)
    tracker.listen()
    box.drain()
    assert (tracker.titles(), agent(("picture", {}))[0].is_error) == (["a"], False)


def test_errors_corrections_and_reworded_calls_are_told_to_the_model(box, tracker):
    kind = create_kind(may_correct=True, may_differ=["owner"])
    tracker.apply({"errors": "refused"}, create=kind)
    box.dispatch()
    agent = agent_of(box, start_gateway(box))
    refused, done, reworded = agent(
        create("a", how="refuse"), create("b"), create("b", owner="x"), query="?key=K"
    )
    assert (refused.is_error, "The title is taken." in said(refused), said(done)) == (
        True,
        True,
        "Opened #1.",
    )
    assert "Another version stands" in said(reworded)
    (doubt,) = agent(create("c", how="-32602"), query="?key=L")
    assert (doubt.is_error, "may or may not" in said(doubt), "It broke." in said(doubt)) == (
        True,
        True,
        True,
    )
    box.cli("resolve", "--key", "L", "--as", "done")
    (resolved,) = agent(create("c", how="-32602"), query="?key=L")
    assert (resolved.is_error, "is done" in said(resolved), tracker.titles()) == (
        False,
        True,
        ["b", "c"],
    )


def test_a_tool_that_moves_behind_the_gate_stops_passing_through(box, tracker):
    tracker.apply({"reads": [CREATE]}, charge=http_kind())
    agent = agent_of(box, start_gateway(box))
    assert [tool.name for tool in agent(None)[0]] == [CREATE]
    tracker.apply({"reads": []}, charge=http_kind())
    until(lambda: agent(None) == [[]])
    assert (agent(create("a"))[0].is_error, tracker.titles()) == (True, [])


def test_twenty_equal_calls_through_two_gateways_give_one_write(box, tracker):
    tracker.apply(create=create_kind(several=10, may_correct=True))
    token, urls = new_token(box, "agent"), [start_gateway(box, repeat_window=600) for _ in range(2)]
    box.dispatch()

    async def race():
        async with over_http(urls[0], token) as one, over_http(urls[1], token) as other:
            return await asyncio.gather(
                *(each.call_tool(*create("a")) for each in [one, other] * 10)
            )

    results = asyncio.run(race())
    assert (tracker.titles(), {each.content[0].text for each in results}) == (["a"], {"Opened #1."})
    assert sum("was not carried out again" in said(each) for each in results) == 19


def test_what_the_repeat_window_takes_for_a_repeat(box, tracker):
    tracker.apply(create=create_kind(bound=["owner"]))
    url = start_gateway(box, repeat_window=600)
    ana, bob = agent_of(box, url), agent_of(box, url)
    box.dispatch()

    def is_sent(agent, call, query=""):
        before = sum(box.counts().values())
        agent(call, query=query)
        return sum(box.counts().values()) > before

    def time_passes():
        box.sql("UPDATE oncebox.effect SET finished_at = finished_at - interval '11 minutes'")

    call, doubtful, refused = create("a"), create("b", how="error"), create("c", how="-32600")
    assert [is_sent(ana, call), is_sent(ana, call), is_sent(bob, call)] == [True, False, True]
    assert [is_sent(ana, call, query) for query in ("?bound.owner=x", "?key=K")] == [True, True]
    assert [is_sent(ana, each) for each in (doubtful, refused, refused)] == [True] * 3
    time_passes()
    assert [is_sent(ana, each) for each in (call, call, doubtful)] == [True, False, False]
    assert tracker.titles() == [*"aaaa", "b", "a"]
