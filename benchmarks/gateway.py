"""A call through a gateway, beside a direct call of the same server. Both are on stdio.

The server is built with the official SDK, and its tools return at once.
"""

import asyncio
import json
import random
import statistics
import subprocess
import sys
import time

from mcp import Client, StdioServerParameters

from benchmarks import contenders, latency
from benchmarks.rig import ONCEBOX, running, spread
from oncebox_service import postgres

SERVER = """
from mcp.server import MCPServer
server = MCPServer("instant", log_level="ERROR")
@server.tool()
async def read(n: int) -> int: return n
@server.tool()
async def write(n: int) -> int: return n
server.run()
"""


def client(*command):
    return Client(StdioServerParameters(command=command[0], args=list(command[1:])))


async def median_milliseconds(url, server):
    taken = {(way, tool): [] for way in ("direct", "gateway") for tool in ("read", "write")}
    gateway = [*ONCEBOX, "gateway", "instant", "--database-url", url, "--wait", "60"]
    async with client(*server) as direct, client(*gateway) as through:
        for number in range(latency.WARM_UP + latency.SAMPLES):
            for (way, tool), times in taken.items():
                meta = {"oncebox/key": str(number)}
                began = time.perf_counter()
                result = await (direct if way == "direct" else through).call_tool(
                    tool, {"n": number}, meta=meta
                )
                times.append((time.perf_counter() - began) * 1000)
                assert result.structured_content == {"result": number}, result
                await asyncio.sleep(random.uniform(0.02, 0.08))
    return {each: statistics.median(times[latency.WARM_UP :]) for each, times in taken.items()}


def measure(rig):
    server = [sys.executable, "-c", SERVER]
    write = {"schema": {"type": "object"}, "repeat": "at_most_once"}
    catalog = {
        "mcp_servers": {"instant": {"command": server, "reads": ["read"]}},
        "kinds": {"write": write | {"mcp": {"server": "instant", "tool": "write"}}},
    }
    (path := rig.folder / "gateway.yaml").write_text(json.dumps(catalog))
    with rig.database() as url:
        postgres.migrate(url)
        subprocess.run(
            [*ONCEBOX, "apply", path, "--database-url", url], check=True, capture_output=True
        )
        with running([*ONCEBOX, "dispatch", "--database-url", url, "--log-level", "warning"]):
            return asyncio.run(median_milliseconds(url, server))


def run(rig, repeats, count):
    runs = [
        measure(rig) | {"idle": latency.medians(rig, [contenders.oncebox])[0]}
        for _ in range(repeats)
    ]
    print(f"Through a gateway, where the idle latency is {spread([r['idle'] for r in runs], 1)} ms")
    for tool in ("read", "write"):
        direct, through = ([r[way, tool] for r in runs] for way in ("direct", "gateway"))
        print(f"  A {tool}: {spread(through, 1)} ms, and directly {spread(direct, 1)} ms")
    print(
        f"  A read takes {spread([r['gateway', 'read'] / r['direct', 'read'] for r in runs], 2)} times as long"
    )
    added = [(r["gateway", "write"] - r["direct", "write"]) / r["idle"] for r in runs]
    print(f"  A write adds {spread(added, 2)} times the idle latency")
