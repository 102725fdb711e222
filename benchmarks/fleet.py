"""One dispatcher as a Dramatiq worker, with a relay and Redis beside it, against one without."""

from benchmarks import contenders
from benchmarks.drain import compare, drain
from benchmarks.rig import ONCEBOX, running
from oncebox_service.postgres import free_port


def run(rig, repeats, count):
    port = free_port()
    redis = ["--redis-url", f"redis://127.0.0.1:{port}"]

    def worker(*arguments):
        return [*contenders.oncebox(*arguments), *redis]

    def relay(url):
        return running([*ONCEBOX, "relay", "--database-url", url, "--log-level", "error", *redis])

    with running(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]):
        compare(
            f"Drain {count:,} keyed effects in both modes",
            repeats,
            Dramatiq=lambda: drain(rig, worker, "instant", count, beside=relay),
            PostgreSQL=lambda: drain(rig, contenders.oncebox, "instant", count),
        )
