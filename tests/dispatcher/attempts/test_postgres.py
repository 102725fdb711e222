import signal
import time

import httpx
import psycopg
import pytest

from oncebox_core.effects import search
from oncebox_core.effects.search import Filter
from oncebox_service.postgres import free_port
from tests.support.box import Box
from tests.support.http_provider import answer
from tests.support.kinds import http_kind, kind
from tests.support.proxies import Link, pgbouncer
from tests.support.scraping import metric
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")


def test_a_lower_id_that_commits_late_runs_and_is_paged(box, provider):
    def page(cursor):
        return box.outbox.database.run(search.search, Filter(), 2, cursor)

    box.apply(charge=http_kind())
    box.dispatch()
    early = [box.record(key=n).id for n in range(2)]
    slow = box.connect()
    late = [box.outbox.record(slow, "charge", f"late-{n}", {}).id for n in range(3)]
    higher = box.record(key="higher")
    assert box.settles(higher).state == "done"
    current = page(None)
    seen = [effect.id for effect in current.effects]
    slow.commit()
    while current.has_more:
        current = page(current.cursor)
        seen += [effect.id for effect in current.effects]
    assert sorted(seen) == [*early, *late, higher.id]
    newest = box.record(key="newest")
    assert [effect.id for effect in page(current.cursor).effects] == [newest.id]
    assert box.comes_to_rest() == {"done": 7}


@pytest.mark.thorough
@pytest.mark.parametrize("mode_if_thorough", ["postgres"], indirect=True)
def test_20_000_effects_drain_beside_a_long_snapshot_and_metrics_show_it(box, provider):
    box.apply(charge=http_kind(slots=200))
    box.record_numbered("charge", 20_000)
    snapshot = box.connect()
    snapshot.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    snapshot.execute("SELECT 1")
    port = free_port()
    box.spawn_dispatcher("--metrics-port", port, lease="30s")
    until(lambda: len(provider.requests) >= 20_000, patience=200)
    assert box.comes_to_rest() == {"done": 20_000}
    assert provider.numbers() == list(range(1, 20_001))

    until(lambda: metric(port, "oncebox_attempts_total") == 20_000)
    assert metric(port, "oncebox_claim_seconds_count") >= 100
    until(lambda: metric(port, "oncebox_oldest_transaction_seconds") > 5)
    snapshot.close()
    until(lambda: metric(port, "oncebox_oldest_transaction_seconds") < 1)


def test_everything_works_through_pgbouncer(empty_url, provider, tmp_path):
    with pgbouncer(empty_url) as url, Box(url, tmp_path) as box:
        assert box.cli("migrate").code == 0
        box.sql("CREATE TABLE crm (id text PRIMARY KEY)")
        box.apply(
            charge=http_kind(slots=3), save=kind("upsert", sql={"table": "crm", "key_column": "id"})
        )
        dispatcher = box.spawn_dispatcher(lease="30s")
        raw = box.connect()
        for number in range(30):
            box.record("save", number)
            box.outbox.record(raw, "charge", number, {"n": number})
            raw.commit()
        assert box.comes_to_rest() == {"done": 60}
        assert provider.numbers() == list(range(30))
        assert dispatcher.stop() == 0
        assert "database error" not in dispatcher.log


@pytest.mark.parametrize(
    "how",
    [pytest.param(signal.SIGINT, marks=pytest.mark.thorough), signal.SIGQUIT],
    ids=["restart", "crash"],
)
def test_dispatchers_ride_out_a_restart(own_cluster, provider, tmp_path, how):
    provider.default = answer(delay=0.02)
    port = free_port()
    with Box(own_cluster.url, tmp_path) as box:
        box.apply(charge=http_kind("at_most_once"))
        # The server may forget commits like these. A claim must not be one of them.
        box.sql("ALTER DATABASE postgres SET synchronous_commit = off")
        box.record_numbered("charge", 300)
        box.sql("CHECKPOINT")
        dispatcher = box.spawn_dispatcher("--metrics-port", port, lease="60s")
        until(lambda: len(provider.effects) > 50)
        own_cluster.stop(how)
        dispatcher.await_log("database error")
        until(lambda: httpx.get(f"http://127.0.0.1:{port}/readyz").status_code == 503)
        assert httpx.get(f"http://127.0.0.1:{port}/healthz").status_code == 200
        own_cluster.start()
        assert box.comes_to_rest() == {"done": 300}
        assert provider.numbers() == list(range(1, 301))


def test_nothing_is_sent_while_connections_are_read_only(own_cluster, provider, tmp_path):
    with Box(own_cluster.url, tmp_path) as box:
        box.apply(charge=http_kind("at_most_once"))
        admin = box.connect(autocommit=True)
        admin.execute("SET default_transaction_read_only = off")
        dispatcher = box.spawn_dispatcher(lease="30s")
        box.settles(box.record(payload={"n": 0}))

        admin.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        admin.execute("SELECT pg_reload_conf()")
        dispatcher.await_log("read-only")
        admin.execute("""SELECT oncebox.record('charge', 'K', '{"n": 1}')""")
        dispatcher.await_log('"step": "claim"')
        time.sleep(0.5)
        assert provider.numbers() == [0]

        # Only new connections can write, as after a failover.
        admin.execute("ALTER DATABASE postgres SET default_transaction_read_only = off")
        assert box.comes_to_rest() == {"done": 2}
        assert provider.numbers() == [0, 1]


def test_a_callers_open_duplicate_holds_nothing_up(box, provider):
    box.apply(charge=http_kind())
    effect = box.record()
    open_transaction = box.connect()
    again = box.outbox.record(open_transaction, "charge", "ORD-1", {"amount": 5}, run={"id": "r"})
    box.drain()
    assert (again.outcome, box.get(effect).state) == ("duplicate", "done")


def test_a_locked_row_stalls_no_other_settlement(box, provider):
    box.apply(charge=http_kind())
    provider.holding = True
    box.record_numbered("charge", 10)
    box.dispatch()
    until(lambda: provider.in_flight == 10)
    locker = box.connect()
    locker.execute("SELECT FROM oncebox.effect WHERE id = 3 FOR UPDATE")
    provider.holding = False
    until(lambda: box.counts() == {"done": 9, "running": 1})
    locker.commit()
    assert box.comes_to_rest() == {"done": 10}


def test_no_transaction_is_open_during_a_call(box, provider):
    box.apply(charge=http_kind())
    provider.holding = True
    box.record()
    box.spawn_dispatcher(lease="30s")
    until(lambda: provider.in_flight)
    since = box.value("SELECT now()")
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND xact_start < %s"
    until(lambda: box.value(query, since) == 0)
    assert provider.in_flight == 1


@pytest.mark.parametrize(
    ("marker", "events"),
    [
        (b'"claimed"', ["recorded", "claimed", "not_sent", "claimed", "confirmed"]),
        (b'"confirmed"', ["recorded", "claimed", "confirmed"]),
    ],
)
def test_a_lost_commit_acknowledgement_causes_neither_doubt_nor_repeat(
    box, provider, marker, events
):
    box.apply(charge=http_kind("at_most_once"))
    effect = box.record()
    with Link(box.url).drop_ack(marker) as proxy:
        dispatcher = box.spawn_dispatcher(lease="60s", ONCEBOX_DATABASE_URL=proxy.url)
        box.settles(effect)
        assert dispatcher.stop() == 0
    assert (proxy.dropped, box.events(effect), len(provider.requests)) == (True, events, 1)
