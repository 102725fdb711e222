"""The 1,000th call of one event against its first, while a dispatcher sends them."""

import time
from statistics import median

import oncebox
from benchmarks.contenders import charge_kind
from benchmarks.rig import ONCEBOX, running, spread

CALLS, SAMPLE = 1000, 21


def milliseconds(tools, number):
    began = time.perf_counter()
    assert tools.call("charge", {"customer_id": f"C-{number}", "amount": 1, "currency": "MXN"}).ok
    return (time.perf_counter() - began) * 1000


def run(rig, repeats, count):
    with rig.database() as url:
        rig.outbox(url, charge=charge_kind(f"{rig.provider_url}/instant"))
        outbox = oncebox.Outbox(url)

        def block(key):
            return outbox.tools(key, run={"conversation": key}, wait=0)

        def first_and_last(key):
            """First calls of other events take turns with this one's last, so noise hits both."""
            tools, pairs = block(key), []
            for number in range(CALLS - SAMPLE):
                milliseconds(tools, number)
            for number in range(CALLS - SAMPLE, CALLS):
                first = milliseconds(block(f"{key}-{number}"), number)
                pairs.append((first, milliseconds(tools, number)))
            return [median(each) for each in zip(*pairs, strict=True)]

        with running([*ONCEBOX, "dispatch", "--database-url", url], quiet=True):
            for name in ("A first run", "Its rerun"):
                rounds = [first_and_last(f"M-{number}") for number in range(repeats)]
                first, last = (spread(each, 1) for each in zip(*rounds, strict=True))
                ratio = spread([last / first for first, last in rounds], 2)
                print(f"{name}: the first call {first} ms, the 1,000th {last} ms, {ratio} times")
        outbox.engine.dispose()
