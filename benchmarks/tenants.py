"""What one tenant's backlog and outage cost another, and what many tenants cost. In both dispatch modes."""

import random
import selectors
import socket
import statistics
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil

import oncebox
from benchmarks.contenders import PAYLOAD, charge_kind
from benchmarks.drain import compare, timed
from benchmarks.latency import SAMPLES, WARM_UP, answer_one
from benchmarks.peers import payload
from benchmarks.rig import ONCEBOX, running, spread, sql
from oncebox_service.postgres import free_port

BACKLOG, MANY = 100_000, 10_000
ACCOUNT = {
    "sql": "select url, token from accounts where tenant = :tenant",
    "params": {"tenant": "{{ tenant }}"},
    "secret": ["token"],
    "hosts": ["127.0.0.1"],
}
CONNECTED = {
    "url": "{{ connection.url }}",
    "headers": {"Authorization": "Bearer {{ connection.token }}"},
}


def open_outbox(rig, url, accounts, *, connected=True):
    """`accounts` is a query for each tenant's name and URL."""
    keys = {"connection": "account", "http": CONNECTED} if connected else {}
    kind = charge_kind(f"{rig.provider_url}/instant", per_tenant=True, **keys)
    rig.outbox(url, connections={"account": ACCOUNT}, charge=kind)
    sql(
        url,
        f"CREATE TABLE accounts AS SELECT *, md5(tenant) AS token FROM ({accounts}) a (tenant, url)",
        "CREATE INDEX ON accounts (tenant)",
    )


def record(url, count, tenant):
    sql(
        url,
        f"""SELECT count(*) FROM generate_series(1, {count}) n,
            oncebox.record('charge', 'ORD-' || n, {PAYLOAD}, tenant => {tenant})""",
    )


def dispatcher(url, redis):
    return [*ONCEBOX, "dispatch", "--database-url", url, "--log-level", "error", *redis]


@contextmanager
def relay(url, redis):
    with ExitStack() as stack:
        if redis:
            stack.enter_context(
                running([*ONCEBOX, "relay", "--database-url", url, "--log-level", "error", *redis])
            )
        yield


def quiet_milliseconds(rig, redis):
    """The quiet tenant's median, first alone and then beside the other two."""
    with (
        rig.database() as url,
        socket.create_server(("127.0.0.1", 0)) as listener,
        selectors.DefaultSelector() as selector,
    ):
        selector.register(listener, selectors.EVENT_READ)
        places = {"quiet": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        places |= {"busy": f"{rig.provider_url}/instant", "stuck": f"{rig.provider_url}/hanging"}
        open_outbox(rig, url, "VALUES " + ", ".join(map(str, places.items())))
        outbox = oncebox.Outbox(url)

        def median(prefix):
            taken = []
            with running(dispatcher(url, redis)), relay(url, redis):
                for number in range(WARM_UP + SAMPLES):
                    with outbox.engine.begin() as connection:
                        outbox.record(
                            connection,
                            "charge",
                            f"{prefix}-{number}",
                            payload(number),
                            tenant="quiet",
                        )
                        began = time.perf_counter()
                    taken.append((answer_one(selector, listener) - began) * 1000)
                    time.sleep(random.uniform(0.05, 0.15))
                left = sql(
                    url,
                    "SELECT count(*) FROM oncebox.effect WHERE tenant = 'busy' AND state = 'proposed'",
                )
                # The calls that hang would keep the dispatcher from stopping until they timed out.
                for each in psutil.Process().children():
                    if "dispatch" in each.cmdline():
                        each.kill()
            return statistics.median(taken[WARM_UP:]), left

        alone, _ = median("alone")
        record(url, BACKLOG, "'busy'")
        record(url, 2000, "'stuck'")
        sql(url, "VACUUM ANALYZE", "CHECKPOINT")
        crowded, left = median("crowded")
        assert 0 < left < BACKLOG, "the backlog did not last, or did not move"
        outbox.engine.dispose()
    return alone, crowded


def drain_tenants(rig, redis, tenants, *, connected):
    with rig.database() as url:
        accounts = (
            f"SELECT 't' || n, '{rig.provider_url}/instant' FROM generate_series(0, {MANY}) n"
        )
        open_outbox(rig, url, accounts, connected=connected)
        record(url, 2 * MANY, f"'t' || n % {tenants}")
        return timed(
            rig, url, dispatcher(url, redis), 2 * MANY, beside=lambda url: relay(url, redis)
        )


def idle_milliseconds(rig, tenants):
    """CPU of the dispatcher and the database for each second, with an effect scheduled for each tenant."""
    with rig.database() as url:
        open_outbox(rig, url, "VALUES ('', '')")
        sql(
            url,
            f"""SELECT count(*) FROM generate_series(1, {MANY}) n, oncebox.record(
                    'charge', 'ORD-' || n, {PAYLOAD}, NULL, now() + '1d', 't' || n % {tenants})""",
            "VACUUM ANALYZE",
        )
        with running(dispatcher(url, [])) as process:
            time.sleep(1)
            while not sql(url, f"SELECT max(upto) >= {MANY} FROM oncebox.seal"):
                time.sleep(0.5)
            own = psutil.Process(process.pid)
            before = sum(own.cpu_times()[:2]) + rig.database_cpu_seconds()
            time.sleep(10)
            return (sum(own.cpu_times()[:2]) + rig.database_cpu_seconds() - before) * 100


def run(rig, repeats, count):
    for sender, hanging in (("http", 50), ("python", 5), ("python", 50)):
        waits = spread([longest_wait(rig, sender, hanging) for _ in range(repeats)], 2)
        print(f"A healthy tenant's longest wait, beside {hanging} that hang in {sender}: {waits} s")
    port = free_port()
    with running(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]):
        for mode, redis in (
            ("PostgreSQL", []),
            ("Dramatiq", ["--redis-url", f"redis://127.0.0.1:{port}"]),
        ):
            measure(rig, mode, redis, repeats)
    one, many = (idle_milliseconds(rig, tenants) for tenants in (1, MANY))
    print(f"Idle: {one:.0f} ms of CPU a second with one tenant, and {many:.0f} with {MANY:,}")


