"""A call through a gateway with no settings, beside a direct call of the same server. Both are on stdio.

The server is built with the official SDK, and its tools return at once. No dispatcher runs.
"""

import asyncio
import random
import statistics
import sys
import time

import psutil
from mcp import Client, StdioServerParameters

from benchmarks import latency
from benchmarks.rig import ONCEBOX, peak_megabytes, spread

SERVER = """
from mcp.server import MCPServer
server = MCPServer("instant", log_level="ERROR")
@server.tool(annotations={"readOnlyHint": True})
async def read(n: int) -> int: return n
@server.tool()
async def write(n: int) -> int: return n
server.run()
"""


def client(*command):
    return Client(StdioServerParameters(command=command[0], args=list(command[1:])))


async def seconds_until_ready(*command):
    began = time.perf_counter()
    async with client(*command) as connected:
        await connected.list_tools()
        return time.perf_counter() - began


async def measure(url):
    server = [sys.executable, "-c", SERVER]
    gateway = [*ONCEBOX, "gateway", "instant", "--database-url", url, "--", *server]
    found = {("direct", "ready"): await seconds_until_ready(*server)}
    found["gateway", "ready"] = await seconds_until_ready(*gateway)
    taken = {(way, tool): [] for way in ("direct", "gateway") for tool in ("read", "write")}
    async with client(*server) as direct, client(*gateway) as through:
        for number in range(latency.WARM_UP + latency.SAMPLES):
            for (way, tool), times in taken.items():
                began = time.perf_counter()
                result = await (direct if way == "direct" else through).call_tool(
                    tool, {"n": number}
                )
                times.append((time.perf_counter() - began) * 1000)
                assert result.structured_content == {"result": number}, result
                await asyncio.sleep(random.uniform(0.02, 0.08))
        (process,) = (each for each in psutil.Process().children() if "gateway" in each.cmdline())
        found["memory"] = peak_megabytes(process)
    return found | {
        each: statistics.median(times[latency.WARM_UP :]) for each, times in taken.items()
    }


def run(rig, repeats, count):
    runs = []
    for _ in range(repeats):
        with rig.database() as url:
            rig.outbox(url)
            runs.append(asyncio.run(measure(url)))
    print(f"Through a gateway, which takes {spread([each['memory'] for each in runs], 0)} MB")
    for what, unit, digits in (("read", "ms", 1), ("write", "ms", 1), ("ready", "s", 2)):
        direct, through = ([each[way, what] for each in runs] for way in ("direct", "gateway"))
        ratio = spread([a / b for a, b in zip(through, direct, strict=True)], 2)
        print(
            f"  {what}: {spread(through, digits)} {unit}, and directly {spread(direct, digits)}: {ratio} times"
        )
