"""Each way in which a database goes back in time, on real servers. Effects are counted at the provider."""

import signal
from collections import Counter
from datetime import UTC, datetime, timedelta

import httpx
import psycopg
import pytest

import oncebox
from tests.support.box import with_url
from tests.support.kinds import KEYED, REFERENCE, http_kind, ledger_lookup
from tests.support.replicas import Standby
from tests.support.waiting import until

NAMED = {"json": {"what": "{{ kind }} {{ key }}"}}


def sent(provider):
    return Counter(each.json["what"] for each in provider.effects)


def shop(box, provider, **more):
    lookup = ledger_lookup(provider, absent_after="100ms")
    box.apply(
        mail=http_kind("at_most_once", NAMED),
        payout=http_kind("at_most_once", NAMED | REFERENCE, lookup=lookup),
        charge=http_kind(KEYED, NAMED),
        **more,
    )


def record(box, *keys):
    return [box.record(kind, key) for key in keys for kind in ("mail", "payout", "charge")]


def situation(box):
    return box.cli("recover", "--json").json


def await_accounts(box):
    return until(lambda: (found := situation(box)) and not found["gap"]["owing"] and found)


direct_and_pooled = pytest.mark.parametrize(
    "is_pooled",
    [False, pytest.param(True, marks=pytest.mark.thorough)],
    ids=["direct", "pgbouncer"],
)


@direct_and_pooled
@pytest.mark.parametrize("way", ["standby", "point_in_time", "dump"])
def test_what_the_gap_sent_is_not_sent_again(site, provider, tmp_path, way, is_pooled):
    box = site.open(tmp_path, is_pooled=is_pooled)
    shop(box, provider)
    box.dispatch()
    box.cli("pause", "mail")
    record(box, "before")
    until(lambda: box.counts() == {"done": 2, "proposed": 1})
    go_back = getattr(site, way)()
    box.cli("resume", "mail")
    record(box, "within")
    until(lambda: box.counts() == {"done": 6})
    provider.holding = True
    record(box, "in flight")
    until(lambda: len(provider.effects) == 9)
    go_back()
    provider.holding = False
    box.cli("resume", "mail")
    mail, _, charge = record(box, "within", "new")[3:]

    box.reaches(charge, "done")
    found = await_accounts(box)
    assert {"kind": "mail", "key": "in flight"} in found["lost"] and len(found["lost"]) < 8
    assert {each["kind"]: each["is_held"] for each in found["stakes"]} == {
        "mail": True,
        "payout": True,
        "charge": False,
    }
    assert "oncebox recover" in box.get(mail).reason and "oncebox recover" in box.cli("doctor").out
    assert "Use --doubt" in box.cli("recover", "--nothing-lost").err
    assert "Put 3 effects in doubt" in box.cli("recover", "--doubt").out
    record(box, "in flight")
    until(lambda: box.counts() == {"done": 9, "in_doubt": 3}, box.counts)
    assert {each["kind"] for each in box.cli("list", "--state", "in_doubt", "--json").json} == {
        "mail"
    }
    assert (len(sent(provider)), set(sent(provider).values())) == (12, {1})
    assert (situation(box), box.cli("audit", "verify").code) == (None, 0)


@direct_and_pooled
def test_a_restart_a_crash_and_a_caught_up_switchover_need_no_person(
    site, provider, tmp_path, is_pooled
):
    box = site.open(tmp_path, is_pooled=is_pooled)
    shop(box, provider)
    box.dispatch(), box.dispatch()
    for how in (signal.SIGINT, signal.SIGQUIT):
        box.reaches(record(box, how.name)[0], "done")
        site.switch(lambda: site.cluster.start() or site.cluster, how)
    box.reaches(record(box, "restarted")[0], "done")
    assert box.sql("SELECT verdict FROM oncebox.rewind") == []
    standby = Standby(site.replicas, site.cluster)
    standby.catch_up()
    site.switch(standby.promote, signal.SIGINT)
    record(box, "switched")
    until(lambda: box.counts() == {"done": 12}, box.counts)
    assert box.sql("SELECT verdict FROM oncebox.rewind") == [("vouched",)]
    assert list(sent(provider).values()) == [1] * 12


