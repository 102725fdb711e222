"""An at_most_once kind, which takes a fresh connection for each call, against a keyed one."""

from functools import partial

from benchmarks import contenders
from benchmarks.drain import compare, drain


def run(rig, repeats, count):
    for slots in (contenders.IN_FLIGHT, 100, 10):
        keyless = partial(contenders.oncebox, repeat="at_most_once", slots=slots)
        compare(
            f"Drain {count // 2:,} at_most_once effects with {slots} slots",
            repeats,
            Keyless=partial(drain, rig, keyless, "instant", count // 2, keyed=False),
            Keyed=partial(drain, rig, contenders.oncebox, "instant", count // 2),
        )
