import argparse
from importlib import import_module
from pathlib import Path

from benchmarks import airline
from benchmarks.rig import Rig

NAMES = ["drain", "tls", "function", "fleet", "keyless", "gate", "crowded", "footprint"]
NAMES += [
    "latency",
    "call",
    "guard",
    "gateway",
    "record",
    "kills",
    "api",
    "rate",
    "console",
    "growth",
]
NAMES += ["tenants", "later", "long_event", "upgrade", "release", "clients"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", help=f"among {', '.join(NAMES)}; default: all")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--count", type=int, default=30_000, help="effects in a backlog")
parser.add_argument("--airline", type=Path, metavar="FILE", help="replay these recorded calls")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"no benchmark is called {unknown.pop()}")

with Rig() as rig:
    if arguments.airline:
        airline.run(rig, arguments.airline)
    for name in arguments.names or ([] if arguments.airline else NAMES):
        import_module(f"benchmarks.{name}").run(rig, arguments.repeats, arguments.count)
