"""Every batch, wait and thread has a bound, and one effect's trouble is its own."""

import re
import threading
import time
from itertools import islice

import pytest

from oncebox_core.effects import holds, queue
from oncebox_core.effects.jobs import BATCH_BYTES
from oncebox_dispatcher import attempts, dispatcher
from oncebox_service import backend
from tests.support.api import Api
from tests.support.box import PartThread
from tests.support.http_provider import act_then, answer
from tests.support.kinds import REFERENCE, http_kind, kind, ledger_lookup
from tests.support.proxies import Link
from tests.support.waiting import until

LARGE = {"text": "x" * 230_000}


@pytest.mark.parametrize("is_size_stored", [True, False])
def test_batches_calls_and_pages_are_bounded_in_bytes(box, provider, api, is_size_stored):
    box.apply(charge=http_kind())
    for n in range(50):
        box.record(key=n, payload=LARGE)
    if not is_size_stored:
        box.sql("UPDATE oncebox.effect SET bytes = NULL")
    batch = box.outbox.database.run(queue.lock_due, "charge", 1, ["proposed"], 50)
    assert len(batch) == BATCH_BYTES // 230_000 + 1
    page = api.client("viewer").get("/v1/effects").json()
    assert (len(page["effects"]), page["has_more"]) == (18, True)
    provider.holding = True
    box.dispatch()
    until(lambda: provider.in_flight == 40)
    provider.holding = False
    assert (box.comes_to_rest(), provider.most_in_flight) == ({"done": 50}, 40)


def test_a_query_that_times_out_costs_only_its_own_effect(box, provider):
    sql = "select pg_sleep(case when :n <= 4 then 60 else 0 end)::text"
    fact = {"sql": sql, "params": {"n": "{{ payload.n }}"}, "timeout": "1s"}
    box.apply(charge=http_kind(facts={"f": fact}))
    box.record_numbered("charge", 40)
    box.dispatch()
    until(lambda: box.counts() == {"done": 36, "waiting": 4}, box.counts)
    assert (provider.numbers(), "timeout" in box.get(1).reason) == (list(range(5, 41)), True)


def test_a_healthy_effect_overtakes_those_whose_fact_hangs(box, provider):
    provider.routes |= {"/hangs": act_then("hang"), "/fine": answer(acts=False)}
    fact = {"http": "${PROVIDER_URL}/{{ payload.?path.orValue('hangs') }}", "timeout": "10m"}
    box.apply(charge=http_kind(facts={"f": fact}, slots=20))
    box.record_numbered("charge", 600)
    healthy = box.record(payload={"path": "fine"})
    box.dispatch()
    assert box.reaches(healthy, "done").attempt == 1


def test_a_facts_database_that_freezes_holds_its_effects(box, provider, monkeypatch):
    with Link(box.url) as link:
        monkeypatch.setenv("FACTS", link.url)
        fact = {"sql": "select 1", "database": "${FACTS}", "timeout": "200ms"}
        box.apply(charge=http_kind(facts={"f": fact}))
        box.dispatch()
        box.settles(box.record(key=1))
        link.is_frozen = True
        effect = box.reaches(box.record(key=2), "waiting")
        assert "did not answer within" in effect.reason
        link.is_frozen = False
        assert box.settles(effect).state == "done"


def test_an_outbox_that_freezes_hangs_no_page_and_no_dispatcher(box, provider, monkeypatch):
    monkeypatch.setattr(attempts, "PATIENCE_SECONDS", 2)
    monkeypatch.setattr(backend, "_PATIENCE_SECONDS", 2)
    box.apply(charge=http_kind())
    with Link(box.url) as link:
        url = f"{link.url}?connect_timeout=2"
        running = PartThread(dispatcher.Dispatcher(url))
        client = Api(box, database_url=url).client("viewer")
        box.settles(box.record())
        link.is_frozen = True
        assert client.get("/v1/effects").status_code == 503
        until(lambda: not running._part.is_ready)
        running.stop()
        link.is_frozen = False


