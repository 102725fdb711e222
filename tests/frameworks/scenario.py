"""Two customers' messages at once, in the sync way and in the async way, each delivered twice.

`python -m tests.frameworks.scenario NAME` plays it in an environment of its own. It needs only
oncebox-slim and that framework, and prints what each model heard.
"""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import oncebox
from tests.frameworks.desk_tools import refund, reply

TURNS = [
    [("refund", {"charge": "ch_1", "cents": 9000}), ("reply", {"text": "One moment."})],
    [("refund", {"charge": "ch_1", "cents": 500}), ("reply", {"text": "It is refunded."})],
]
TOOLS, WAIT = [refund, reply], 90


def play(framework):
    """Each driver has `run` and `run_async`, which return the tools' results and their schemas."""
    driver = import_module(f"tests.frameworks.with_{framework}")
    outbox = oncebox.Outbox()

    def handle(name):
        with outbox.tools(f"M-{name}", {"customer_id": name}, wait=WAIT):
            return driver.run(TOOLS, TURNS)

    async def handle_async(outbox, name):
        async with outbox.tools(f"M-{name}", {"customer_id": name}, wait=WAIT):
            return await driver.run_async(TOOLS, TURNS)

    async def both(*names):
        outbox = oncebox.AsyncOutbox()
        heard = await asyncio.gather(*(handle_async(outbox, name) for name in names))
        await outbox.engine.dispose()
        return heard

    with ThreadPoolExecutor(2) as pool:
        first = [*pool.map(handle, ["ANA", "BOB"]), *asyncio.run(both("CYD", "DAN"))]
        again = [*asyncio.run(both("ANA", "BOB")), *pool.map(handle, ["CYD", "DAN"])]
    outbox.engine.dispose()
    return [[str(part) for part in each] for each in first + again]


if __name__ == "__main__":
    print("\n" + json.dumps(play(sys.argv[1])))
