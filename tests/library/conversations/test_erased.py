"""Erasing or archiving an event lets no call through that its words would have held."""

import pytest

import oncebox
from tests.library.conversations.desk import TOO_MUCH, A, B, how, kind


def test_a_reruns_second_credit_is_not_taken_for_insisting(desk, forget):
    first = desk.block(run={})
    first(A), first(B)
    forget("M-1")
    call = desk.block(run={})
    assert [how(call(each, "credit")) for each in (B, A)] == ["other_choice", "awaiting_approval"]
    assert (desk.sent(), desk.sent("credit")) == ([A, B], [])


def test_a_rerun_that_names_anything_may_name_the_refunds_order(desk, forget):
    desk.box.apply(refund=kind(), credit=kind(), mail=kind(), reply=kind())
    desk.block(run={})(A)
    forget("M-1")
    call = desk.block(run={})
    made = [call({}, "mail"), call(A, "credit"), call({"text": "All is well."}, "reply")]
    assert list(map(how, made)) == ["other_choice", "other_choice", "done"]
    assert desk.sent("credit") == []


def test_locking_again_is_no_loop_since_that_door_may_have_been_unlocked(desk, forget):
    desk.box.apply(lock=kind(), unlock=kind())
    lock, unlock = {"door": {"id": "Front"}}, {"doors": ["front", "back"]}
    first, rerun = desk.block(run={}), desk.block(run={})
    first(lock, "lock"), first(unlock, "unlock")
    forget("M-1")
    rerun(lock, "lock"), rerun(unlock, "unlock")
    assert [how(rerun(lock, "lock")) for _ in range(2)] == ["same_request", "awaiting_approval"]


def test_a_stop_that_may_be_for_a_loop_lets_no_other_choice_through(desk, forget):
    desk.box.apply(refund=kind(), mail=kind(), ticket=kind(), reply=kind())
    first, rerun = desk.block(run={}), desk.block(run={})
    first(A), first(B, "mail"), first(B, "ticket")
    forget("M-1")
    rerun(A), rerun(B, "mail")
    assert [how(rerun(A)), how(rerun({}, "reply"))] == ["other_choice"] * 2


@pytest.mark.parametrize("call_ids", [("c1", "c2"), ("c3", "c4")])
def test_a_resumed_model_that_is_stopped_once_has_not_heard_of_every_bag(desk, forget, call_ids):
    desk.box.apply(bag=kind(each_call=True))
    first, resumed = desk.block(run={}), desk.block(run={}, resumed=True)
    first(A, "bag", "c1"), first(B, "bag", "c2")
    forget("M-1")
    resumed(A, "bag", call_ids[0]), resumed(B, "bag", call_ids[1])
    assert desk.sent("bag") == [A, B]


@pytest.mark.parametrize("keys", [{"several": 3}, {"each_call": True}])
def test_a_late_correction_is_still_doubtful(desk, forget, keys):
    desk.box.apply(refund=kind(**keys))
    desk.block(run={})(TOO_MUCH)
    desk.pass_minutes(11)
    forget("M-1")
    call = desk.block(run={})
    refusal = call(TOO_MUCH)
    assert (how(refusal), "retry" in str(refusal)) == ("rerun", False)
    assert (how(call(A)), desk.sent()) == ("late_correction", [])


def test_a_programs_late_correction_is_no_further_effect(desk, forget):
    box = desk.box
    box.apply(refund=kind(several=3, may_correct=True))
    box.record("refund", "M-1", TOO_MUCH)
    box.comes_to_rest()
    desk.pass_minutes(11)
    forget("M-1")
    with pytest.raises(oncebox.Conflict), box.engine.begin() as connection:
        box.outbox.record_many(connection, [oncebox.Intent("refund", A, "M-1")])
    assert desk.sent() == []


