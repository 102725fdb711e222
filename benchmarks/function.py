"""A decorated async function that calls the provider, against the same function as PgQueuer's job."""

import os

from benchmarks import contenders
from benchmarks.drain import compare, drain
from benchmarks.rig import ONCEBOX, sql


def decorated(rig, url, target, count):
    rig.functions(url)
    os.environ["PROVIDER_URL"] = target
    sql(
        url,
        f"""SELECT count(*) FROM generate_series(1, {count}) n,
            oncebox.record('pay', 'ORD-' || n, {contenders.PAYLOAD})""",
    )
    return [*ONCEBOX, "dispatch", "--database-url", url, "--log-level", "warning"]


def run(rig, repeats, count):
    compare(
        f"Drain {count:,} calls of an at_most_once function",
        repeats,
        Oncebox=lambda: drain(rig, decorated, "instant", count),
        PgQueuer=lambda: drain(rig, contenders.peer("PgQueuer"), "instant", count),
    )