def test_threads_of_a_fact_that_hangs_are_bounded(box, provider, sdk):
    threads, release = set(), threading.Event()
    box.callback(release.set)
    sdk.fact = lambda params: threads.add(threading.get_ident()) or release.wait()
    box.apply(charge=http_kind(facts={"f": {"python": "sdk:fact", "timeout": "50ms"}}))
    box.record_numbered("charge", 200)
    box.drain()
    assert (len(threads), "32 earlier calls of sdk:fact hang" in box.get(200).reason) == (32, True)


def test_threads_are_reused(box, sdk):
    own, made = threading.local(), []

    def charge(payload, key):
        own.connection = getattr(own, "connection", None) or made.append(1) or 1

    sdk.charge = charge
    box.apply(charge=kind("upsert", python="sdk:charge"))
    box.record_numbered("charge", 300)
    box.drain()
    assert (box.counts(), len(made) <= 32) == ({"done": 300}, True)


def test_a_kind_whose_slots_hang_says_so(box, sdk):
    release = threading.Event()
    box.callback(release.set)
    sdk.charge = lambda payload, key: release.wait()
    box.apply(charge=kind("at_most_once", python="sdk:charge", timeout="50ms", slots=2))
    box.record_numbered("charge", 3)
    box.dispatch()
    until(lambda: "a call that hangs" in box.get(3).reason)
    assert "calls that hang fill the slots of charge" in box.cli("doctor").out
    release.set()
    until(lambda: box.counts() == {"done": 3})


def test_held_effects_are_looked_at_in_turn_and_all_go_once_the_cause_has(
    box, provider, monkeypatch
):
    monkeypatch.setattr(holds, "MOST_WOKEN", 100)
    box.apply(charge=http_kind(http={"headers": {"Key": "${LATER}"}}))
    box.record_numbered("charge", 1500)
    box.dispatch()
    until(lambda: box.counts() == {"waiting": 1500})
    assert box.value("SELECT max(due_at) - min(due_at) > '60s' FROM oncebox.effect")
    box.sql("UPDATE oncebox.effect SET due_at = due_at + '1h' WHERE id > 1")
    monkeypatch.setenv("LATER", "set")
    until(lambda: box.counts() == {"done": 1500}, box.counts)


def test_a_new_catalog_reaches_every_held_effect_in_batches(box, provider, monkeypatch):
    monkeypatch.setattr(holds, "MOST_WOKEN", 20)
    box.apply(pay=http_kind(), charge=http_kind(after=["pay"]))
    box.record_numbered("charge", 90)
    box.drain()
    box.sql("UPDATE oncebox.effect SET due_at = clock_timestamp() + '1h'")
    box.apply(pay=http_kind(), charge=http_kind())
    box.drain()
    assert box.counts() == {"done": 90}


def test_a_dependant_that_was_locked_when_its_predecessor_ended_is_woken_later(box, provider):
    box.apply(pay=http_kind(), mail=http_kind(after=["pay"]))
    mail = box.record("mail")
    box.dispatch()
    box.reaches(mail, "waiting")
    with box.connect() as connection:
        connection.execute("UPDATE oncebox.effect SET due_at = now() + '1h'")
        box.settles(box.record("pay"))
    box.reaches(mail, "done")


def answer_while_locked(box, provider, path):
    """The provider answers the question at `path` while another transaction has every effect locked."""
    until(lambda: any(each.target.startswith(path) for each in provider.requests))
    with box.connect() as connection:
        connection.execute("SELECT FROM oncebox.effect FOR NO KEY UPDATE")
        provider.holding = False
        time.sleep(1)  # The lock outlasts several tries to wake the effect.


def test_an_effect_that_was_locked_at_its_verdict_does_not_wait_out_a_lease(box, provider, mode):
    provider.routes["/fact"], provider.holding = answer(acts=False), True
    box.apply(charge=http_kind(facts={"f": {"http": "${PROVIDER_URL}/fact"}}))
    effect = box.record()
    box.dispatch(lease_seconds=3600)
    answer_while_locked(box, provider, "/fact")
    box.reaches(effect, "done")
    assert len(provider.effects) == 1