def measure(rig, mode, redis, repeats):
    runs = [quiet_milliseconds(rig, redis) for _ in range(repeats)]
    alone, crowded = zip(*runs, strict=True)
    print(
        f"A quiet tenant in {mode} mode: {spread(alone, 1)} ms alone, {spread(crowded, 1)} ms beside the others"
    )
    print(f"  That is {spread([b / a for a, b in runs], 2)} times as long", flush=True)
    for connected in (False, True):
        compare(
            f"Drain {2 * MANY:,} effects in {mode} mode, {'with' if connected else 'without'} a SQL connection",
            repeats,
            Many=partial(drain_tenants, rig, redis, MANY, connected=connected),
            One=partial(drain_tenants, rig, redis, 1, connected=connected),
        )


def longest_wait(rig, sender, hanging):
    """Of a healthy tenant that records an effect every 0.25 s, from the others' first hang on."""
    with rig.database() as url:
        kind = charge_kind(rig.provider_url, per_tenant=True, repeat="at_most_once", timeout="10s")
        del kind["slots"], kind["http"]
        target = f"{rig.provider_url}/{{{{ tenant == 'quiet' ? 'instant' : 'hanging' }}}}"
        senders = {"http": {"url": target}, "python": "benchmarks.tools:hang_for_others"}
        rig.outbox(url, charge=kind | {sender: senders[sender]})
        outbox = oncebox.Outbox(url)
        with running(dispatcher(url, []), quiet=True) as process:
            outbox.wait(outbox.commit(oncebox.Intent("charge", payload(0), "0", tenant="quiet")))
            record(url, 40 * hanging, f"'stuck-' || n % {hanging}")
            for number in range(1, 141):
                outbox.commit(
                    oncebox.Intent("charge", payload(number), str(number), tenant="quiet")
                )
                time.sleep(0.25)
            waits = """SELECT max(coalesce(finished_at, now()) - created_at)
                       FROM oncebox.effect e JOIN oncebox.intent USING (id) WHERE e.tenant = 'quiet'"""
            longest = sql(url, waits).total_seconds()
            process.kill()
        outbox.engine.dispose()
    return longest
