"""A nudge alone gets work sent, with no poll to come to the rescue."""

import pytest

from oncebox.shared import transactions
from oncebox_dispatcher import dispatcher, polling
from oncebox_dispatcher.relay import Relay
from tests.support.box import PartThread
from tests.support.kinds import http_kind
from tests.support.waiting import until

LISTENERS = """SELECT count(*) FROM pg_stat_activity
               WHERE datname = current_database() AND query = 'LISTEN oncebox'"""


@pytest.mark.parametrize("has_relay", [False, True], ids=["direct", "relayed"])
def test_each_nudge_is_heard(box, provider, redis_server, monkeypatch, has_relay):
    monkeypatch.setattr(transactions, "QUIET_SECONDS", 0)
    monkeypatch.setattr(polling, "POLL_SECONDS", 3600)
    monkeypatch.setattr(dispatcher, "SLOW_POLL_SECONDS", 3600)
    monkeypatch.setattr(polling.Poller.__init__, "__defaults__", (3600,))
    box.apply(charge=http_kind())
    first = box.record(key="first")
    box.dispatch(redis_url=redis_server.url if has_relay else None)
    box.reaches(first, "done")
    if has_relay:
        box.callback(PartThread(Relay(box.url, redis_server.url)).stop)
    until(lambda: box.value(LISTENERS))
    for number in range(3):
        box.reaches(box.record(key=number), "done")
    assert len(provider.effects) == 4


def test_a_name_that_would_need_quoting_is_left_out():
    assert transactions.nudge_statement(["charge"]) == "NOTIFY oncebox, 'charge'"
    assert transactions.nudge_statement(["o'clock"]) == "NOTIFY oncebox, ''"
