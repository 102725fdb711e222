"""A model's calls with no option set. Each test counts at the provider."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import oncebox
from tests.library.conversations.desk import BODY, TOO_MUCH, A, B, how, kind
from tests.support.http_provider import act_then
from tests.support.kinds import http_kind
from tests.support.waiting import PATIENCE_SECONDS, until


def test_refunds_of_two_orders_are_both_paid_and_a_rerun_gets_both_results(desk):
    first, again = desk.block(), desk.block()
    made = [first(A).receipt, first(B).receipt]
    assert [each.idempotency_key for each in made] == ["M-1", "M-1#2"]
    assert [again(B).receipt.result, again(A).receipt.result] == [{"id": 2}, {"id": 1}]
    assert desk.sent() == [A, B]


def test_a_refusal_is_corrected_and_a_rerun_hears_both_again(desk):
    for _ in range(2):
        call = desk.block()
        refused, corrected = call(TOO_MUCH), call(A)
        assert ("you may correct" in str(refused), corrected.receipt.result) == (True, {"id": 1})
    assert (len(desk.provider.requests), desk.sent()) == (2, [A])
    assert desk.box.outbox.get(kind="refund", key="M-1").payload == A
    assert desk.box.outbox.wait(kind="refund", key="M-1").state == "done"
    assert "effect 2" in desk.box.cli("retry", 1).err


def test_a_refusal_that_was_corrected_sends_no_notice(desk):
    notify = [{"on": "failed", "kind": "tell", "payload": {"order": "{{ payload.order }}"}}]
    desk.box.apply(refund=kind(notify=notify), tell=kind())
    call = desk.block(kinds=["refund"])
    call(TOO_MUCH), call(A), call(B | {"cents": 9000})
    desk.pass_minutes(11)
    desk.box.sql("UPDATE oncebox.pending_follow_up SET due_at = now()")
    until(lambda: not desk.box.value("SELECT count(*) FROM oncebox.pending_follow_up"))
    assert desk.sent("tell") == [{"order": "B-2"}]


SEATS = [{"booking": "ZFA04Y", "seat": seat} for seat in ("12A", "14C", "12A")]


@pytest.mark.parametrize("keys", [{"repeat": "upsert"}, {"each_call": True}])
def test_going_back_to_a_seat_is_sent_where_each_call_is_meant(desk, keys):
    desk.box.apply(seat=kind(**keys))
    for _ in range(2):
        call = desk.block()
        assert [call(each, "seat").receipt.result["id"] for each in SEATS] == [1, 2, 3]
    assert desk.sent("seat") == SEATS


@pytest.mark.parametrize("keys", [{}, {"several": 5}])
def test_otherwise_the_model_is_told_which_seat_stands(desk, keys):
    desk.box.apply(seat=kind(**keys))
    call = desk.block()
    *_, last = [call(each, "seat") for each in SEATS]
    assert (last.ok, "not carried out" in str(last), '"14C"' in str(last)) == (False, True, True)
    assert desk.sent("seat") == SEATS[:2]


def test_a_loop_is_told_that_nothing_was_done_again_by_a_sentence(desk):
    @oncebox.effect(repeat="at_most_once")
    def refund(order: str, cents: int) -> dict:
        raise AssertionError("The catalog's sender is used.")

    with desk.box.outbox.tools("M-1", wait=PATIENCE_SECONDS):
        first, second = refund(**A), refund(**A)
    assert (first, isinstance(second, oncebox.Sentence), desk.sent()) == ({"id": 1}, True, [A])
    for each in (second, copy.deepcopy(second), pickle.loads(pickle.dumps(second))):
        assert (each[:22], each.receipt.repeat) == ("Nothing was done again", "loop")


def test_under_each_call_only_a_call_that_was_answered_may_be_made_again(desk):
    desk.box.apply(bag=kind(each_call=True))
    call = desk.block()
    assert [how(call(A, "bag")) for _ in range(2)] == ["done", "done"]
    desk.provider.then(act_then("close"))
    assert [how(call(A, "bag")) for _ in range(2)] == ["in_doubt", "loop"]
    impatient = desk.block("M-2", conversation="T-2", wait=0)
    desk.provider.holding = True
    assert [impatient(B, "bag").receipt.outcome for _ in range(2)] == ["created", "duplicate"]
    desk.provider.holding = False
    assert desk.sent("bag") == [A, A, A, B]


def test_a_rerun_that_gives_credit_instead_is_stopped_and_told_of_the_refund(desk):
    desk.block()(A)
    stopped = desk.block()(A, "credit")
    assert (how(stopped), '{"id":1}' in str(stopped)) == ("other_choice", True)
    assert (desk.sent(), desk.sent("credit")) == ([A], [])


def test_a_rerun_that_has_been_told_may_go_on_with_other_kinds_and_insist_on_its_own(desk):
    desk.box.apply(refund=kind(), credit=kind(), mail=kind())
    desk.block()(A)
    call = desk.block()
    made = [call(B, "credit"), call({}, "mail"), call(B, "credit"), call(B), call(B)]
    assert list(map(how, made)) == [
        "other_choice",
        "done",
        "done",
        "other_choice",
        "awaiting_approval",
    ]
    assert (desk.sent(), desk.sent("credit")) == ([A], [B])


@pytest.mark.parametrize("second", [{"resumed": True}, {"name": "billing"}, {"kinds": ["credit"]}])
def test_a_resumed_run_or_another_agent_is_no_rerun(desk, second):
    desk.block()(A)
    assert how(desk.block(**second)(B, "credit")) == "done"


@pytest.mark.parametrize(("policy", "second"), [(None, "same_request"), ([], "loop")])
def test_the_next_message_does_not_pay_the_same_refund_again(desk, policy, second):
    desk.box.apply(refund=kind(policy=policy))
    first = desk.block()(A)
    assert how(desk.block("M-2")(A)) == second
    desk.box.cli("approve", first.receipt.id)
    assert (desk.sent(), desk.box.counts()) == ([A], {"done": 1})


def test_the_same_request_is_new_after_an_hour_or_in_another_conversation(desk):
    desk.block()(A)
    desk.pass_minutes(59)
    assert how(desk.block("M-2")(A)) == "same_request"
    desk.pass_minutes(2)
    assert how(desk.block("M-2")(A)) == "same_request"  # A redelivery is judged as the first was.
    assert [how(desk.block(*each)(A)) for each in (["M-3"], ["M-4", None, "T-2"])] == ["done"] * 2


def test_of_two_deliveries_that_correct_one_refusal_one_is_paid(desk):
    first, second = desk.block(), desk.block()
    first(TOO_MUCH), second(TOO_MUCH)
    with ThreadPoolExecutor() as pool:
        made = [pool.submit(call, A | {"cents": n}) for call, n in ((first, 4000), (second, 4500))]
    assert sorted(how(each.result()) for each in made) == ["done", "other_choice"]
    assert len(desk.sent()) == 1


def test_a_refund_of_another_order_does_not_correct_a_refusal(desk):
    refused, other = desk.block(), desk.block()
    refused(TOO_MUCH)
    assert how(other(B)) == "done"
    again = desk.block()(TOO_MUCH).receipt
    assert (again.state, again.result, desk.box.get(1).followed_by) == ("failed", None, None)
    assert (refused(B).receipt.result, refused(A).receipt.result) == ({"id": 1}, {"id": 2})


def test_two_deliveries_in_opposite_orders_pay_both_once(desk):
    first, second = desk.block(), desk.block()
    made = [first(A), second(B), first(B), second(A)]
    assert list(map(how, made)) == ["done", "other_choice", "done", "rerun"]
    desk.pass_minutes(10)
    assert (desk.sent(), desk.box.counts()) == ([A, B], {"done": 2})


@pytest.mark.parametrize("keys", [{}, {"several": 5}, {"each_call": True}])
@pytest.mark.parametrize("again", [{"note": "Sorry."}, {"ticket_id": 8}, {"order": "a-1."}])
def test_a_call_in_doubt_is_not_sent_again_in_other_words(desk, keys, again):
    desk.box.apply(refund=kind(**keys))
    desk.provider.then(act_then("close"))
    call, first = desk.block(), A | {"note": "Sorry", "ticket_id": 7}
    assert (how(call(first)), how(call(first | again))) == ("in_doubt", "same_things")
    assert desk.sent() == [first]


LINE = {"type": "object", "properties": {"unit": {"default": "box"}}}
ORDER_SCHEMA = {
    "type": "object",
    "properties": {"line": {"$ref": "#/$defs/Order%20Line"}, "rush": {}},
    "$defs": {"Order Line": LINE},
}


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [({"line": {}}, {"line": {"unit": "box"}}, True), ({"rush": True}, {"rush": 1}, False)],
)
def test_plans_and_tools_compare_alike(desk, first, second, is_equal):
    desk.box.apply(order=kind(schema=ORDER_SCHEMA, fill_defaults=False))
    plan, call = desk.box.outbox.plan("P-1"), desk.block()
    plan.call("order", first), call(first, "order")
    assert (plan.call("order", second).ok, call(second, "order").ok) == (is_equal, is_equal)
    assert len(plan.record().effects) == 1
    assert desk.sent("order") == [first, first]


NAMED = {
    "type": "object",
    "properties": {"cabin": {"enum": ["economy", "business"]}},
    "additionalProperties": True,
}


@pytest.mark.parametrize(
    ("first", "second", "are_other_things"),
    [
        ({"to": "ana@example.com"}, {"to": "bo@example.com"}, True),
        ({"legs": [{"date": "2027-01-05"}]}, {"legs": [{"date": "2027-01-06"}]}, True),
        ({"orderId": 1}, {"orderId": 2}, True),
        ({"flight_number": 1}, {"flight_number": 2}, True),
        ({"skus": ["a", "b"], "n": 1}, {"skus": ["b", "a"], "n": 2}, False),
        ({"order": "A"}, {"order": "A", "coupon": "X1"}, False),
        ({"id": "003A0000001abcD"}, {"id": "003A0000001abcd"}, True),
        ({"order": "#W1", "n": 1}, {"order": "w1", "n": 2}, False),
        ({"cents": 1}, {"cents": 2}, False),
        ({"amount": "50"}, {"amount": "45"}, False),
        ({"message": {"value": "Hi"}}, {"message": {"value": "Hello"}}, False),
        ({"amount": "12.50"}, {"amount": "12.00"}, False),
        ({"amount_paid": 1}, {"amount_paid": 2}, False),
        ({"to": "Ana Ruiz"}, {"to": "A. Ruiz"}, False),
        ({"greets": "你好"}, {"greets": "您好"}, False),
        ({"reason": "late"}, {"reason": "delayed"}, False),
        ({"cabin": "economy"}, {"cabin": "business"}, False),
    ],
)
def test_only_a_name_tells_two_calls_apart(desk, first, second, are_other_things):
    desk.box.apply(refund=kind(schema=NAMED))
    call = desk.block()
    call(first)
    assert how(call(second)) == ("done" if are_other_things else "same_things")


def test_with_one_per_its_fields_alone_tell_calls_apart(desk):
    desk.box.apply(refund=kind(one_per=["order"]))
    call = desk.block()
    made = [call(A | {"card": "c1"}), call(B | {"card": "c1"}), call(A | {"card": "c2"})]
    assert list(map(how, made)) == ["done", "done", "same_things"]


def test_a_rewording_in_may_differ_is_absorbed_and_is_no_bare_result(desk):
    desk.box.apply(refund=kind(may_differ=["note"]))
    first = desk.block()
    first(A | {"note": "Sorry"})
    for call in (first, desk.block()):
        told = call(A | {"note": "We regret it"})
        assert ('note = "Sorry"' in str(told), told.receipt.answers_this_call) == (True, False)
    assert len(desk.sent()) == 1


def test_a_call_that_is_made_again_after_a_stop_goes_to_a_person_beside_its_twin(desk):
    call, more = desk.block(), A | {"cents": 600}
    made = [call(A), call(more), call(more), call(more)]
    assert list(map(how, made)) == ["done", "same_things", "awaiting_approval", "loop"]
    assert ("effect 1" in made[2].receipt.reason, desk.sent()) == (True, [A])
    desk.box.cli("approve", made[2].receipt.id)
    assert desk.sent() == [A, more]


def test_a_doubt_leaves_denials_and_named_approvers_as_they_are(desk):
    rules = [
        {"name": "large", "when": "payload.cents > 900", "then": "deny"},
        {"name": "medium", "when": "payload.cents > 500", "then": "review", "approvers": ["ana"]},
        {"name": "small", "then": "allow"},
    ]
    desk.box.apply(refund=kind(policy=rules))
    for key, cents, state in (("M-1", 1000, "rejected"), ("M-2", 600, "awaiting_approval")):
        call = desk.block(key, conversation=key)
        *_, last = call(A), call(A | {"cents": cents}), call(A | {"cents": cents})
        assert how(last) == state
    assert "ana" in desk.box.cli("approve", last.receipt.id, "--by", "bo").err
    assert desk.sent() == [A, A]


def test_after_ten_minutes_a_stopped_call_with_a_new_name_goes_to_a_person(desk):
    desk.block()(A)
    desk.block()(B), desk.block()(A | {"cents": 600})
    desk.pass_minutes(9)
    assert desk.box.counts() == {"done": 1}
    desk.pass_minutes(1)
    assert (desk.box.reaches(2, "awaiting_approval").payload, desk.sent()) == (B, [A])
    assert desk.box.counts() == {"done": 1, "awaiting_approval": 1}


@pytest.mark.parametrize("command", ["undo", "erase", "cancel"])
def test_a_stopped_call_is_not_taken_up_once_its_event_is_withdrawn(desk, command):
    desk.block()(A)
    desk.block()(B | {"note": "private-words"})
    if command == "cancel":
        desk.box.sql("SELECT oncebox.cancel('refund', 'M-1')")
    else:
        desk.box.cli(command, "M-1")
    desk.pass_minutes(10)
    assert desk.box.counts() == {"done": 1}
    assert ("private-words" in desk.box.everything_stored()) == (command != "erase")


@pytest.mark.parametrize("since", ["ten minutes", "a later message"])
def test_a_reruns_own_correction_is_doubtful_once_the_refusal_is_old(desk, since):
    desk.block()(TOO_MUCH)
    desk.pass_minutes(11) if since == "ten minutes" else desk.block("M-2")(A | {"cents": 400})
    call, before = desk.block(), desk.sent()
    assert [how(call(TOO_MUCH)), how(call(A))] == ["rerun", "late_correction"]
    assert desk.sent() == before


@pytest.mark.parametrize("again", [SEATS[0], SEATS[1]])
def test_a_resumed_model_is_asked_whether_it_means_an_earlier_call_again(desk, again):
    desk.box.apply(seat=kind(each_call=True))
    first, resumed = desk.block(), desk.block(resumed=True)
    first(SEATS[0], "seat", "c1"), first(SEATS[1], "seat", "c2")
    made = [resumed(again, "seat", call_id) for call_id in ("c3", "c4")]
    assert list(map(how, made)) == ["same_request", "done"]
    assert how(desk.block(resumed=True)(SEATS[0], "seat")) == "rerun"  # A node runs from its start.
    assert desk.sent("seat") == [*SEATS[:2], again]


def test_a_stopped_call_is_taken_up_only_by_itself(desk):
    call = desk.block()
    for title in ("Login", "Typo", "Slow"):
        call({"repo": "acme/web", "title": title})
    open_stops = "SELECT payload ->> 'title' FROM oncebox.stopped_call WHERE effect_id IS NULL"
    assert desk.box.sql(open_stops) == [("Typo",)]


@pytest.mark.parametrize(
    ("first", "second", "answer"),
    [
        (A | {"reason": "Damaged"}, A | {"reason": "It was damaged"}, "same_request"),
        (A | {"reason": "Damaged"}, A | {"reason": "Late", "cents": 100}, "done"),
        ({"ticket_id": 7, "note": "Called"}, {"ticket_id": 7, "note": "Called back"}, "done"),
    ],
)
def test_the_next_message_may_give_the_same_request_another_reason(desk, first, second, answer):
    desk.block()(first)
    assert how(desk.block("M-2")(second)) == answer


def test_a_stop_names_the_seat_that_a_later_message_chose(desk):
    *_, last = [desk.block(f"M-{n}")(seat) for n, seat in enumerate(SEATS)]
    assert (how(last), '"14C"' in str(last)) == ("same_request", True)


def test_a_plan_means_each_call_of_such_a_kind(desk):
    desk.box.apply(seat=kind("upsert"))
    plan = desk.box.outbox.plan("M-1")
    assert [plan.call("seat", each).ok for each in SEATS] == [True] * 3
    plan.record()
    assert (len(desk.sent("seat")), desk.box.counts()) == (3, {"done": 3})


def test_a_stop_about_something_else_does_not_let_a_rerun_give_credit(desk):
    desk.box.apply(refund=kind(), credit=kind(), mail=kind())
    desk.block()(A)
    call = desk.block()
    made = [call({}, "mail"), call(A, "credit"), call({"order": "A-1"}, "mail")]
    assert (list(map(how, made[:2])), desk.sent("credit")) == (["other_choice"] * 2, [])


def test_locking_again_after_an_unlock_is_no_loop(desk):
    desk.box.apply(lock=kind(), unlock=kind())
    call = desk.block()
    made = [call({"door": "front"}, each) for each in ("lock", "unlock", "lock", "lock")]
    assert list(map(how, made)) == ["done", "done", "same_request", "awaiting_approval"]
    assert "unlock (effect 2)" in str(made[2])


def test_a_call_id_gets_its_answer_again_and_only_with_equal_arguments(desk):
    desk.box.apply(refund=kind(each_call=True))
    call = desk.block()
    results = [call(each, call_id="c1").receipt.result["id"] for each in (A, A, B, A)]
    assert (results, call(A, call_id="c2").receipt.result) == ([1, 1, 2, 1], {"id": 3})


def test_running_a_stopped_call_again_under_its_id_is_not_insisting(desk):
    call = desk.block()
    call(A)
    assert [how(call(A | {"cents": 1}, call_id="c1")) for _ in range(2)] == ["same_things"] * 2


@pytest.mark.parametrize(
    "kinds",
    [
        {"refund": http_kind("at_most_once", {"json": BODY["json"] | {"id": "{{ key }}"}})},
        {"refund": kind(), "mail": kind(after=["refund"])},
        {"refund": kind(several=1)},
    ],
)
def test_some_kinds_stay_at_one_effect_and_are_corrected_in_place(desk, kinds):
    desk.box.apply(**kinds)
    call = desk.block()
    made = [call(each).receipt for each in (TOO_MUCH, A, B)]
    assert [(each.id, each.outcome) for each in made] == [
        (1, "created"),
        (1, "replaced"),
        (1, "conflict"),
    ]
    assert desk.sent() == [A]


def test_a_further_effects_key_never_meets_a_callers_own(desk):
    desk.block("M-1#2", conversation="T-2")(A)
    call = desk.block()
    assert [call(each).receipt.idempotency_key for each in (A, B)] == ["M-1", "M-1#3"]
    for _ in range(2):
        assert desk.box.record("refund", "M-1#3", B).idempotency_key == "M-1#3#1"
    assert desk.box.outbox.get(kind="refund", key="M-1#3").event_key == "M-1#3"
    assert desk.sent() == [A, A, B, B]


def test_past_several_the_call_is_refused_and_nothing_is_recorded(desk):
    desk.box.apply(refund=kind(several=2))
    call = desk.block()
    *_, last = [call(A | {"cents": cents}) for cents in (1, 2, 3)]
    assert (last.ok, "as often as one event allows" in str(last)) == (False, True)
    desk.pass_minutes(10)
    assert (len(desk.sent()), desk.box.counts()) == (2, {"done": 2})


@pytest.mark.parametrize("field", ["execution", "call_id"])
@pytest.mark.parametrize("value", ["", " ", "x" * 256, "None", "{{ $json.id }}", 7, ["x"]])
def test_a_malformed_execution_or_call_id_is_an_error(box, field, value):
    box.apply(refund=kind())
    with pytest.raises(oncebox.InvalidInput, match=field):
        box.record("refund", "M-1", A, run={"execution": "x", field: value})
    assert box.counts() == {}


def test_a_call_id_needs_an_execution_and_plain_calls_stay_at_one_effect(box):
    box.apply(refund=kind())
    with pytest.raises(oncebox.InvalidInput, match=r"needs run\.execution"):
        box.record("refund", "M-1", A, run={"call_id": "c1"})
    box.record("refund", "M-1", A)
    with pytest.raises(oncebox.Conflict):
        box.record("refund", "M-1", B)
    assert box.counts() == {"proposed": 1}