@pytest.mark.parametrize("again", [A, A | {"note": "Damaged"}])
def test_the_next_message_may_leave_out_the_reason(desk, again):
    desk.block()(A | {"reason": "Damaged"})
    desk.box.cli("erase", "M-1")
    assert (how(desk.block("M-2")(again)), len(desk.sent())) == ("same_request", 1)


def reship(**defaults):
    fields = {"order": {}, "speed": {"type": "string"}, "box": {"default": "small"}}
    fields |= {name: {"default": value} for name, value in defaults.items()}
    rules = [
        {"name": "dear", "when": "payload.speed == 'express'", "then": "review"},
        {"name": "cheap", "then": "allow"},
    ]
    schema = {"type": "object", "properties": fields | {"note": {"default": ""}}}
    return kind(schema=schema, policy=rules, may_differ=["note"])


CORRECTED = {"order": "A-1", "speed": "standard"}
NEW_DEFAULTS = [{}, {"notify": True, "box": "large"}]


def correct_a_reship(desk, **block):
    desk.box.apply(reship=reship())
    desk.block(wait=0, **block)(CORRECTED | {"speed": "express"}, "reship")
    desk.box.reaches(1, "awaiting_approval")
    desk.box.cli("approve", 1, "--set", "speed=standard")
    desk.box.reaches(1, "done")


@pytest.mark.parametrize("new_defaults", NEW_DEFAULTS)
def test_a_later_call_may_ask_for_what_an_approver_made_of_it(desk, forget, new_defaults):
    correct_a_reship(desk, run={})
    forget("M-1")
    desk.box.apply(reship=reship(**new_defaults))
    calls = [CORRECTED, CORRECTED | {"box": "small"}, CORRECTED | {"box": "huge"}]
    answers = [how(desk.block(run={})(each, "reship")) for each in calls]
    assert answers == ["rerun", "rerun", "other_choice"]
    assert len(desk.sent("reship")) == 1


@pytest.mark.parametrize("new_defaults", NEW_DEFAULTS)
@pytest.mark.parametrize("spelt_out", [{}, {"box": "small"}])
def test_the_next_message_may_ask_for_what_an_approver_made_of_it(desk, new_defaults, spelt_out):
    correct_a_reship(desk)
    desk.box.cli("erase", "M-1")
    desk.box.apply(reship=reship(**new_defaults))
    assert how(desk.block("M-2")(CORRECTED | spelt_out, "reship")) == "same_request"
    assert len(desk.sent("reship")) == 1


@pytest.mark.parametrize("is_erased", [False, True])
def test_the_next_message_may_ask_for_that_with_another_reason(desk, is_erased):
    rules = [
        {"name": "large", "when": "payload.cents > 900", "then": "review"},
        {"name": "small", "then": "allow"},
    ]
    desk.box.apply(refund=kind(policy=rules))
    desk.block(wait=0)(A | {"cents": 2000, "reason": "It came broken"})
    desk.box.reaches(1, "awaiting_approval")
    desk.box.cli("approve", 1, "--set", "cents=500")
    desk.box.reaches(1, "done")
    if is_erased:
        desk.box.cli("erase", "M-1")
    again = A | {"reason": "Arrived broken"}
    assert (how(desk.block("M-2")(again)), len(desk.sent())) == ("same_request", 1)
    assert how(desk.block("M-3")(again | {"cents": 400})) == "done"


def parcel(**defaults):
    fields = {name: {"default": value} for name, value in defaults.items()}
    return {"type": "object", "properties": {"order": {}, "cents": {}, "box": {}} | fields}


@pytest.mark.parametrize("first", [{}, {"box": "small"}])
def test_a_later_call_may_spell_out_defaults_that_are_new(desk, forget, first):
    desk.box.apply(ship=kind(schema=parcel(box="small")))
    desk.block(run={})(A | first, "ship")
    forget("M-1")
    desk.box.apply(ship=kind(schema=parcel(box="large", notify=True)))
    again = A | first | {"notify": True}
    calls = [again, again | {"box": "large"}, again | {"notify": False}]
    answers = [how(desk.block(run={})(each, "ship")) for each in calls]
    assert answers == ["rerun", "other_choice", "other_choice"]
    assert desk.box.record("ship", "M-1", again).outcome == "duplicate"
    assert len(desk.sent("ship")) == 1


