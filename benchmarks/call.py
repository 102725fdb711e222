"""With nothing else to do: from calling a decorated function until it returns its result."""

import asyncio
import random
import statistics
import time

import oncebox
from benchmarks import contenders, latency, tools
from benchmarks.rig import ONCEBOX, running, spread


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
        rig.functions(url)
        with running([*ONCEBOX, "dispatch", "--database-url", url, "--log-level", "warning"]):
            both = list(sync_calls(url)), asyncio.run(async_calls(url))
    return [statistics.median(taken[latency.WARM_UP :]) * 1000 for taken in both]


def dbos_milliseconds(rig):
    """A step within a workflow runs in the caller's own process, and is stored once it has returned."""
    from dbos import DBOS

    with rig.database() as url:
        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

        @DBOS.step()
        def charge(amount):
            return {"amount": amount}

        @DBOS.workflow()
        def agent():
            taken = []
            for number in range(latency.WARM_UP + latency.SAMPLES):
                began = time.perf_counter()
                assert charge(number) == {"amount": number}
                taken.append(time.perf_counter() - began)
                time.sleep(pause())
            return taken

        DBOS.launch()
        taken = agent()
        DBOS.destroy(destroy_registry=True)
    return statistics.median(taken[latency.WARM_UP :]) * 1000


def run(rig, repeats, count):
    runs = [
        (
            *latency.medians(rig, [contenders.oncebox]),
            dbos_milliseconds(rig),
            *median_milliseconds(rig),
        )
        for _ in range(repeats)
    ]
    idle, steps, *calls = zip(*runs, strict=True)
    print(f"From a call to its result, where the idle latency is {spread(idle, 1)} ms")
    print(f"  A DBOS step: {spread(steps, 1)} ms")
    for name, taken in zip(("A sync function", "An async function"), calls, strict=True):
        to_idle, to_step = (
            spread([a / b for a, b in zip(taken, other, strict=True)], 2) for other in (idle, steps)
        )
        print(
            f"  {name}: {spread(taken, 1)} ms, {to_idle} times the idle latency, {to_step} times the step"
        )
