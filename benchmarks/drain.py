"""One process drains a backlog of keyed HTTP effects."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from benchmarks import contenders
from benchmarks.rig import peak_megabytes, running, spread, sql


@dataclass
class Drained:
    rate: float
    megabytes: float
    database_cpu_us: float


def drain(rig, contender, path, count, *, tls=False, **options):
    with rig.database() as url:
        target = f"{rig.tls_url if tls else rig.provider_url}/{path}"
        return timed(rig, url, contender(rig, url, target, count), count, **options)


def timed(rig, url, command, count, *, keyed=True, beside=nullcontext):
    """At the provider, from its first request to its last."""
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
            f"Drain {count:,} keyed effects, provider {path}; the slower peers get a tenth as many",
            repeats,
            Oncebox=partial(drain, rig, contenders.oncebox, path, count),
            **{
                name: partial(
                    drain,
                    rig,
                    contenders.peer(name),
                    path,
                    count if name == "PgQueuer" else count // 10,
                )
                for name in contenders.PEERS
            },
        )
