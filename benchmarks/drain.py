"""One process drains a backlog of keyed HTTP effects."""

from contextlib import nullcontext
from dataclasses import dataclass

from benchmarks import contenders
from benchmarks.rig import peak_megabytes, running, spread, sql


@dataclass
class Drained:
    rate: float
    megabytes: float
    database_cpu_us: float


def drain(rig, contender, path, count, *, keyed=True, beside=nullcontext):
    """Timed at the provider, from its first request to its last."""
    with rig.database() as url:
        command = contender(rig, url, f"{rig.provider_url}/{path}", count)
        sql(url, "VACUUM ANALYZE", "CHECKPOINT")
        rig.clear_ledger()
        cpu_before = rig.database_cpu_seconds()
        with running(command) as worker, beside(url):
            rig.await_requests(count, worker)
            megabytes = peak_megabytes(worker)
            cpu = rig.database_cpu_seconds() - cpu_before
        ledger = rig.ledger()
    assert not keyed or len(ledger) == len({key for *_, key in ledger}), "a duplicate was sent"
    seconds = max(end for _, end, _ in ledger) - min(start for start, *_ in ledger)
    return Drained(len(ledger) / seconds, megabytes, cpu / len(ledger) * 1e6)


def compare(title, repeats, **measures):
    """Run the measures in turn, so that drift hits all alike. The ratios are first to each other."""
    runs = {name: [] for name in measures}
    for _ in range(repeats):
        for name, measure in measures.items():
            runs[name].append(measure())
    print(title)
    first_name, first = next(iter(runs.items()))
    for name, results in runs.items():
        line = f"  {name}: {spread([r.rate for r in results])} effects/s"
        line += f", {max(r.megabytes for r in results):.0f} MB"
        line += f", {spread([r.database_cpu_us for r in results])} µs of database CPU each"
        if results is not first:
            ratios = [ours.rate / theirs.rate for ours, theirs in zip(first, results, strict=True)]
            line += f"; {first_name} is {spread(ratios, 2)} times this"
        print(line, flush=True)


def run(rig, repeats, count):
    for path in ("instant", "100ms"):
        compare(
            f"Drain {count:,} keyed effects, provider {path}",
            repeats,
            Oncebox=lambda path=path: drain(rig, contenders.oncebox, path, count),
            PgQueuer=lambda path=path: drain(rig, contenders.pgqueuer, path, count),
        )
