import sys
from importlib import import_module

import uvloop

peer, url, target, in_flight, lease = sys.argv[1:]
uvloop.run(
    import_module(f"benchmarks.peers.{peer}").work(url, target, int(in_flight), float(lease))
)
