"""Each way in which work once grew faster than its cause, at its size and at a tenth of it."""

import json
import time
from contextlib import ExitStack, contextmanager
from statistics import median

import psutil
import redis

from benchmarks import history
from benchmarks.contenders import KEYED
from benchmarks.rig import ONCEBOX, peak_megabytes, running, sql
from oncebox.shared.database import Database, connect
from oncebox.shared.transactions import guard_transaction
from oncebox_core import gate, undo
from oncebox_core.catalog import Budget
from oncebox_core.interventions import Order
from oncebox_service.postgres import free_port

CAP_MEGABYTES = 512
IDLE_SECONDS = 20
COMMITS = "SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()"


class Stage:
    """One database, with the measures of whatever dispatcher runs on it."""

    def __init__(self, rig, url):
        self.rig, self.url, self.worker = rig, url, None

    def kind(self, path="instant", **keys):
        http = {"url": f"{self.rig.provider_url}/{path}", "json": {}}
        return {"schema": {"type": "object"}, "repeat": KEYED, "http": http} | keys

    def record(self, kind, count, key="'K-' || n", payload="jsonb_build_object('n', n)"):
        each = f"oncebox.record('{kind}', {key}, {payload})"
        return f"SELECT count(*) FROM generate_series(1, {count}) n, {each};"

    def until(self, query):
        while not sql(self.url, query):
            assert self.worker.poll() is None, "the dispatcher has died"
            assert peak_megabytes(self.worker) < CAP_MEGABYTES, "the dispatcher is past its cap"
            time.sleep(0.1)

    def until_none(self, *states):
        listed = ", ".join(f"'{state}'" for state in states)
        self.until(
            f"""SELECT NOT EXISTS (SELECT FROM oncebox.kind k, LATERAL (SELECT FROM oncebox.effect
                WHERE kind = k.name AND state IN ({listed}) AND finished_at IS NULL LIMIT 1) e)"""
        )

    @contextmanager
    def dispatching(self, *flags):
        self.rig.clear_ledger()
        command = [*ONCEBOX, "dispatch", "--database-url", self.url, *flags]
        with running(command, quiet=True) as self.worker:
            self.until("SELECT count(*) FROM oncebox.dispatcher")
            yield

    def cpu_seconds(self):
        return (
            sum(psutil.Process(self.worker.pid).cpu_times()[:2]) + self.rig.database_cpu_seconds()
        )

    def drain(self, statements):
        """From the commit of these records until all have ended."""
        with self.dispatching():
            sql(self.url, statements)
            began = time.monotonic()
            self.until_none("proposed", "waiting", "ready", "running")
            return {
                "s": time.monotonic() - began,
                "MB": peak_megabytes(self.worker),
            }

    def idle_cost(self):
        """Sealing and counting are let finish first, and so is PostgreSQL's own vacuum."""
        history.settle_down(self.url)
        time.sleep(12)  # What follows the history does so in two rounds, five seconds apart.
        commits, cpu = sql(self.url, COMMITS), self.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        return {
            "idle CPU ms/s": (self.cpu_seconds() - cpu) / IDLE_SECONDS * 1000,
            "idle transactions/s": (sql(self.url, COMMITS) - commits) / IDLE_SECONDS,
            "MB": peak_megabytes(self.worker),
        }

    def seconds_to_send(self, kind, payload="'{}'"):
        began = time.monotonic()
        effect = sql(self.url, f"SELECT id FROM oncebox.record('{kind}', 'one', {payload})")
        self.until(f"SELECT state = 'done' FROM oncebox.effect WHERE id = {effect}")
        return time.monotonic() - began


def large_payloads(stage, count):
    """Payloads of 230 KiB, with 12,000 objects each, pass one check"""
    check = {"that": "size(payload.lines) > 0", "else": "It is empty."}
    stage.rig.outbox(
        stage.url, order=stage.kind(checks=[check], http={"url": f"{stage.rig.provider_url}/100ms"})
    )
    lines = json.dumps({"lines": [{"a": n, "b": "x"} for n in range(12_000)]})
    return stage.drain(stage.record("order", count, payload=f"'{lines}'"))


def one_event(stage, count):
    """Pairs of effects in one event, each `after` its own predecessor by `one_per`"""
    kinds = {"pay": stage.kind(one_per=["n"]), "mail": stage.kind(one_per=["n"], after=["pay"])}
    stage.rig.outbox(stage.url, **kinds)
    return stage.drain("".join(stage.record(kind, count, key="'E'") for kind in kinds))


def one_subject(stage, count):
    """Effects on one subject join their line, and then 200 are sent"""
    stage.rig.outbox(stage.url, charge=stage.kind(subject="one"))
    with stage.dispatching():
        sql(stage.url, stage.record("charge", count))
        began = time.monotonic()
        stage.until_none("proposed")
        lined_up, sent = time.monotonic(), len(stage.rig.ledger())
        stage.rig.await_requests(sent + 200, stage.worker)
        return {
            "s to line up": lined_up - began,
            "ms for each send": (time.monotonic() - lined_up) / 200 * 1000,
            "history rows": sql(stage.url, "SELECT count(*) FROM oncebox.history"),
            "MB": peak_megabytes(stage.worker),
        }


