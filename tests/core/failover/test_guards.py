"""Guarded calls when the database goes back in time."""

import httpx
import pytest

import oncebox
from oncebox.guarding import keeper
from tests.support.kinds import http_kind
from tests.support.replicas import Standby
from tests.support.waiting import until


@pytest.fixture
def pay(site, tmp_path, provider):
    box = site.open(tmp_path)

    @oncebox.guard
    def pay(order_id):
        return httpx.post(provider.url, json={"n": order_id}, verify=False).json()

    def deliver(number):
        with box.outbox.tools(f"M-{number}"):
            return pay(number)

    return deliver


@pytest.mark.parametrize("has_dispatcher", [False, True])
def test_a_lagging_replica_runs_nothing_twice(site, pay, provider, monkeypatch, has_dispatcher):
    box = site.box
    if has_dispatcher:
        box.dispatch()
    pay(1)
    fail_over = site.standby()
    pay(2), pay(3)
    fail_over()

    # A process that is new knows nothing of the lost calls, so their events must come before the recovery.
    with monkeypatch.context() as patch:
        patch.setattr(keeper, "_keepers", {})
        assert (pay(1), "oncebox recover" in pay(2)) == ({"id": 1}, True)
        assert box.cli("recover", "--doubt").code == 0
        assert "may or may not have happened" in pay(2)
    assert "may or may not have happened" in pay(3)
    assert (pay(4), provider.numbers()) == ({"id": 4}, [1, 2, 3, 4])


def test_dispatchers_vouch_for_their_own_kinds_and_not_for_guarded_ones(site, pay, provider):
    box = site.box
    box.apply(charge=http_kind(repeat="at_most_once"))
    box.dispatch()
    pay(1)
    standby = Standby(site.replicas, site.cluster)
    until(lambda: box.value("SELECT count(*) FROM oncebox.witness"))
    site.link.cut(3600)
    standby.catch_up()
    site.link.mend(), site.switch(standby.promote)

    assert box.settles(box.record(payload={"n": 9})).state == "done"
    assert "oncebox recover" in (held := pay(2))
    assert "oncebox recover" in box.cli("cancel", held.receipt.id).err
    assert "cannot vouch for the guarded calls of pay" in box.cli("recover").out
    assert box.cli("recover", "--nothing-lost").code == 0
    assert (pay(2), provider.numbers()) == ({"id": 3}, [1, 2, 9])
