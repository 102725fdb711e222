"""Races, kills and lost connections, with no dispatcher running."""

import multiprocessing
import os
import random
import time
from collections import Counter
from itertools import chain

import pytest

import oncebox
from oncebox.shared import claims
from tests.library.guards import callers
from tests.support.proxies import Link
from tests.support.waiting import until

FORKS = multiprocessing.get_context("forkserver")
KILLS = int(os.environ.get("GUARD_KILLS", "12"))


def test_twenty_deliveries_in_four_processes_run_it_once_and_all_get_its_result(box, provider):
    provider.holding = True
    with FORKS.Pool(4) as processes:
        racing = processes.starmap_async(
            callers.deliver, [(box.url, provider.url, ["M-1"] * 5)] * 4, 1
        )
        until(lambda: box.value("SELECT count(*) FROM oncebox.guarded_call") == 20)
        # The call outlasts its first lease, which its caller must have renewed.
        until(
            lambda: box.value("SELECT due_at > state_since + interval '3.5s' FROM oncebox.effect")
        )
        provider.holding = False
        assert racing.get(60) == [[{"id": 1}] * 5] * 4
    assert len(provider.requests) == 1


def test_killed_callers_run_nothing_twice_and_leave_every_effect_ended_or_in_doubt(box, provider):
    chance = random.Random(24)
    keys = [[f"M-{kill}-{n}" for n in range(3)] for kill in range(KILLS)]
    for own in keys:
        die = chance.choice(["before", "after", None])
        caller = FORKS.Process(target=callers.deliver, args=(box.url, provider.url, own, die))
        caller.start()
        if die is None:
            while not box.value(
                "SELECT count(*) FROM oncebox.intent WHERE event_key = ANY (%s)", own
            ):
                pass
            time.sleep(chance.uniform(0, 0.01))
            caller.kill()
        caller.join()
    keys.append(["M-spared"])  # Every kill may have come before a call had ended.
    with FORKS.Pool(1) as process:
        answers = process.apply(callers.deliver, (box.url, provider.url, [*chain(*keys)]))

    paid = Counter(each.json["order_id"] for each in provider.effects)
    assert set(paid.values()) == {1}
    assert box.counts().keys() == {"done", "in_doubt"}
    for key, answer in zip([*chain(*keys)], answers, strict=True):
        assert key in paid if isinstance(answer, dict) else "may or may not have happened" in answer


def test_any_guarded_call_notices_a_dead_caller_and_so_does_a_dispatcher(
    box, provider, store, deliver
):
    for key, notice in (
        ("M-1", lambda: deliver("M-9", (oncebox.guard(store.refund), "A", 1))),
        ("M-2", box.drain),
    ):
        caller = FORKS.Process(target=callers.deliver, args=(box.url, provider.url, [key], "after"))
        caller.start()
        caller.join()
        box.sql("UPDATE oncebox.effect SET due_at = now() WHERE state = 'running'")
        notice()
        assert "Its caller went silent" in box.outbox.get(kind="pay", key=key).reason


@pytest.fixture
def link(box, monkeypatch):
    monkeypatch.setattr(claims, "LEASE_SECONDS", 1.0)
    with Link(box.url) as link:
        yield link


def test_a_claim_whose_answer_is_lost_is_given_back(box, link, store, deliver):
    call, outbox = (oncebox.guard(store.refund), "A-1", 5), oncebox.Outbox(link.url)
    link.drop_ack(b"try_claim", b'"next":"run"')
    try:
        deliver("M-1", call, outbox=outbox)
    except oncebox.Unavailable:
        box.reaches(1, "ready")
    assert (deliver("M-1", call, outbox=outbox), store.paid, link.dropped) == ([{"id": 1}], [5], 1)


@pytest.mark.parametrize(("resolution", "is_flagged"), [(None, False), ("failed", True)])
def test_an_outage_in_mid_call_fails_nothing_and_the_outcome_is_stored_late(
    box, link, store, deliver, resolution, is_flagged
):
    @oncebox.guard
    def pay():
        link.cut(3600)
        return store.refund("A-1", 5)

    assert deliver("M-1", (pay,), outbox=oncebox.Outbox(link.url)) == [{"id": 1}]
    assert "may or may not" in deliver("M-1", (pay,))[0]
    if resolution:
        assert box.cli("resolve", 1, "--as", resolution).code == 0
    link.mend()
    assert box.reaches(1, "done").possible_duplicate is is_flagged
    assert (deliver("M-1", (pay,)), store.paid) == ([{"id": 1}], [5])
