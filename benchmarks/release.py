"""This checkout beside the last release: the keyed rate, the gated rate, and the idle latency."""

import json
import subprocess
from functools import partial

from sqlalchemy import text

from benchmarks import contenders, gate
from benchmarks.drain import compare, drain
from benchmarks.latency import medians
from benchmarks.rig import ONCEBOX, spread
from benchmarks.upgrade import RELEASE, released_source

# Both releases take this SQL, while each one's library works only with its own schema.
RECORD = text(
    f"""SELECT pg_notify('oncebox', 'charge') FROM (SELECT CAST(:number AS integer) AS n) one,
        oncebox.record('charge', 'ORD-' || n, {contenders.PAYLOAD})"""
)


def contender(prefix, rig, url, target, count, **keys):
    catalog = rig.folder / "release.yaml"
    catalog.write_text(json.dumps({"kinds": {"charge": contenders.charge_kind(target, **keys)}}))
    for words in (["migrate"], ["apply", catalog]):
        subprocess.run([*prefix, *words, "--database-url", url], check=True, capture_output=True)
    gate.add_customers(url, count)
    contenders.record_backlog(url, count)
    return [*prefix, "dispatch", "--database-url", url, "--log-level", "warning"]


def run(rig, repeats, count):
    path = released_source(rig.folder / RELEASE)["PYTHONPATH"]
    prefixes = {"This checkout": ONCEBOX, RELEASE: ["env", f"PYTHONPATH={path}", *ONCEBOX]}
    for title, keys in (("Keyed effects", {}), ("With one SQL fact and a policy", gate.GATE)):
        sides = {name: partial(contender, prefix, **keys) for name, prefix in prefixes.items()}
        measures = {
            name: partial(drain, rig, each, "instant", count) for name, each in sides.items()
        }
        compare(title, repeats, **measures)
    both = [partial(contender, prefix) for prefix in prefixes.values()]
    runs = [medians(rig, both, RECORD) for _ in range(repeats)]
    print("Idle, from commit to the provider")
    for name, times in zip(prefixes, zip(*runs, strict=True), strict=True):
        print(f"  {name}: {spread(times, 1)} ms")
    print(f"  This checkout takes {spread([ours / old for ours, old in runs], 2)} times as long")
