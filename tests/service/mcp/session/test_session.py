"""The same session on real servers, directly and through gateways with no settings."""

import json
import os
import shutil
import socket
from contextlib import ExitStack, suppress
from functools import partial

import pytest
from mcp.client.stdio import get_default_environment

from oncebox_service.mcp.relay import to_command
from oncebox_service.postgres import free_port
from tests.service.mcp.session import hosts, plan
from tests.support.api import new_token
from tests.support.box import COMMAND, with_url
from tests.support.mcp import start_gateway
from tests.support.processes import Process
from tests.support.waiting import until

SLOW_SECONDS = float(os.environ.get("MCP_SLOW_SECONDS", 0.3))
QUICK = ("python", "stdio", "auto")
EVERY = [
    pytest.param(*each, marks=[] if each == QUICK else [pytest.mark.thorough])
    for host in ("python", "typescript")
    for way in ("stdio", "http", "url", "observed")
    for each in [(host, way, "auto"), (host, way, "legacy")]
]


def listening(box, stack, servers):
    """The two servers that can listen do so, and are reached by their URLs."""

    def is_open(port):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    for name, word in (("everything", "streamableHttp"), ("workshop", None)):
        server, port = servers[name], free_port()
        env = get_default_environment() | server["env"] | {"PORT": str(port)}
        stack.callback(
            Process([*server["command"], word or str(port)], box.folder / name, env=env).destroy
        )
        until(partial(is_open, port))
        steps = [each for each in server["steps"] if each != plan.call("get-env")]
        yield name, server | {"url": f"http://127.0.0.1:{port}/mcp", "steps": steps}


def through_a_gateway(box, way, name, server):
    if way == "http":
        url = start_gateway(box, name, partial(to_command, server["command"], server["env"]))
        return server | {
            "url": url,
            "headers": {"Authorization": f"Bearer {new_token(box, 'agent')}"},
        }
    flags = ["--database-url", box.url]
    if way == "observed":
        flags = ["--database-url", with_url(box.url, port=free_port()), "--observe"]
    server = dict(server)
    where = ["--url", server.pop("url")] if way == "url" else ["--", *server["command"]]
    return server | {"command": [*COMMAND, "gateway", name, *flags, *where]}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(("host", "way", "mode"), EVERY)
def test_replies_and_final_states_are_those_of_a_direct_session(box, host, way, mode):
    work = box.folder / "work"

    def play(is_direct):
        shutil.rmtree(work, ignore_errors=True)
        plan.prepare(work)
        with ExitStack() as stack:
            servers = plan.servers(work, SLOW_SECONDS)
            servers = dict(listening(box, stack, servers)) if way == "url" else servers
            if not is_direct:
                servers = {
                    name: through_a_gateway(box, way, name, each) for name, each in servers.items()
                }
            return getattr(hosts, host)(box.folder, servers, mode), plan.final_state(work)

    (direct, direct_state), (relayed, state) = play(is_direct=True), play(is_direct=False)

    assert direct["workshop"]["said"][0] == {"auto": "2026-07-28", "legacy": "2025-11-25"}[mode]
    assert direct_state["ledger"].count("painted files red, matt") == 2
    assert "stopped sawing elm" in direct_state["ledger"]
    assert "notifications/tools/list_changed" in direct["workshop"]["told"]
    assert way == "url" or "HEAD -> feat Work" in direct_state["git"]
    for name, seen in direct.items():
        for place, pair in enumerate(zip(seen["replies"], relayed[name]["replies"], strict=True)):
            assert comparable(pair[1]) == comparable(pair[0]), (name, place)
        assert (relayed[name]["said"], relayed[name]["told"]) == (seen["said"], seen["told"]), name
    assert state == direct_state
    if way != "observed":
        # This is the call that was cancelled in mid-write.
        until(lambda: box.counts().get("in_doubt") == 1, box.counts)
        assert box.cli("report", "--json").json["duplicates"]["absorbed"] == 0


def comparable(reply):
    """A server lists its environment in no fixed order."""
    with suppress(LookupError, TypeError, ValueError):
        if "HTTPS_PROXY" in (variables := json.loads(reply[0]["content"][0]["text"])):
            return variables
    return reply