PLACES = {
    "top": (lambda schema: schema, lambda value: value),
    "object": (lambda schema: {"properties": {"to": schema}}, lambda value: {"to": value}),
    "list": (
        lambda schema: {"properties": {"all": {"items": schema}}},
        lambda value: {"all": [value]},
    ),
}


@pytest.mark.parametrize(("in_schema", "in_call"), PLACES.values(), ids=PLACES)
def test_the_next_message_may_spell_out_defaults_that_are_new(desk, in_schema, in_call):
    def apply(**defaults):
        fields = in_schema(parcel(**defaults))["properties"] | {"cents": {}}
        desk.box.apply(ship=kind(schema={"type": "object", "properties": fields}))

    apply(size=1)
    assert how(desk.block()(in_call({"order": "A-1", "box": "small"}), "ship")) == "done"
    desk.box.cli("erase", "M-1")
    assert how(desk.block("M-2")(in_call({"order": "B-2"}), "ship")) == "done"
    apply(size=1, box="small", notify=True)
    again = in_call({"order": "A-1", "box": "small", "notify": True})
    assert how(desk.block("M-3")(again, "ship")) == "same_request"
    assert how(desk.block("M-4")(again | {"cents": 2}, "ship")) == "done"


def test_the_trace_has_a_call_that_an_erased_effect_or_another_kind_stopped(desk):
    desk.block()(A), desk.block("M-3")(B)
    desk.box.cli("erase", "M-1")
    for key, kind_, asked in (("M-2", "refund", A), ("M-3", "credit", B)):
        run = {"id": f"R-{key}", "conversation": "T-1", "workflow": "desk", "cost": 2}
        desk.block(key, run=run)(asked, kind_)
        trace = desk.box.cli("trace", run["id"], "--json").json
        decision = trace["effects"][0]["decision"]
        assert (trace["workflow"], trace["cost"]) == ("desk", 2)
        assert (decision["stopped"], decision["asked"]) == (kind_, asked)


def test_an_erased_events_words_are_not_stored_again_beside_another_events_twin(desk):
    desk.block()(A | {"reason": "It came broken"})
    run = {
        "id": "R-2",
        "conversation": "T-1",
        "recommendations": [{"source": "chat", "evidence": "Ana asked"}],
    }
    call, again = desk.block("M-2", run=run), A | {"reason": "Ana asked for it"}
    call(again), call(B)
    traced = desk.box.cli("trace", "R-2", "--json").json["effects"][0]["decision"]
    assert (traced["asked"], traced["recommendations"]) == (again, run["recommendations"])
    desk.box.cli("erase", "M-2")
    has_words = """SELECT count(*) FROM (SELECT s::text FROM oncebox.stopped_call s
        UNION ALL SELECT h::text FROM oncebox.history h) each (line) WHERE line ~ 'Ana asked'"""
    assert desk.box.value(has_words) == 0
    assert how(desk.block("M-2", run=run)(again)) == "other_choice"
    assert desk.box.value(has_words) == 0


def test_an_erased_effect_is_still_a_twin(desk):
    desk.box.apply(refund=kind(similar={"same": ["order"], "within": "7d", "then": "review"}))
    desk.block()(A)
    desk.box.cli("erase", "M-1")
    assert how(desk.block("M-2", conversation="T-2")(A)) == "awaiting_approval"
    assert desk.sent() == [A]


def test_an_answer_speaks_of_no_result_that_is_gone(desk, forget):
    assert "use its result" in str(desk.block(run={})(A))
    forget("M-1")
    assert str(desk.block(run={})(A)).endswith("is done; do not call it again.")