def test_an_effect_that_was_locked_at_its_finding_does_not_wait_out_a_lease(box, provider, mode):
    box.apply(charge=http_kind("at_most_once", REFERENCE, lookup=ledger_lookup(provider)))
    provider.then(act_then("reset"))
    provider.holding = True
    effect = box.record()
    box.dispatch(lease_seconds=3600)
    answer_while_locked(box, provider, "/search")
    box.reaches(effect, "done")
    assert len(provider.effects) == 1


def test_until_idle_waits_for_an_effect_that_was_locked_at_its_verdict(box, provider):
    provider.routes["/fact"], provider.holding = answer(acts=False), True
    box.apply(charge=http_kind(facts={"f": {"http": "${PROVIDER_URL}/fact"}}))
    box.record()
    draining = box.dispatch(until_idle=True)
    answer_while_locked(box, provider, "/fact")
    draining.finish()
    assert len(provider.effects) == 1


def test_a_dispatcher_that_stops_wakes_what_it_has_passed_over(box, provider, monkeypatch):
    provider.routes["/fact"], provider.holding = answer(acts=False), True
    box.apply(charge=http_kind(facts={"f": {"http": "${PROVIDER_URL}/fact"}}))
    box.record()
    monkeypatch.setattr(dispatcher, "_WAKE_SECONDS", 3600)
    first = box.dispatch(lease_seconds=3600)
    answer_while_locked(box, provider, "/fact")
    first.stop()
    box.drain()
    assert len(provider.effects) == 1


def test_a_long_line_writes_no_more_history_than_a_short_one(box, provider):
    box.apply(charge=http_kind(subject="one"))
    box.record_numbered("charge", 1200)
    box.dispatch()
    until(lambda: len(provider.effects) >= 20)
    box.cli("pause", "charge")
    assert [each.json["n"] for each in provider.effects[:20]] == list(range(1, 21))
    assert box.value("SELECT count(*) FROM oncebox.history WHERE event = 'held'") <= 1200
    box.cli("resume", "charge")
    assert int(box.get(1200).reason.split()[3].rstrip(",")) >= 20


def test_idle_kinds_take_no_thread_and_no_queue_of_their_own(box, provider, redis_server):
    box.apply(**{f"kind{n}": http_kind() for n in range(200)})
    threads = threading.active_count()
    box.dispatch(redis_url=redis_server.url)
    with redis_server.client.monitor() as monitor:
        commands = [each["command"] for each in islice(monitor.listen(), 100)]
    assert len(set(re.findall(r"due-\w+", " ".join(commands)))) == 1
    assert threading.active_count() - threads < 10


def test_facts_that_hang_one_after_another_leave_a_way_in_for_a_healthy_one(box, provider):
    facts = {"f": {"http": "${PROVIDER_URL}/{{ payload.path }}", "timeout": "1h"}}
    box.apply(charge=http_kind(facts=facts))
    provider.routes["/hang"] = act_then("hang")
    box.dispatch()
    for count in (1, 2):
        box.record(key=count, payload={"path": "hang"})
        until(lambda count=count: len(provider.requests) == count)
    assert box.settles(box.record(payload={"path": "well"})).state == "done"


@pytest.mark.parametrize("gate", [{}, {"policy": [{"name": "all", "then": "allow"}]}])
def test_a_batch_that_takes_long_to_render_is_stored_in_parts(box, provider, monkeypatch, gate):
    monkeypatch.setattr("oncebox_dispatcher.attempts.claim._RENDERING_SECONDS", -1)
    monkeypatch.setattr("oncebox_dispatcher.gate.batches._JUDGING_SECONDS", -1)
    box.apply(charge=http_kind(**gate))
    box.record_numbered("charge", 5)
    box.drain()
    transactions = "SELECT count(DISTINCT xmin::text) FROM oncebox.history WHERE event = %s"
    assert box.value(transactions, "allowed" if gate else "claimed") == 5
    assert provider.numbers() == [1, 2, 3, 4, 5]
