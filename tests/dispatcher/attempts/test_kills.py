"""600 effects at 100 ms a call and 20 slots, with five stops along the way."""

import signal
import subprocess

import pytest

from tests.support.box import COMMAND
from tests.support.http_provider import answer
from tests.support.kinds import KEYED, REFERENCE, http_kind, ledger_lookup
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")

ALL = list(range(1, 601))


def run_with_five_stops(box, provider, repeat, how, **keys):
    provider.default = answer(delay=0.1)
    box.apply(charge=http_kind(repeat, slots=20, breaker=True, **keys))
    box.record_numbered("charge", 600)
    for stop in range(1, 6):
        dispatcher = box.spawn_dispatcher(lease="3s")
        until(lambda goal=stop * 90: len(provider.effects) >= goal and provider.in_flight)
        dispatcher.send_signal(how)
        assert dispatcher.wait() == (0 if how == signal.SIGTERM else -how)
    box.spawn_dispatcher(lease="3s")
    return box.comes_to_rest()


def test_kill_9_with_a_keyless_provider_repeats_nothing_and_loses_nothing(box, provider):
    counts = run_with_five_stops(box, provider, "at_most_once", signal.SIGKILL)
    sent = provider.numbers()
    by_state = dict(
        box.sql("SELECT state, array_agg((payload ->> 'n')::int) FROM oncebox.effects GROUP BY 1")
    )
    assert len(sent) == len(set(sent))
    assert sorted(by_state["done"] + by_state["in_doubt"]) == ALL
    assert set(by_state["done"]) <= set(sent)
    assert 0 < counts["in_doubt"] <= 100
    assert provider.most_in_flight <= 40


@pytest.mark.parametrize(
    ("repeat", "how"), [(KEYED, signal.SIGKILL), ("at_most_once", signal.SIGTERM)]
)
def test_all_end_done_with_a_keyed_provider_or_with_sigterm(box, provider, repeat, how):
    assert run_with_five_stops(box, provider, repeat, how) == {"done": 600}
    assert provider.numbers() == ALL
    assert (len(provider.requests) > 600) == (how == signal.SIGKILL)


def test_a_lookup_leaves_nothing_for_a_person(box, provider):
    lookup = ledger_lookup(provider, absent_after="1s")
    run_with_five_stops(
        box, provider, "at_most_once", signal.SIGKILL, lookup=lookup, http=REFERENCE
    )
    until(lambda: box.counts() == {"done": 600}, box.counts)
    assert provider.numbers() == ALL
    assert box.value("SELECT count(*) FROM oncebox.history WHERE event = 'found'") > 0


def test_four_dispatchers_share_a_backlog(box, provider):
    box.apply(charge=http_kind("at_most_once", slots=5))
    provider.holding = True
    box.record_numbered("charge", 600)
    for _ in range(4):
        box.dispatch()
    until(lambda: provider.in_flight == 20)
    provider.holding = False
    assert box.comes_to_rest() == {"done": 600}
    assert (provider.numbers(), provider.most_in_flight) == (ALL, 20)


def test_a_closed_log_does_not_spoil_a_graceful_stop(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    provider.default = answer(delay=1)
    box.record_numbered("charge", 5)
    command = [*COMMAND, "dispatch", "--database-url", box.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as dispatcher:
        until(lambda: provider.requests)
        dispatcher.stderr.close()
        dispatcher.send_signal(signal.SIGHUP)
    assert (dispatcher.returncode, box.counts()) == (0, {"done": 5})
