import json
import signal

import pytest

from oncebox_core.effects.queue import Workload
from oncebox_dispatcher import dispatcher, relay, telemetry
from oncebox_dispatcher.relay import Relay
from oncebox_service.postgres import free_port
from tests.support.box import PartThread
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.scraping import metric, probe
from tests.support.waiting import until


@pytest.fixture
def only_tickets(monkeypatch):
    """No slow poll comes to the rescue."""
    monkeypatch.setattr(dispatcher, "SLOW_POLL_SECONDS", 3600)


def start_relay(box, redis_server):
    relay = Relay(box.url, redis_server.url)
    box.callback(PartThread(relay).stop)
    return relay


def counted(counter):
    return sum(s.value for s in counter.collect()[0].samples if s.name.endswith("_total"))


def test_work_waits_for_its_ticket_also_after_redis_restarts_empty(
    box, provider, redis_server, only_tickets
):
    box.apply(charge=http_kind("at_most_once"))
    first = box.record(key=0)
    box.dispatch(redis_url=redis_server.url)
    box.reaches(first, "done")
    second = box.record(key=1)
    until(lambda: box.value("SELECT now() - max(created_at) > '0.5s' FROM oncebox.effects"))
    assert box.get(second).state == "proposed"
    start_relay(box, redis_server)
    box.reaches(second, "done")

    provider.default = answer(delay=0.02)
    box.record_numbered("charge", 200)
    until(lambda: len(provider.effects) > 50)
    redis_server.kill()
    redis_server.start()
    assert box.comes_to_rest() == {"done": 202}
    box.reaches(box.record(key=2), "done")
    assert len(provider.requests) == 203


def test_a_ticket_that_arrives_many_times_sends_once(box, provider, redis_server, only_tickets):
    box.apply(charge=http_kind("at_most_once"))
    first = box.record(key=0)
    for _ in range(2):
        box.dispatch(redis_url=redis_server.url)
    box.reaches(first, "done")
    provider.holding = True
    effect, sender = box.record(key=1), relay.open_broker(redis_server.client)
    queue = box.value("SELECT DISTINCT queue FROM oncebox.dispatcher")
    before = counted(telemetry.MESSAGES_TAKEN)
    until(
        lambda: (
            relay.send(sender, queue, ["charge"]) or counted(telemetry.MESSAGES_TAKEN) > before + 30
        )
    )
    box.reaches(effect, "running")
    provider.holding = False
    box.reaches(effect, "done")
    assert len(provider.requests) == 2


def test_two_relays_keep_tickets_bounded_and_send_none_for_work_that_cannot_run(
    box, provider, redis_server
):
    box.apply(
        charge=http_kind("at_most_once"), paused=http_kind(), doubted=http_kind("at_most_once")
    )
    provider.then(answer(500))
    box.record("doubted")
    box.drain()
    box.cli("pause", "paused")
    box.record("paused")
    box.record_numbered("charge", 100)
    for _ in range(2):
        start_relay(box, redis_server)
    stats = redis_server.client.info
    until(lambda: stats("commandstats").get("cmdstat_ping", {}).get("calls", 0) > 8)
    assert redis_server.client.keys("oncebox:due*") == []  # No dispatcher is there to take any.
    box.sql(
        "INSERT INTO oncebox.dispatcher (name, kinds, seen_at, queue) VALUES ('deaf', %s, now(), 'due')",
        ["charge", "paused", "doubted"],
    )
    until(lambda: redis_server.client.llen("oncebox:due") >= 2)
    messages = redis_server.client.hvals("oncebox:due.msgs")
    assert {str(json.loads(each)["args"]) for each in messages} == {"[['charge']]"}
    box.dispatch(redis_url=redis_server.url)
    until(lambda: box.counts() == {"done": 100, "in_doubt": 1, "proposed": 1}, box.counts)
    assert len(provider.requests) == 101


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_slow_poll_carries_on_while_redis_is_down(box, provider, redis_server, how):
    box.apply(charge=http_kind("at_most_once"))
    port = free_port()
    relay = box.spawn("relay", "--redis-url", redis_server.url, "--metrics-port", port)
    dispatcher = box.spawn_dispatcher("--redis-url", redis_server.url)
    relay.await_log("relay started")
    redis_server.process.send_signal(how)
    until(lambda: probe(port, "/readyz") == 503)
    box.reaches(box.record(), "done")
    assert probe(port, "/healthz") == 200
    assert metric(port, "oncebox_dispatchers", kind="charge") == 1
    dispatcher.await_log("Redis error")
    assert (dispatcher.stop(), relay.stop(), len(provider.requests)) == (0, 0, 1)
    for log in (dispatcher.log, relay.log):
        assert redis_server.PASSWORD not in log
        assert all(line.startswith("{") for line in log.splitlines()), log


@pytest.mark.parametrize("url", ["localhost:6379", "redis://:se/cret@h", "redis://:secret@h?no=1"])
def test_a_bad_redis_url_names_the_fix_and_keeps_its_password(box, url):
    for command in ("relay", "dispatch"):
        ran = box.cli(command, "--redis-url", url)
        assert (ran.code, "must look like redis://" in ran.err, "cret" in ran.err) == (
            1,
            True,
            False,
        )


def test_a_relay_without_redis_says_so(box):
    assert "Set ONCEBOX_REDIS_URL" in box.cli("relay").err


def test_a_backlog_is_told_of_now_and_then_however_often_the_relay_looks(
    box, redis_server, monkeypatch
):
    relay, backlog = Relay(box.url, redis_server.url), Workload("charge", 1, {"ready": -5})
    monkeypatch.setattr("oncebox_dispatcher.relay._REMINDER_SECONDS", 3600)
    relay._live = [None] * 3
    assert [relay._dispatchers_wanted(backlog) for _ in range(3)] == [3, 0, 0]
    fresh = (Workload("charge", 1, {"ready": due}) for due in (-0.01, 1))
    assert list(map(relay._dispatchers_wanted, fresh)) == [1, 0]
