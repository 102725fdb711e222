"""What an accepted effect holds, and how it ends without a report."""

import pytest

import oncebox
from tests.support.bank import ACCEPTS, payout_kind, settle
from tests.support.http_provider import act_then, answer
from tests.support.kinds import http_kind, kind
from tests.support.waiting import until

LOOKUP = {
    "http": {"url": "${PROVIDER_URL}/search", "query": {"key": "{{ provider_key }}"}},
    "found": "answer != null && answer.status == 'paid'",
    "failed": "answer != null && answer.status == 'returned'",
    "absent_after": "1ms",
}


@pytest.fixture(autouse=True)
def bank(provider):
    provider.default = ACCEPTS


def test_it_holds_its_subject_share_and_dependants_until_it_is_reported(box, provider, mode):
    budgets = [{"name": "payouts", "limit": 2, "period": "1d"}]
    told = [{"on": ["accepted", "done"], "kind": "tell"}]
    citing = {"json": {"fee": "{{ results.payout.fee }}"}, "url": "${PROVIDER_URL}/other"}
    provider.routes["/other"] = answer()
    box.apply(
        payout=payout_kind(subject="one", budgets=budgets, notify=told),
        receipt=http_kind(http=citing, after=["payout"]),
        tell=http_kind(http={"url": "${PROVIDER_URL}/other"}),
    )
    first, second, receipt = (
        box.record("payout", 1),
        box.record("payout", 2),
        box.record("receipt", 1),
    )
    box.dispatch()
    accepted = box.settles(first)
    assert (accepted.state, accepted.ok, accepted.reference) == ("accepted", True, "po_1")
    assert "do not call it again" in box.record("payout", 1).message
    until(lambda: box.counts() == {"accepted": 1, "waiting": 2, "done": 1}, box.counts)
    assert box.value("SELECT count(*) FROM oncebox.spending WHERE amount > 0") == 1

    assert settle(box, "po_1", result={"fee": 3}) == "settled"
    box.reaches(second, "accepted"), box.reaches(receipt, "done")
    until(lambda: box.counts() == {"accepted": 1, "done": 5}, box.counts)
    others = [each.json for each in provider.effects if each.target == "/other"]
    assert sorted(str(each.get("state", each)) for each in others) == [
        "accepted",
        "accepted",
        "done",
        "{'fee': 3}",
    ]
    assert settle(box, "po_2", "failed", reason="Account closed") == "settled"
    assert "Account closed" in box.get(second).reason
    assert box.value("SELECT count(*) FROM oncebox.spending WHERE amount > 0") == 1


def test_cancel_refuses_it_and_undo_and_erase_wait_for_it(box, provider):
    undo = {"kind": "recall", "payload": {"payout": "{{ result.id }}"}}
    box.apply(
        payout=payout_kind(undo=undo), recall=http_kind(http={"url": "${PROVIDER_URL}/recall"})
    )
    provider.routes["/recall"] = answer()
    effect = box.record("payout", "A")
    box.drain()
    assert "will say how it ended" in box.cli("cancel", effect.id).err
    with box.engine.begin() as connection:
        assert box.outbox.cancel(connection, "payout", "A") == "too_late"
    assert box.cli("erase", "A").code == 1
    box.cli("undo", "A")
    box.drain()
    assert (box.counts(), len(provider.effects)) == ({"accepted": 1}, 1)
    settle(box, "po_A")
    box.dispatch()
    until(lambda: box.counts() == {"done": 2}, box.counts)
    assert provider.effects[1].json == {"payout": "po_A"}
    assert box.cli("erase", "A").code == 0
    assert (settle(box, "po_A"), settle(box, "po_A", "failed")) == ("duplicate", "flagged")
    assert "po_A" not in box.everything_stored()
    assert box.cli("audit", "verify").code == 0


def test_past_its_deadline_it_is_in_doubt_and_no_absence_resends_it(box, provider):
    provider.routes["/search"] = answer(404)
    box.apply(payout=payout_kind("at_most_once", "200ms", lookup=LOOKUP))
    effect = box.record("payout", "A")
    box.dispatch()
    until(lambda: "overdue" in box.events(effect))
    until(lambda: box.make_due() or box.events(effect).count("looked_up") > 3)
    assert (box.get(effect).state, len(provider.effects)) == ("in_doubt", 1)
    assert (settle(box, "po_A"), box.get(effect).state) == ("settled", "done")


@pytest.mark.parametrize(("status", "state"), [("paid", "done"), ("returned", "failed")])
@pytest.mark.parametrize("reply", [ACCEPTS, act_then("close")], ids=["accepted", "lost"])
def test_a_lookup_polls_until_it_has_ended(box, provider, reply, status, state):
    provider.then(reply)
    provider.routes["/search"] = answer(body={"status": "pending", "fees": []}, acts=False)
    box.apply(payout=payout_kind("at_most_once", lookup=LOOKUP))
    effect = box.record("payout", "A")
    box.dispatch()
    until(lambda: box.make_due() or len(provider.requests) > 4)
    assert box.get(effect).state == ("accepted" if reply is ACCEPTS else "in_doubt")
    assert reply is not ACCEPTS or box.events(effect).count("looked_up") == 1
    provider.routes["/search"] = answer(body={"status": status}, acts=False)
    until(lambda: box.make_due() or box.get(effect).state == state)
    assert len(provider.effects) == 1


def test_a_function_raises_accepted(box, sdk):
    calls = []

    def export(payload, provider_key):
        calls.append(provider_key)
        raise oncebox.Accepted(41 + len(calls), reply={"queued": True})

    sdk.export = export
    box.apply(
        payout=kind("at_most_once", python="sdk:export", accepted={}),
        unprepared=kind("at_most_once", python="sdk:export"),
    )
    effect = box.record("payout")
    box.drain()
    other = box.record("unprepared")
    box.drain()
    assert (box.get(other).state, "lacks `accepted`" in box.get(other).reason) == ("in_doubt", True)
    assert (box.get(effect).reference, settle(box, 42)) == ("42", "settled")
    assert (box.get(effect).result, len(calls)) == ({"queued": True}, 2)


@pytest.mark.parametrize(
    ("preset", "body"),
    [
        ("stripe", {"id": "po_1", "object": "payout", "status": "pending"}),
        ("paypal", {"id": "po_1", "status": "PENDING"}),
        ("paypal", {"batch_header": {"payout_batch_id": "po_1", "batch_status": "PENDING"}}),
    ],
)
def test_presets_use_it_for_pending_replies_only_where_the_kind_has_it(box, provider, preset, body):
    provider.default = answer(body=body)
    plain = {"preset": preset, "schema": {"type": "object"}, "http": {"url": "${PROVIDER_URL}/pay"}}
    box.apply(unprepared=plain, payout=plain | {"accepted": {"deadline": "5d"}})
    effects = box.record("unprepared"), box.record("payout")
    box.drain()
    assert [box.get(each).state for each in effects] == ["in_doubt", "accepted"]
    assert settle(box, "po_1") == "settled"


def test_a_reply_without_its_reference_is_still_accepted(box, provider):
    provider.then(answer(202, b"Queued"))
    box.apply(payout=payout_kind())
    effect = box.record("payout")
    box.drain()
    assert "reference could not be read" in box.reaches(effect, "accepted").reason
    assert settle(box, None, provider_key=provider.effects[0].key) == "settled"
