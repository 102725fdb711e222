import os
import re
import signal

import psutil

from oncebox_service.postgres import free_port
from tests.support.box import Box, with_url
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.scraping import metric, probe
from tests.support.waiting import until


def workers(pool):
    return [int(pid) for pid in re.findall(r'"pid": (\d+), "event": "worker started"', pool.log)]


def database_ports(pid):
    return {each.laddr.port for each in psutil.Process(pid).net_connections() if each.raddr}


def test_a_pool_replaces_a_worker_and_its_metrics_add_up(box, provider, redis_server):
    box.apply(charge=http_kind("at_most_once", slots=3), later=http_kind())
    box.cli("pause", "later")
    box.record_numbered("later", 7)
    port = free_port()
    box.spawn("relay", "--redis-url", redis_server.url)
    pool = box.spawn_dispatcher(
        "--processes", 2, "--metrics-port", port, ONCEBOX_REDIS_URL=redis_server.url
    )
    until(lambda: probe(port, "/readyz") == 200, lambda: pool.log)
    first, second = workers(pool)
    assert database_ports(first) and database_ports(first).isdisjoint(database_ports(second))

    def both_send(prefix, total):
        provider.holding = True
        for number in range(20):
            box.record(key=f"{prefix}{number}")
        until(lambda: provider.in_flight == 6)
        provider.holding = False
        until(lambda: metric(port, "oncebox_attempts_total", outcome="confirmed") == total)

    both_send("a", 20)
    os.kill(first, signal.SIGKILL)
    until(lambda: len(workers(pool)) == 3)
    assert metric(port, "oncebox_attempts_total") == 20
    both_send("b", 40)
    assert metric(port, "oncebox_call_seconds_count") == 40
    assert metric(port, "oncebox_commit_to_done_seconds_count") == 40
    assert metric(port, "oncebox_tickets_taken_total") > 0
    assert metric(port, "oncebox_backlog") == 7

    provider.default = answer(delay=0.5)
    last = box.record(key="last")
    box.reaches(last, "running")
    assert pool.stop() == 0
    assert (box.get(last).state, len(provider.requests)) == ("done", 41)


def test_workers_settle_and_stop_when_their_supervisor_is_killed(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    provider.holding = True
    effect = box.record()
    pool = box.spawn_dispatcher("--processes", 2)
    until(lambda: provider.in_flight and pool.log.count("dispatcher started") == 2)
    pool.kill()
    until(lambda: pool.log.count("stopping once") == 2)
    provider.holding = False
    until(lambda: pool.log.count("dispatcher stopped") == 2)
    assert box.get(effect).state == "done"


def test_a_pool_that_cannot_start_says_why_and_ends(empty_url, tmp_path):
    with Box(empty_url, tmp_path) as box:
        pool = box.spawn("dispatch", "--processes", 2)
        assert pool.wait() == 1
        assert "Run `oncebox migrate`" in pool.log
        assert "Traceback" not in pool.log


def test_each_deployment_serves_only_its_kinds(box, provider):
    paying = http_kind(http={"headers": {"Authorization": "Bearer ${PAYMENT_SECRET}"}})
    box.apply(charge=paying, mail=http_kind())
    charge, mail = box.record(), box.record("mail")
    assert box.spawn("dispatch", "--except-kind", "charge", "--until-idle").wait() == 0
    assert (box.events(charge), box.get(mail).state) == (["recorded"], "done")
    other = box.record("mail", "other")
    payments = ["dispatch", "--kind", "charge", "--until-idle", "--processes", 2]
    assert box.spawn(*payments, PAYMENT_SECRET="sk_payments").wait() == 0
    assert (box.get(charge).state, box.events(other)) == ("done", ["recorded"])
    assert provider.effects[1].headers["authorization"] == "Bearer sk_payments"
    mistyped = box.spawn("dispatch", "--kind", "chrage")
    assert (mistyped.wait(), "Did you mean charge?" in mistyped.log) == (1, True)


def test_without_a_database_a_dispatcher_still_ends_when_it_should(box):
    down = {"ONCEBOX_DATABASE_URL": with_url(box.url, port=free_port())}
    pool = box.spawn("dispatch", "--processes", 2, "--until-idle", **down)
    assert box.spawn("dispatch", "--kind", "charge", **down).await_log("trying again").stop() == 0
    assert (pool.wait(), "The database failed" in pool.log, "Traceback" in pool.log) == (
        1,
        True,
        False,
    )


def test_a_repeated_sigterm_does_not_kill_a_dispatcher_that_is_stopping_properly(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    provider.holding = True
    effect = box.record()
    dispatcher = box.spawn_dispatcher(prefix=["env"])  # A forked one would skip Python's own exit.
    until(lambda: provider.in_flight)
    dispatcher.terminate()
    dispatcher.await_log("stopping once")
    provider.holding = False
    until(lambda: dispatcher.terminate() or dispatcher.poll() is not None)
    assert (dispatcher.returncode, box.get(effect).state) == (0, "done")