def held_effects(stage, count):
    """Effects are held for a missing variable, under a statement_timeout of 1s"""
    lacking = stage.kind(http={"url": "${NOT_SET}"})
    stage.rig.outbox(stage.url, charge=lacking, mail=stage.kind())
    sql(stage.url, stage.record("charge", count), "VACUUM ANALYZE")
    with stage.dispatching("--database-url", f"{stage.url}?options=-c%20statement_timeout%3D1s"):
        began = time.monotonic()
        stage.until_none("proposed")
        holding = time.monotonic() - began
    with stage.dispatching("--database-url", f"{stage.url}?options=-c%20statement_timeout%3D1s"):
        other = stage.seconds_to_send("mail")
        return {
            "s to hold": holding,
            "s for another kind after a restart": other,
        } | stage.idle_cost()


def hanging_facts(stage, count):
    """Effects whose HTTP fact hangs are held, and a healthy one follows"""
    facts = {"f": {"http": f"{stage.rig.provider_url}/{{{{ payload.path }}}}"}}
    stage.rig.outbox(stage.url, charge=stage.kind(facts=facts))
    with stage.dispatching():
        sql(stage.url, stage.record("charge", count, payload="""'{"path": "hanging"}'"""))
        stage.until_none("proposed")
        time.sleep(3)
        seconds = stage.seconds_to_send("charge", """'{"path": "instant"}'""")
        return {"s until it is sent": seconds, "MB": peak_megabytes(stage.worker)}


def many_kinds(stage, count):
    """Kinds have nothing to do, with Redis"""
    stage.rig.outbox(stage.url, **{f"kind{n}": stage.kind() for n in range(count)})
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    with ExitStack() as stack:
        stack.enter_context(
            running(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""])
        )
        stack.enter_context(
            running(
                [*ONCEBOX, "relay", "--database-url", stage.url, "--redis-url", url], quiet=True
            )
        )
        began = time.monotonic()
        stack.enter_context(stage.dispatching("--redis-url", url))
        stage.seconds_to_send("kind0")
        figures = {"s to start and send": time.monotonic() - began}
        client, began = redis.Redis.from_url(url), time.monotonic()
        before = client.info("stats")["total_commands_processed"]
        figures |= stage.idle_cost()
        commands = client.info("stats")["total_commands_processed"] - before
        threads = psutil.Process(stage.worker.pid).num_threads()
        return figures | {
            "Redis commands/s": commands / (time.monotonic() - began),
            "threads": threads,
        }


def waiting_undos(stage, count):
    """Undos wait on effects in doubt"""
    stage.rig.outbox(stage.url, charge=stage.kind("broken", repeat="at_most_once", breaker=False))
    with stage.dispatching():
        sql(stage.url, stage.record("charge", count))
        stage.until_none("proposed", "running")
        database = Database(connect(stage.url))
        for number in range(1, count + 1):
            database.run(undo.undo_event, f"K-{number}", Order("benchmark"))
        database.engine.dispose()
        return stage.idle_cost()


def budget_shares(stage, count):
    """A budget's period has this many shares"""
    budget = {"name": "daily", "limit": 10**9, "period": "1d"}
    stage.rig.outbox(stage.url, charge=stage.kind("instant", budgets=[budget]))
    share = gate.Share(Budget(**budget), "", 1, 10**9)
    sql(
        stage.url,
        f"""INSERT INTO oncebox.spending (effect_id, budget, scope, at, amount)
            SELECT -n, 'daily', '', now() - interval '1d' * n / {count}, 1
            FROM generate_series(1, {count}) n""",
    )
    database = Database(connect(stage.url))

    def milliseconds():
        began = time.perf_counter()
        with database.transaction() as tx:  # These are the gate's own steps.
            guard_transaction(tx, 30)
            gate.read_ledger(tx, [share], [], lock=True)
        return (time.perf_counter() - began) * 1000

    first = milliseconds()
    sql(stage.url, "VACUUM ANALYZE")
    figures = {
        "ms for the first check": first,
        "ms a check": median(milliseconds() for _ in range(50)),
    }
    database.engine.dispose()
    return figures


SIZES = {
    budget_shares: 2_000_000,
    large_payloads: 200,
    hanging_facts: 600,
    held_effects: 200_000,
    one_subject: 50_000,
    one_event: 3000,
    many_kinds: 1000,
    waiting_undos: 300,
}


def run(rig, repeats, count):
    """Each is run once, since the sizes are far enough apart to show a trend."""
    for case, size in SIZES.items():
        figures = []
        for each in (size // 10, size):
            with rig.database() as url:
                figures.append(case(Stage(rig, url), each))
        print(f"{case.__doc__}: {size // 10:,} and {size:,}")
        for name, small in figures[0].items():
            large = figures[1][name]
            print(f"  {name}: {small:,.1f} and {large:,.1f}; ratio {large / small:.2f}", flush=True)
