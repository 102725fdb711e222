"""With nothing else to do: from calling a decorated function until it returns its result."""

import asyncio
import random
import statistics
import subprocess
import time

import oncebox
from benchmarks import contenders, latency, tools
from benchmarks.rig import ONCEBOX, running, spread
from oncebox_service.postgres import provision


def pause():
    return random.uniform(0.05, 0.15)


def sync_calls(url):
    outbox = oncebox.Outbox(url)
    for number in range(latency.WARM_UP + latency.SAMPLES):
        with outbox.tools(f"sync-{number}", wait=60):
            began = time.perf_counter()
            assert tools.charge(number) == {"amount": number}
            yield time.perf_counter() - began
        time.sleep(pause())
    outbox.engine.dispose()


async def async_calls(url):
    outbox, taken = oncebox.AsyncOutbox(url), []
    for number in range(latency.WARM_UP + latency.SAMPLES):
        async with outbox.tools(f"async-{number}", wait=60):
            began = time.perf_counter()
            assert await tools.charge_async(number) == {"amount": number}
            taken.append(time.perf_counter() - began)
        await asyncio.sleep(pause())
    await outbox.engine.dispose()
    return taken


def median_milliseconds(rig):
    with rig.database() as url:
        provision.migrate(url)
        catalog = rig.folder / "functions.yaml"
        catalog.write_text("include: [benchmarks.tools]")
        command = [*ONCEBOX, "apply", catalog, "--database-url", url]
        subprocess.run(command, check=True, capture_output=True)
        with running([*ONCEBOX, "dispatch", "--database-url", url, "--log-level", "warning"]):
            both = list(sync_calls(url)), asyncio.run(async_calls(url))
    return [statistics.median(taken[latency.WARM_UP :]) * 1000 for taken in both]


def run(rig, repeats, count):
    runs = [
        (latency.median_milliseconds(rig, contenders.oncebox), *median_milliseconds(rig))
        for _ in range(repeats)
    ]
    idle, *calls = zip(*runs, strict=True)
    print(f"From a call to its result, where the idle latency is {spread(idle, 1)} ms")
    for name, taken in zip(("A sync function", "An async function"), calls, strict=True):
        ratios = [a / b for a, b in zip(taken, idle, strict=True)]
        print(f"  {name}: {spread(taken, 1)} ms, {spread(ratios, 2)} times that")
