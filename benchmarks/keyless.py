"""An at_most_once kind, which takes a fresh connection for each call."""

from functools import partial

from benchmarks import contenders
from benchmarks.drain import compare, drain


def run(rig, repeats, count):
    def keyless(slots):
        contender = partial(contenders.oncebox, repeat="at_most_once", slots=slots)
        return partial(drain, rig, contender, "instant", count // 10, keyed=False)

    compare(
        f"Drain {count // 10:,} at_most_once effects",
        repeats,
        **{f"{slots} slots": keyless(slots) for slots in (10, 100)},
    )
