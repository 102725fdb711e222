"""With nothing else to do: what a guard adds to a call, and what a DBOS step adds. They take turns."""

import asyncio
import logging
import statistics
import time

from dbos import DBOS

import oncebox
from benchmarks import latency
from benchmarks.call import pause
from benchmarks.rig import spread
from tests.support.proxies import Link

CALLS = range(latency.WARM_UP + latency.SAMPLES)


def charge(amount):
    return {"amount": amount}


async def charge_async(amount):
    return {"amount": amount}


def sync_calls(url):
    outbox, guarded, step = oncebox.Outbox(url), oncebox.guard(charge), DBOS.step()(charge)

    def timed(function, number):
        time.sleep(pause())
        began = time.perf_counter()
        assert function(number) == {"amount": number}
        return time.perf_counter() - began

    def both(number):
        with outbox.tools(f"sync-{number}"):
            return timed(guarded, number), timed(step, number)

    @DBOS.workflow()
    def agent():
        return list(map(both, CALLS))

    return agent


def async_calls(url):
    outbox, guarded = oncebox.AsyncOutbox(url), oncebox.guard(charge_async)
    step = DBOS.step()(charge_async)

    async def timed(function, number):
        await asyncio.sleep(pause())
        began = time.perf_counter()
        assert await function(number) == {"amount": number}
        return time.perf_counter() - began

    async def both(number):
        async with outbox.tools(f"async-{number}"):
            return await timed(guarded, number), await timed(step, number)

    @DBOS.workflow()
    async def async_agent():
        return [await both(number) for number in CALLS]

    return lambda: asyncio.run(async_agent())


def medians(rig, make_agent):
    """No dispatcher runs."""
    with rig.database() as ours, rig.database() as theirs:
        rig.outbox(ours)
        DBOS(config={"name": "bench", "system_database_url": theirs, "log_level": "ERROR"})
        agent = make_agent(ours)
        DBOS.launch()
        taken = agent()[latency.WARM_UP :]
        DBOS.destroy(destroy_registry=True)
    return [statistics.median(side) * 1000 for side in zip(*taken, strict=True)]


def longest_observed(rig, fault):
    logging.getLogger("oncebox").setLevel(logging.ERROR)
    observed, taken = oncebox.guard(charge, name=fault, observe=True), []
    with rig.database() as url, Link(url) as link:
        rig.outbox(url)
        outbox = oncebox.Outbox(link.url)
        for number in range(-5, 30):
            if number == 0:
                link.is_frozen = fault == "frozen"
            if number == 0 and fault == "stopped":
                link.cut(3600)
            began = time.perf_counter()
            with outbox.tools(f"M{number}"):
                assert observed(number) == {"amount": number}
            taken.append(time.perf_counter() - began)
        link.cut(3600)
    return max(taken[5:])


def run(rig, repeats, count):
    print("From a guarded call to its result, beside a DBOS step around the same function")
    for name, make_agent in (("Sync", sync_calls), ("Async", async_calls)):
        rounds = [medians(rig, make_agent) for _ in range(repeats)]
        guard, step = (spread(side, 1) for side in zip(*rounds, strict=True))
        print(f"  {name}: {guard} ms, beside {step}: {spread([a / b for a, b in rounds], 2)} times")
    print("The longest of 30 observed calls, with their blocks, while the database is")
    for fault in ("stopped", "frozen"):
        print(f"  {fault}: {longest_observed(rig, fault) * 1000:.0f} ms")
