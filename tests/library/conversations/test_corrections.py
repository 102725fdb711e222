"""Corrections in place: those of plain calls, and a model's on a kind that stays at one effect."""

import psycopg
import pytest

from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.waiting import until

NOTIFY = {"url": "${PROVIDER_URL}/notify"}


def correctable(**keys):
    return http_kind(**{"may_correct": True, "several": 1, "may_differ": ["note"]} | keys)


def age(box, minutes):
    box.sql(
        "UPDATE oncebox.effect SET finished_at = finished_at - make_interval(mins => %s)", minutes
    )


def test_a_correction_is_sent_under_a_new_key_and_shown_with_its_refusal(box, provider, call):
    box.apply(refund=correctable())
    refused, corrected = call(500), call(50)
    assert (refused.correctable, '{"error":"At most 100"}); you may' in refused.message) == (
        True,
        True,
    )
    assert (corrected.outcome, corrected.state, corrected.id) == ("replaced", "done", refused.id)
    assert (box.get(refused).revision, box.get(refused).generation) == (2, 1)
    assert (len({each.key for each in provider.requests}), provider.numbers()) == (2, [50])
    told = 'answered 422. Its reply: {"error":"At most 100"}. Changed to n = 50 (from 500).'
    assert told in box.cli("show", refused.id).out


def test_an_equal_call_corrects_only_in_the_execution_that_was_refused(box, provider, call):
    box.apply(refund=correctable())
    outcomes = [call(500, each).outcome for each in ("x", "x", "y", "y", None)]
    assert outcomes == ["created", "replaced", "duplicate", "duplicate", "duplicate"]
    assert call(500, "y", note="Please").outcome == "replaced"
    earlier = call(500, "z")
    assert (earlier.outcome, earlier.stands) == ("duplicate", {"payload": {"note": "Please"}})
    assert len(provider.requests) == 3


def test_five_corrections_are_the_most(box, provider, call):
    box.apply(refund=correctable())
    assert [call(500 + n).correctable for n in range(6)] == [True] * 5 + [False]
    assert (call(50).outcome, provider.effects) == ("conflict", [])


def after_doubt(box, provider, call):
    provider.then(answer(500))
    box.apply(
        refund=correctable(http={"replies": [{"when": "reply.status == 422", "then": "failed"}]})
    )
    call(500)


def after_giving_up(box, provider, call):
    provider.then(answer(429, headers={"Retry-After": "9999999"}))
    call(500)


def after_a_retry(box, provider, call):
    box.cli("retry", call(500).id)
    box.settles(1)


def after_a_persons_correction(box, provider, call):
    box.apply(refund=correctable(policy=[]))
    box.reaches(box.record("refund", "M-1", {"n": 600}), "awaiting_approval")
    box.cli("approve", 1, "--set", "n=500")
    box.settles(1)


def after_an_undo(box, provider, call):
    box.cli("undo", call(500).idempotency_key)


def after_a_cancel(box, provider, call):
    call(500)
    assert box.value("SELECT oncebox.cancel('refund', 'M-1')") == "too_late"


def after_ten_minutes(box, provider, call):
    call(500)
    age(box, 9)
    assert box.get(1).correctable
    age(box, 1)


def after_a_later_message(box, provider, call):
    call(500)
    call(500, key="other", conversation="T-2")
    assert box.get(1).correctable
    call(500, key="M-2")


@pytest.mark.parametrize(
    "story", [each for name, each in globals().items() if name.startswith("after_")]
)
def test_no_correction_is_possible(box, provider, call, story):
    box.apply(refund=correctable())
    story(box, provider, call)
    assert (box.get(1).state, box.get(1).correctable) == ("failed", False)
    assert (call(50).outcome, provider.effects) == ("conflict", [])


def test_a_snapshot_from_before_an_undo_cannot_correct(box, call):
    box.apply(refund=correctable())
    call(500)
    connection = box.connect()
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.execute("SELECT 1")
    box.cli("undo", "M-1")
    with pytest.raises(psycopg.errors.SerializationFailure):
        box.outbox.record(connection, "refund", "M-1", {"n": 50})


def test_a_correction_goes_through_the_gate_afresh(box, provider, call):
    checks = [{"that": "payload.n > 0.0", "else": "It is nothing."}]
    box.apply(refund=correctable(policy=[], checks=checks))
    box.reaches(box.record("refund", "M-1", {"n": 500}), "awaiting_approval")
    box.cli("approve", 1)
    box.settles(1)
    assert (call(0).state, box.get(1).correctable) == ("rejected", True)
    box.record("refund", "M-1", {"n": 50})
    assert (box.reaches(1, "awaiting_approval").approvals or [], provider.effects) == ([], [])


def test_bulk_retry_leaves_out_what_the_agent_was_told_to_correct(box, provider, call):
    box.apply(refund=correctable())
    call(500)
    age(box, 60)
    provider.then(answer(429, headers={"Retry-After": "9999999"}))
    gave_up = call(50, key="M-2")
    ran = box.cli("retry", "--kind", "refund", "--json")
    assert (ran.json["changed"], "Left out 1 effect" in ran.err) == ([gave_up.id], True)


def test_notifications_wait_until_no_correction_is_possible(box, provider, call):
    def notified():
        return sorted(
            (e.json["key"], e.json["state"]) for e in provider.effects if e.target == "/notify"
        )

    box.apply(
        refund=correctable(notify=[{"on": "ended", "kind": "tell"}]), tell=http_kind(http=NOTIFY)
    )
    call(500), call(501), call(50)
    call(500, key="M-2", conversation="T-2")
    until(lambda: notified() == [("M-1", "done")])
    until(
        lambda: (
            box.value("SELECT array_agg(effect_id) FROM oncebox.pending_follow_up")
            == [box.value("SELECT max(id) FROM oncebox.effects WHERE kind = 'refund'")]
        )
    )
    assert box.value("SELECT count(*) FROM oncebox.effects WHERE kind = 'tell'") == 1
    age(box, 10)
    until(lambda: notified() == [("M-1", "done"), ("M-2", "failed")], notified)


def test_a_dependant_from_before_the_correction_goes_to_review(box, provider, call):
    box.apply(refund=correctable(), mail=http_kind(after=["refund"]))
    early = box.record("mail", "M-1", {"n": 1})
    call(500), call(50), call(501, key="M-2"), call(51, key="M-2")
    assert call(2, key="M-2", kind="mail").state == "done"
    reason = box.reaches(early, "awaiting_approval").reason
    assert reason == "After this was recorded, refund (effect 2) was corrected: n from 500 to 50."
    box.cli("approve", early.id)
    assert box.settles(early).state == "done"


def test_a_replaced_payload_is_still_known_once_it_is_erased(box, provider, call):
    box.apply(refund=correctable(several=2))
    call(500, note="private-words"), call(50)
    assert box.cli("erase", "M-1").code == 0
    assert call(500, "y", note="private-words").outcome == "duplicate"
    assert ("private-words" in box.everything_stored(), box.cli("audit", "verify").code) == (
        False,
        0,
    )


def test_a_developer_is_told_of_may_correct_and_not_of_a_key_that_would_let_a_rerun_send(box, call):
    box.apply(refund=http_kind())
    call(500, None, card_id="a")
    advice = call(50, None, card_id="b").advice
    assert ("`may_correct: true`" in advice, "one_per" in advice) == (True, False)
