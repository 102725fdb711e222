"""The keyed backlog, to a provider behind TLS."""

from benchmarks import contenders
from benchmarks.drain import compare, drain


def run(rig, repeats, count):
    compare(
        f"Drain {count:,} keyed effects over TLS",
        repeats,
        Oncebox=lambda: drain(rig, contenders.oncebox, "instant", count, tls=True),
        PgQueuer=lambda: drain(rig, contenders.peer("PgQueuer"), "instant", count, tls=True),
    )
