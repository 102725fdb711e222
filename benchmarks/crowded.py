"""Drain beside a million ended and a million scheduled effects, against an empty database."""

import itertools

from benchmarks import contenders, history
from benchmarks.drain import compare, drain, timed

MILLION = 1_000_000


def run(rig, repeats, count):
    with rig.database() as url:
        command = contenders.oncebox(rig, url, f"{rig.provider_url}/instant", 1)
        history.command(url, "dispatch", "--until-idle")
        history.multiply(url, 1, MILLION, "ENDED", days=30)
        later = history.record(url, "charge", "LATER", run_at="now() + interval '7 days'")
        history.multiply(url, later, MILLION, "LATER")
        history.settle_down(url)
        rounds = itertools.count()

        def crowded():
            contenders.record_backlog(url, count, f"ROUND{next(rounds)}")
            return timed(rig, url, command, count)

        compare(
            f"Drain {count:,} effects beside a million ended and a million scheduled",
            repeats,
            Crowded=crowded,
            Empty=lambda: drain(rig, contenders.oncebox, "instant", count),
        )