def test_without_a_dispatchers_account_everything_unfinished_is_taken_for_sent(
    site, provider, tmp_path
):
    box = site.open(tmp_path)
    shop(box, provider)
    box.drain()
    record(box, "before")
    later = box.record("mail", "later", run_at=datetime.now(UTC) + timedelta(days=1))
    go_back = site.standby()
    record(box, "within")
    box.drain()
    go_back()
    assert "oncebox recover" in box.cli("doctor").out
    record(box, "within", "new")
    box.drain()
    assert "delivered again first" in box.cli("recover").out
    assert "Put 6 effects in doubt" in box.cli("recover", "--doubt").out
    box.dispatch()
    until(lambda: box.counts() == {"done": 6, "in_doubt": 3, "proposed": 1}, box.counts)
    assert (box.get(later).state, len(sent(provider)), set(sent(provider).values())) == (
        "proposed",
        8,
        {1},
    )


def test_a_short_lived_dispatcher_that_sent_only_keyed_calls_is_missed(site, provider, tmp_path):
    box = site.open(tmp_path)
    shop(box, provider)
    box.dispatch(kinds=["mail"])
    box.reaches(box.record("mail"), "done")
    go_back = site.standby()
    box.record("charge")
    box.drain()
    go_back()
    until(lambda: (found := situation(box)) and found["gap"]["is_witnessed"])
    assert (len(situation(box)["gap"]["owing"]), len(provider.effects)) == (1, 2)


@pytest.mark.parametrize("is_witnessed", [True, False], ids=["witnessed", "presumed"])
def test_reversals_and_notifications_of_the_gap_are_not_sent_again(
    site, provider, tmp_path, is_witnessed
):
    box = site.open(tmp_path)
    undo, notify = {"kind": "mail", "payload": {}}, [{"on": "done", "kind": "mail", "payload": {}}]
    shop(box, provider, order=http_kind("at_most_once", NAMED, undo=undo, notify=notify))
    work = (lambda: None) if is_witnessed else box.drain

    def ends_with(counts):
        work()
        until(lambda: box.counts() == counts, box.counts)

    if is_witnessed:
        box.dispatch()
    box.record("order", "before")
    ends_with({"done": 2})
    go_back = site.standby()
    box.record("order", "within")
    ends_with({"done": 4})
    box.cli("undo", "before"), box.cli("undo", "within")
    ends_with({"done": 6})
    go_back()
    box.record("charge", "takes the id")
    again = box.record("order", "within")
    if is_witnessed:
        await_accounts(box)
    box.cli("recover", "--doubt")
    assert box.cli("resolve", again.id, "--as", "done").code == 0
    box.cli("undo", "before"), box.cli("undo", "within")
    box.record("order", "new")
    ends_with({"done": 6, "in_doubt": 3})
    assert (len(sent(provider)), set(sent(provider).values())) == (9, {1})


def test_the_lost_claims_of_every_dispatcher_are_shown_until_their_events_come_back(
    site, provider, tmp_path
):
    box = site.open(tmp_path)
    shop(box, provider)
    box.dispatch(kinds=["mail"]), box.dispatch(kinds=["payout"])
    box.reaches(box.record("mail"), "done"), box.reaches(box.record("payout"), "done")
    go_back = site.standby()
    record(box, "within")
    until(lambda: len(provider.effects) == 4)
    go_back()
    assert [each["kind"] for each in await_accounts(box)["lost"]] == ["mail", "payout"]
    box.cli("recover", "--doubt")
    box.record("mail", "within")
    assert box.cli("recover").out.split()[-4:] == ["KIND", "KEY", "payout", "within"]


def test_a_failover_is_noticed_where_the_clusters_identity_is_denied(site, provider, tmp_path):
    box = site.open(tmp_path)
    shop(box, provider)
    with psycopg.connect(with_url(site.cluster.url, database="shop"), autocommit=True) as admin:
        admin.execute("REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC")
    box.drain()
    site.standby()()
    assert "new timeline" in situation(box)["gap"]["cause"]
    assert "hides its timeline" not in box.cli("doctor").out
    with psycopg.connect(with_url(site.cluster.url, database="shop"), autocommit=True) as admin:
        admin.execute("REVOKE EXECUTE ON FUNCTION pg_walfile_name FROM PUBLIC")
    assert "hides its timeline" in box.cli("doctor").out


def test_a_dispatcher_that_came_and_went_within_the_gap_is_missed(site, provider, tmp_path):
    box = site.open(tmp_path)
    shop(box, provider)
    box.dispatch(kinds=["charge"])
    box.reaches(record(box, "before")[2], "done")
    go_back = site.standby()
    box.drain()
    go_back()
    until(lambda: (found := situation(box)) and found["gap"]["is_witnessed"])
    assert len(situation(box)["gap"]["owing"]) == 1
    box.cli("recover", "--doubt")
    box.drain()
    assert (box.get(1).state, list(sent(provider).values())) == ("in_doubt", [1, 1, 1])


def test_a_snapshot_is_noticed_by_a_running_dispatcher_and_its_catalog_is_read_afresh(
    site, provider, tmp_path
):
    box = site.open(tmp_path)
    shop(box, provider)
    box.dispatch()
    box.reaches(record(box, "before")[0], "done")
    go_back = site.snapshot()
    shop(box, provider, other=http_kind(KEYED, {"json": {"what": "lost version"}}))
    box.reaches(box.record("other"), "done"), box.reaches(box.record("mail", "within"), "done")
    go_back()
    shop(box, provider, other=http_kind(KEYED, {"json": {"what": "new version"}}, several=1))
    again = box.record("mail", "within")
    assert "lacks what a dispatcher had committed" in await_accounts(box)["gap"]["cause"]
    box.reaches(box.record("other", "next"), "done")
    box.cli("recover", "--doubt")
    assert (box.get(again).state, sent(provider)["mail within"], sent(provider)["new version"]) == (
        "in_doubt",
        1,
        1,
    )


@pytest.mark.parametrize("are_ids_reused", [True, False])
def test_calls_in_flight_settle_nothing_on_a_database_that_forgot_them(
    site, provider, tmp_path, are_ids_reused
):
    box = site.open(tmp_path)
    box.apply(charge=http_kind("at_most_once"), payout=http_kind(policy=[]))
    go_back = site.dump()
    provider.holding = True
    lost = [box.record(key=f"lost-{n}", payload={"n": n}) for n in range(10)]
    dispatcher = box.spawn_dispatcher(lease="30s")
    until(lambda: len(provider.requests) == 10)
    go_back()
    if not are_ids_reused:
        box.sql("SELECT setval('oncebox.intent_id_seq', 100)")
    other = box.record("payout", 0)
    assert (other.id == lost[0].id) == are_ids_reused
    provider.holding = False
    until(lambda: dispatcher.log.count("no longer has this effect") == 10, lambda: dispatcher.log)
    assert (len(await_accounts(box)["lost"]), box.get(other).attempt, box.get(other).result) == (
        10,
        0,
        None,
    )
    assert (provider.numbers(), dispatcher.stop()) == (list(range(10)), 0)


@pytest.mark.parametrize("who", ["operator", "agent"])
def test_cancelling_what_the_gap_sent_does_not_pass_for_unsent(site, provider, tmp_path, who):
    box = site.open(tmp_path)
    shop(box, provider)
    box.dispatch()
    box.cli("pause", "charge")
    charge = box.record("charge", "sent")
    go_back = site.standby()
    box.cli("resume", "charge")
    box.reaches(charge, "done")
    go_back()
    until(lambda: (found := situation(box)) and found["lost"])
    assert box.cli("recover", "--doubt").code == 0
    if who == "agent":
        assert box.value("SELECT oncebox.cancel('charge', 'sent')") == "too_late"
    else:
        assert box.cli("cancel", charge.id).code == 0
        assert box.get(charge).state == "in_doubt"
        assert box.cli("resolve", charge.id, "--as", "not-sent").code == 0
        assert box.get(charge).state == "cancelled"


def test_a_redelivery_in_another_order_does_not_swap_keys(site, provider, tmp_path):
    def deliver(*numbers):
        tools = box.outbox.tools("M-1", wait=0)
        return [tools.call("refund", {"order": f"O-{n}", "n": n}).receipt for n in numbers]

    box = site.open(tmp_path)
    box.apply(refund=http_kind())
    box.dispatch()
    go_back = site.dump()
    box.reaches(deliver(1)[0], "done")
    go_back()
    await_accounts(box)
    again = deliver(2, 1)
    box.cli("recover", "--doubt")
    assert [box.reaches(each, "in_doubt").payload["n"] for each in again] == [2, 1]
    assert len(provider.requests) == 1


def test_a_rerun_that_chooses_otherwise_than_the_gap_did_needs_a_person(site, provider, tmp_path):
    def deliver(event, *calls):
        tools = box.outbox.tools(event, kinds=[kind for kind, _ in calls], wait=0)
        return [tools.call(kind, {"order": order, "à": 1.50}).receipt for kind, order in calls]

    @oncebox.guard
    def voucher(order):
        return httpx.post(provider.url, json={"order": order}, verify=False).json()

    def give_voucher():
        with box.outbox.tools("guard", wait=0):
            return voucher("O-1")

    box = site.open(tmp_path)
    lookup = ledger_lookup(provider, absent_after="100ms")
    kinds = {
        "credit": http_kind(KEYED, several=1),
        "refund": http_kind("at_most_once"),
        "payout": http_kind("at_most_once", REFERENCE, several=1, lookup=lookup),
        "judged": http_kind(KEYED, checks=[{"that": "true", "else": "Never."}]),
        "ship": http_kind("at_most_once", one_per=["order"], several=1),
    }
    box.apply(**kinds)
    box.dispatch()
    go_back = site.dump()
    box.apply(**kinds, newer=http_kind("at_most_once"))
    # Each event has the kind that the gap sent for O-1, and the calls of its rerun.
    diverging = {
        "gated": ("refund", [("judged", "O-1")]),
        "keyed": ("credit", [("refund", "O-1")]),
        "order": ("ship", [("ship", "O-2")]),
        "catalog": ("newer", [("refund", "O-1")]),
        "takes the key": ("refund", [("refund", "O-2"), ("credit", "O-1")]),
        "takes the only key": ("payout", [("payout", "O-2"), ("credit", "O-1")]),
    }
    lost = {event: kind for event, (kind, _) in diverging.items()}
    lost |= {"guard": "refund", "same": "refund", "M/1": "ship"}
    for event, kind in lost.items():
        box.reaches(deliver(event, (kind, "O-1"))[0], "done")
    go_back()
    await_accounts(box)
    box.cli("recover", "--doubt")
    reruns = {event: deliver(event, *calls) for event, (_, calls) in diverging.items()}
    reruns["guard"] = [give_voucher().receipt]
    for event, (*_, last) in reruns.items():
        assert f"already called {lost[event]}," in box.reaches(last, "awaiting_approval").reason
    # The lookup must not take the gap's payout for this one.
    until(lambda: "looked_up" in box.events(reruns["takes the only key"][0]))
    assert box.get(reruns["takes the only key"][0]).state == "in_doubt"

    # A rerun that chooses as before, an event with a like key and a program's own effect need nobody.
    again, further = deliver("same", ("refund", "O-1"), ("judged", "O-2"))
    box.reaches(again, "in_doubt")
    for each in (further, *deliver("M", ("refund", "O-1")), box.record("refund", "order")):
        box.reaches(each, "done")
    assert len(provider.effects) == len(lost) + 3
    for *_, last in reruns.values():
        assert box.cli("approve", last.id).code == 0
    give_voucher()
    for *_, last in reruns.values():
        box.reaches(last, "done")
    assert len(provider.effects) == len(lost) + 3 + len(reruns)


