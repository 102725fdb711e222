"""The console's pages, and a scrape, over a million effects and over a thousand."""

import re
import statistics
import time
from contextlib import ExitStack

import httpx

from benchmarks import history
from benchmarks.api import await_port
from benchmarks.contenders import charge_kind
from benchmarks.rig import ONCEBOX, peak_megabytes, running, spread, sql
from oncebox_service.postgres import free_port

PAGES = {
    "Overview": "/",
    "Overview of 7 days": "/?period=7d",
    "Approvals": "/approvals",
    "In doubt": "/doubts",
    "Search: everything": "/effects",
    "Search: a key": "/effects?key=ORD-500",
    "Search: a run": "/effects?run=run-RUN-50",
    "Search: a rare kind": "/effects?kind=order",
    "Search: a rare state": "/effects?state=failed",
    "Search: a common kind and state": "/effects?kind=charge&state=done",
    "Search: a rare kind, a common state": "/effects?kind=order&state=done",
    "Search: two weeks ago": "/effects?since=20d&until=14d",
    "An effect": "/effects/2",
    "An event": "/event?key=ORD-500",
    "A run": "/run?id=run-RUN-50",
    "Bulk retry": "/bulk/retry?kind=refused",
    "A scrape": "/metrics",
    "Search: a bound value": "/effects?about=CUST-500",
    "Search: a provider's id": "/effects?about=ch_500",
    "Search: what has failed": "/effects?need=failed",
    "Search: a value in the payload": "/effects?value=CUST-5",
}


def serve(rig, stack, total):
    """Both have 60 each of approvals, doubts and failures. The rest are done, over 30 days."""
    url, target = stack.enter_context(rig.database()), rig.provider_url
    rig.outbox(
        url,
        charge=charge_kind(f"{target}/instant", bound=["customer_id"]),
        order=charge_kind(f"{target}/instant", policy=[]),
        doubted=charge_kind(f"{target}/broken", repeat="at_most_once"),
        refused=charge_kind(f"{target}/missing"),
    )
    done, *others = (
        history.record(url, kind, "FIRST") for kind in ("charge", "order", "doubted", "refused")
    )
    with_run = history.record(url, "charge", "RUN", """'{"id": "first", "cost": 0.04}'""")
    history.command(url, "dispatch", "--until-idle")
    for original in others:
        history.multiply(url, original, 59, "OLD")
    history.multiply(url, done, total - 282, "ORD", days=30)
    history.multiply(url, with_run, 100, "RUN")
    history.settle_down(url)
    with running([*ONCEBOX, "dispatch", "--log-level", "error"], ONCEBOX_DATABASE_URL=url):
        while sql(
            url, "SELECT upto < (SELECT max(id) FROM oncebox.history) FROM oncebox.term_cursor"
        ):
            time.sleep(0.5)
    sql(url, "VACUUM ANALYZE")
    ports = free_port(), free_port()
    flags = ["--port", str(ports[0]), "--metrics-port", str(ports[1]), "--log-level", "error"]
    server = stack.enter_context(running([*ONCEBOX, "serve", *flags], ONCEBOX_DATABASE_URL=url))
    token = history.command(url, "token", "create", "bench", "--role", "operator")
    await_port(ports[1])
    client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{ports[0]}", timeout=60))
    proof = re.search(r'name="proof" value="(\w+)"', client.get("/sign-in").text)[1]
    client.post("/sign-in", data={"proof": proof, "token": token})

    assert "ORD-500" in client.get(PAGES["Search: a provider's id"]).text
    began = time.perf_counter()
    with client.stream("GET", "/effects.csv") as download:
        assert sum(chunk.count(b"\n") for chunk in download.iter_bytes()) == total + 1
    print(
        f"Exporting {total:,} effects: {time.perf_counter() - began:.1f} s, and "
        f"{peak_megabytes(server):.0f} MB at most"
    )

    def milliseconds(path):
        address = f"http://127.0.0.1:{ports[1]}{path}" if path == "/metrics" else path
        began = time.perf_counter()
        client.get(address).raise_for_status()
        return (time.perf_counter() - began) * 1000

    return lambda path: statistics.median(milliseconds(path) for _ in range(5))


def run(rig, repeats, count):
    with ExitStack() as stack:
        small, large = (serve(rig, stack, total) for total in (1000, 1_000_000))
        print("Pages: milliseconds over a thousand effects, over a million, and the ratio")
        for name, path in PAGES.items():
            runs = [(small(path), large(path)) for _ in range(repeats)]
            few, many = (statistics.median(each) for each in zip(*runs, strict=True))
            print(
                f"  {name}: {few:.0f}, {many:.0f}, {spread([b / a for a, b in runs], 2)}",
                flush=True,
            )
