import pytest

from tests.support.bank import ACCEPTS, payout_kind, settle
from tests.support.http_provider import act_then, answer
from tests.support.kinds import http_kind
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")


def reversible(**keys):
    return http_kind(
        "at_most_once", undo={"kind": "reverse", "payload": {"of": "{{ result.id }}"}}, **keys
    )


@pytest.fixture(autouse=True)
def catalog(box, provider):
    box.apply(charge=reversible(), reserve=reversible(), mail=http_kind(), reverse=http_kind())


def reversed_ids(provider):
    return [effect.json["of"] for effect in provider.effects if "of" in effect.json]


def test_it_cancels_the_unsent_and_reverses_the_done_newest_first_and_once(box, api, provider):
    for name in ("reserve", "charge"):
        box.record(name)
        box.drain()
    mail = box.record("mail")
    first = box.cli("undo", "ORD-1", "--json").json
    again = api.client("operator").post("/v1/events/ORD-1/undo").json()
    assert (
        first
        == again
        == {
            "cancelled": [mail.id],
            "waiting_on": [],
            "reversals": {"2": 4, "1": 5},
            "irreversible": {},
        }
    )
    provider.then(answer(429, headers={"Retry-After": 1}))
    box.dispatch()
    box.settles(5)
    assert reversed_ids(provider) == [2, 1]
    assert "is reversed by effect 4" in box.cli("undo", "ORD-1").out
    assert box.counts() == {"done": 4, "cancelled": 1}


def test_it_waits_on_doubt_and_dispatchers_finish_it(box, provider):
    box.record("reserve")
    box.drain()
    provider.then(act_then("close"))
    charge = box.record("charge")
    box.dispatch()
    box.reaches(charge, "in_doubt")
    assert box.cli("undo", "ORD-1", "--json").json["waiting_on"] == [charge.id]
    assert box.counts() == {"done": 1, "in_doubt": 1}
    box.cli("resolve", charge.id, "--as", "done", "--result", '{"id": 2}')
    until(lambda: reversed_ids(provider) == [2, 1])


def test_a_reversal_passes_its_own_policy_and_the_irreversible_is_named(box, provider):
    box.apply(charge=reversible(), mail=http_kind(), reverse=http_kind(policy=[]))
    box.record("charge")
    box.record("mail")
    box.drain()
    assert "Effect 2 cannot be reversed: mail names no kind" in box.cli("undo", "ORD-1").out
    box.drain()
    assert (box.get(3).state, reversed_ids(provider)) == ("awaiting_approval", [])
    assert "No effect has the event key" in box.cli("undo", "unknown").err


def test_nothing_more_is_sent_once_an_undo_is_asked_for(box, provider):
    box.apply(charge=reversible(), reverse=http_kind(), mail=http_kind(schema={"required": ["to"]}))
    provider.holding = True
    provider.then(answer(429))
    charge, mail = box.record("charge"), box.record_raw("mail", "ORD-1", {})
    box.dispatch()
    box.reaches(mail, "rejected")
    until(lambda: provider.requests)
    box.cli("undo", "ORD-1")
    provider.holding = False
    assert (box.settles(charge).state, box.get(mail).correctable, provider.effects) == (
        "cancelled",
        False,
        [],
    )


def test_an_unsent_notice_of_an_undone_event_never_goes(box, provider):
    box.apply(
        charge=reversible(notify=[{"on": "done", "kind": "ship"}]),
        ship=http_kind(),
        reverse=http_kind(),
    )
    box.cli("pause", "ship")
    box.record()
    box.drain()
    box.cli("undo", "ORD-1")
    box.cli("resume", "ship")
    box.drain()
    assert [each.json for each in provider.effects] == [{"amount": 5}, {"of": 1}]


def test_what_is_recorded_for_an_undone_event_later_is_stopped(box, provider):
    box.record()
    box.drain()
    box.cli("undo", "ORD-1")
    box.drain()
    late = box.record("reserve")
    box.drain()
    assert (box.get(late).state, len(provider.effects)) == ("cancelled", 2)


def test_a_failed_payout_that_is_undone_and_then_reported_paid_is_reversed(box, provider):
    undo = {"kind": "reverse", "payload": {"of": "{{ key }}"}}
    box.apply(payout=payout_kind(undo=undo), reverse=http_kind())
    provider.then(ACCEPTS)
    box.dispatch()
    effect = box.reaches(box.record("payout"), "accepted")
    settle(box, "po_ORD-1", "failed")
    box.cli("undo", "ORD-1")
    settle(box, "po_ORD-1", "done")
    assert (until(lambda: reversed_ids(provider)), box.get(effect).state) == (["ORD-1"], "done")
