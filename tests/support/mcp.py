"""The scripted MCP server, gateways to it, and the official Python client."""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import httpx2
import psutil
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from oncebox_service.mcp import Fixed
from oncebox_service.mcp.writes import Front
from oncebox_service.postgres import free_port
from oncebox_service.server import GatewayServer
from oncebox_service.settings import load_settings
from tests.support.api import new_token
from tests.support.box import COMMAND, PartThread
from tests.support.kinds import kind
from tests.support.paths import ROOT
from tests.support.processes import Process
from tests.support.waiting import PATIENCE_SECONDS, until

CREATE = "issues.create"
NODE_MODULES = ROOT / ".venv/node/node_modules"
FIELDS = {name: {"type": "string"} for name in ("title", "how", "owner")}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["title"]}


def create_kind(replies=(), **keys):
    mcp = {"server": "tracker", "tool": CREATE, "replies": list(replies)}
    return kind("at_most_once", **{"schema": SCHEMA, "mcp": mcp} | keys)


class Tracker:
    def __init__(self, box):
        self._box, self.folder = box, box.folder / "tracker"
        self.folder.mkdir()
        for name in ("ledger", "pids"):
            (self.folder / name).touch()
        self.command = [
            sys.executable,
            "-IS",
            f"{ROOT}/tests/support/mcp_tracker.py",
            str(self.folder),
        ]
        self.section = {"command": self.command}
        self._port = free_port()

    def listen(self):
        """From now on it is reached by its URL. Call it again after the process has ended."""
        self.process = Process([*self.command, str(self._port)], self.folder / "log")
        self._box.callback(self.process.await_log("listening").destroy)
        self.section = {"url": f"http://127.0.0.1:{self._port}/mcp"}
        return self

    def apply(self, server=(), **kinds):
        section = self.section | {"reads": ["search", "picture", "surroundings"]} | dict(server)
        catalog = {"mcp_servers": {"tracker": section}, "kinds": kinds or {"create": create_kind()}}
        (path := self._box.folder / "mcp.yaml").write_text(json.dumps(catalog))
        ran = self._box.cli("apply", path)
        assert ran.code == 0, ran.err
        return path

    def record(self, title, how="", kind="create"):
        return self._box.record(kind, title, {"title": title, "how": how})

    def written(self):
        return [json.loads(line) for line in (self.folder / "ledger").read_text().splitlines()]

    def titles(self):
        return [each["title"] for each in self.written()]

    def processes(self):
        """Those that it ever had, and that still exist."""
        found = []
        for pid in (self.folder / "pids").read_text().split():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(pid))
                # An orphan is for init to reap, and a container's may never do so.
                found += [] if (process.status(), process.ppid()) == ("zombie", 1) else [process]
        return found


def start_gateway(box, name="tracker", connect=None, observes=False, find_url=None, **fixed):
    """Returns the URL of a gateway that runs in this process."""
    find_url = find_url or (lambda: box.url)
    front = Front(name, find_url, lambda: "https://console.example", observes=observes)
    fixed = Fixed(**{"wait": PATIENCE_SECONDS} | fixed)
    server = GatewayServer(box.url, load_settings(port=0), front, fixed, connect)
    box.callback(PartThread(server).stop)
    until(lambda: server.is_ready)
    return f"{server.url}/mcp"


@asynccontextmanager
async def over_http(url, token, mode="auto", **headers):
    headers = {"Authorization": f"Bearer {token}"} | headers
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, verify=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


def stdio_command(*flags, name="tracker"):
    return [*COMMAND, "gateway", name, *flags]


def over_stdio(command, database_url, mode="auto"):
    env = {"ONCEBOX_DATABASE_URL": database_url}
    return Client(StdioServerParameters(command=command[0], args=command[1:], env=env), mode=mode)


def calls(connection, *made):
    """Makes each call, as a tool's name and its arguments. None lists the tools."""

    async def run():
        async with connection as client:
            return [
                await client.call_tool(*each) if each else (await client.list_tools()).tools
                for each in made
            ]

    return asyncio.run(run())


def agent_of(box, url, **options):
    """Returns what makes calls through that gateway, each time on a new connection."""
    token = new_token(box, "agent", **options)
    return lambda *made, query="", **headers: calls(over_http(url + query, token, **headers), *made)


def said(result):
    return " ".join(block.text for block in result.content)


def node_folder(folder, *files):
    """Copies these files to where Node finds the packages that `make test` has installed."""
    (folder / "node_modules").symlink_to(NODE_MODULES)
    for file in files:
        shutil.copy(file, folder)


def run_node(*command, **options):
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout
