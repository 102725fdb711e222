"""Five kill -9 under a provider that has no keys: what is sent twice, and what is not sent."""

import time

from benchmarks import contenders
from benchmarks.rig import running, spread, sql

COUNT, SLOTS, LEASE = 600, 20, 3


def oncebox(rig, url, target, count):
    """The header only labels the provider's ledger."""
    http = {"url": target, "headers": {"Idempotency-Key": "{{ key }}"}}
    command = contenders.oncebox(
        rig, url, target, count, repeat="at_most_once", slots=SLOTS, http=http
    )
    return [*command, "--lease", f"{LEASE}s", "--log-level", "error"]


def in_doubt(url, received):
    """Count the doubts. Any other effect that the provider lacks would have been lost."""
    keys = "SELECT coalesce(array_agg(idempotency_key), '{}') FROM oncebox.effects WHERE state"
    lost = set(sql(url, f"{keys} <> 'in_doubt'")) - set(received)
    assert not lost, f"neither sent nor in doubt: {sorted(lost)}"
    return len(sql(url, f"{keys} = 'in_doubt'"))


def measure(rig, contender):
    with rig.database() as url:
        command = contender(rig, url, f"{rig.provider_url}/100ms", COUNT)
        rig.clear_ledger()
        for kill in range(1, 6):
            with running(command, quiet=True) as worker:
                rig.await_requests(kill * 90, worker)
                worker.kill()
        with running(command, quiet=True) as worker:
            rig.await_requests(len(rig.ledger()) + 1, worker)
            seen = None
            while seen != (seen := len(rig.ledger())):
                time.sleep(LEASE * 3)
        keys = [key for *_, key in rig.ledger()]
        doubts = in_doubt(url, keys) if contender is oncebox else 0
        return len(keys) - len(set(keys)), COUNT - len(set(keys)), doubts


def run(rig, repeats, count):
    print(f"{COUNT} keyless calls of 100 ms, {SLOTS} at a time, through five kills")
    peers = {name: contenders.peer(name, SLOTS, LEASE) for name in contenders.PEERS}
    for name, contender in ({"Oncebox": oncebox} | peers).items():
        twice, never, doubts = map(
            spread, zip(*(measure(rig, contender) for _ in range(repeats)), strict=True)
        )
        print(f"  {name}: {twice} duplicates, {never} not sent, {doubts} in doubt", flush=True)
