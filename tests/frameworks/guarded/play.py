"""Plays a working agent with and without a guard, and prints what its model saw.

`python -m tests.frameworks.guarded.play FRAMEWORK STEP` needs only oncebox-slim and that framework.
Each driver's `run` takes the model's turns, the guard's options or None, and a thread's name.
"""

import asyncio
import json
import sys
from importlib import import_module

import oncebox

WRITES = ["note", "refund", "reply", "create_customer"]
TURNS = [
    [("note", {"text": "Wants money back"})],
    [("refund", {"order_id": "A-1", "cents": 500}), ("reply", {"text": "It is refunded."})],
    [("create_customer", {"name": "Ana"})],
    [("read_notes", {})],
]
POLICY = [{"name": "small", "when": "payload.cents < 1000", "then": "allow"}]
PAUSING = {"writes": {"refund": {"name": "large_refund", "policy": POLICY}}, "pause": True}
LARGE = [[("refund", {"order_id": "B-1", "cents": 5000})]]


async def deliver(key, turns, guard, **more):
    with oncebox.Outbox().tools(key):
        return await driver.run(turns, guard, **more)


async def start():
    told = {
        "plain": await driver.run(TURNS, None),
        "guarded": await deliver("M-1", TURNS, {"writes": WRITES}),
        "again": await deliver("M-1", TURNS, {"writes": WRITES}),
        "observed": await deliver(
            "M-2", TURNS, {"writes": {n: {"name": f"seen_{n}"} for n in WRITES}, "observe": True}
        ),
    }
    keyed = {"writes": ["reply"], "key": lambda context: "M-3"}
    twice = [[("reply", {"text": "By key."})]] * 2
    told["keyed"] = [await driver.run(twice, keyed), await driver.run(twice, keyed)]
    try:
        await deliver("M-4", TURNS[:1], {"writes": ["refnd"]})
    except Exception as error:
        told["misspelt"] = str(error)
    told["allowed"] = await deliver(
        "M-8", [[("refund", {"order_id": "E-1", "cents": 5})]], PAUSING, thread="small"
    )
    wrong, right = ([("refund", {"order_id": "F-1"} | more)] for more in ({}, {"cents": 6}))
    told["corrected"] = await deliver("M-9", [wrong, right], {"writes": ["refund"]})
    told["hidden"] = await deliver("M-10", [], {"writes": ["offered_later"], "observe": True})
    told["paused"] = await deliver("M-5", LARGE, PAUSING, thread="large")
    await deliver(
        "M-7", [[("refund", {"order_id": "D-1", "cents": 7000})]], PAUSING, thread="early"
    )
    told["early"] = await deliver("M-7", [], PAUSING, thread="early", resume=True)
    own = [[("close_account", {"account_id": "C-1"})]]
    told["own"] = await deliver("M-6", own, {"writes": ["close_account"]}, thread="own")
    return told


async def resume():
    return {
        "resumed": await deliver("M-5", [], PAUSING, thread="large", resume=True),
        "again": await deliver("M-5", LARGE, PAUSING, thread="later"),
        "own": await deliver("M-6", [], {"writes": ["close_account"]}, thread="own", resume=True),
    }


if __name__ == "__main__":
    driver = import_module(f"tests.frameworks.guarded.with_{sys.argv[1]}")
    print("\n" + json.dumps(asyncio.run(globals()[sys.argv[2]]()), default=str))