def test_another_choice_still_needs_approval_once_it_is_known_not_to_be_sent(
    site, provider, tmp_path
):
    def deliver(event, kind):
        tools = box.outbox.tools(event, kinds=[kind], wait=0)
        return tools.call(kind, {"order": event}).receipt

    box = site.open(tmp_path)
    lookup = ledger_lookup(provider, absent_after="100ms")
    others = {
        "payout": http_kind("at_most_once", REFERENCE, several=1, lookup=lookup),
        "credit": http_kind(KEYED, several=1),
        "mail": http_kind("at_most_once"),
    }
    box.apply(refund=http_kind("at_most_once"), **others)
    box.dispatch()
    go_back = site.dump()
    for event in others:
        box.reaches(deliver(event, "refund"), "done")
    go_back()
    await_accounts(box)
    box.cli("pause", "credit")
    reruns = {kind: deliver(kind, kind) for kind in others}
    # With incomplete accounts, the reruns' calls are presumed to have been sent.
    box.cli("recover", "--doubt", "--rewound")
    box.cli("resume", "credit")
    for kind in ("credit", "mail"):
        box.cli("resolve", box.reaches(reruns[kind], "in_doubt").id, "--as", "not-sent")
    for each in reruns.values():
        assert "already called refund," in box.reaches(each, "awaiting_approval").reason
    assert len(provider.effects) == 3
    for each in reruns.values():
        box.cli("approve", each.id)
        box.reaches(each, "done")
    assert len(provider.effects) == 6


def run_for_a_while(box):
    box.drain(state_folder=box.folder / "state")


def test_a_snapshot_restored_while_no_dispatcher_ran_is_noticed_by_the_next(
    site, provider, tmp_path
):
    box = site.open(tmp_path)
    shop(box, provider)
    assert box.cli("dispatch", "--until-idle").code == 0
    record(box, "before")
    go_back = site.snapshot()
    assert box.cli("dispatch", "--until-idle").code == 0
    go_back()
    assert box.cli("dispatch", "--until-idle").code == 0
    assert "oncebox recover" in box.get(1).reason
    assert box.cli("recover", "--doubt").code == 0
    run_for_a_while(box)
    assert list(sent(provider).values()) == [1] * 3


@pytest.mark.parametrize("way", ["restart", "switchover", "upgrade"])
def test_work_goes_on_where_nothing_was_lost_while_dispatchers_were_stopped(
    site, provider, tmp_path, way
):
    box = site.open(tmp_path)
    shop(box, provider)
    record(box, "before")
    run_for_a_while(box)
    if way == "restart":
        site.switch(lambda: site.cluster.start() or site.cluster, signal.SIGINT)
    elif way == "switchover":
        standby = Standby(site.replicas, site.cluster)
        standby.catch_up()
        site.switch(standby.promote, signal.SIGINT)
    else:
        site.dump()()  # Like pg_upgrade, this gives the same rows another identity.
    record(box, "after")
    box.dispatch(state_folder=box.folder / "state")
    until(lambda: box.counts() == {"done": 6}, lambda: box.cli("recover").out)
    assert list(sent(provider).values()) == [1] * 6


def test_an_ask_and_a_notice_of_the_gap_are_not_sent_again(site, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("ONCEBOX_LINK_SECRET", "a secret of thirty-two characters")
    monkeypatch.setenv("ONCEBOX_PUBLIC_URL", "https://oncebox.example")
    box = site.open(tmp_path)
    ask = {"kind": "mail", "payload": {"text": "{{ link }}"}}
    policy = [{"name": "all", "then": "review", "approvers": ["ann@example.com"], "ask": ask}]
    notify = [{"on": "awaiting_approval", "kind": "mail"}]
    shop(box, provider, refund=http_kind(KEYED, NAMED, policy=policy, notify=notify))
    box.dispatch()
    box.reaches(box.record("mail", "before"), "done")
    go_back = site.standby()
    box.record("refund")
    until(lambda: len(provider.effects) == 3)
    go_back()
    box.record("charge", "another id first")
    box.record("refund")
    await_accounts(box)
    assert box.cli("recover", "--doubt").code == 0
    until(lambda: box.counts() == {"done": 2, "awaiting_approval": 1, "in_doubt": 2}, box.counts)
    assert len(provider.effects) == 4
