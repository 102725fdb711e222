"""A dispatcher's memory under a small and a large backlog, and what each effect leaves stored."""

import time

from benchmarks import contenders, history
from benchmarks.drain import timed
from benchmarks.rig import spread, sql

SIZE = """SELECT sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relnamespace = 'oncebox'::regnamespace AND relkind = 'r'"""


def run(rig, repeats, count):
    print(f"Peak memory while sending {count:,} effects")
    for backlog in (100_000, 1_000_000):
        with rig.database() as url:
            command = contenders.oncebox(rig, url, f"{rig.provider_url}/instant", 1)
            history.multiply(url, 1, backlog + count * (repeats - 1), "MORE")
            megabytes = [timed(rig, url, command, count).megabytes for _ in range(repeats)]
        print(f"  Backlog of {backlog:,}: {spread(megabytes)} MB", flush=True)
    with rig.database() as url:
        contenders.oncebox(rig, url, f"{rig.provider_url}/instant", 0)
        before, batches, cpu = sql(url, SIZE), 3, rig.database_cpu_seconds()
        for batch in range(batches):  # Vacuumed in between, as autovacuum would.
            contenders.record_backlog(url, count, f"ORD{batch}")
            history.command(url, "dispatch", "--until-idle", "--log-level", "error")
            history.settle_down(url)
        each = (sql(url, SIZE) - before) / count / batches
        cpu = (rig.database_cpu_seconds() - cpu) / count / batches * 1e6
        folder, began = rig.folder / "archive", time.perf_counter()
        history.command(url, "archive", folder, "--older-than", "1ms")
        rate = count * batches / (time.perf_counter() - began)
        # Space that a plain VACUUM frees is used again by new effects, so it does not count as staying.
        sql(url, "VACUUM FULL")
        stays = (sql(url, SIZE) - before) / count / batches
        in_files = sum(each.stat().st_size for each in folder.iterdir()) / count / batches
        history.command(url, "audit", "verify")
    print(
        f"Archived at {rate:,.0f} effects/s: {stays:.0f} bytes stay, and the files take {in_files:.0f}"
    )
    print(f"Stored for each done effect, with its history, seal and indexes: {each:,.0f} bytes")
    print(f"Database CPU to record in bulk, send, seal, count and vacuum it: {cpu:.0f} µs")
