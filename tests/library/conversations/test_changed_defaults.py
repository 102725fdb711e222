"""A repeat is known, and a new request goes out, whatever has become of a schema's defaults."""

import pytest

import oncebox
from oncebox_core import gate
from oncebox_service.mcp import key_for_call, mark_answered
from tests.library.conversations.desk import TOO_MUCH, A, how, kind


def fields(**defaults):
    declared = {name: {"default": value} for name, value in defaults.items()}
    return {"type": "object", "properties": {"order": {}, "cents": {}, "box": {}} | declared}


def nested(**defaults):
    return {"type": "object", "properties": {"to": fields(**defaults), "items": {}}}


@pytest.mark.parametrize("erased", [None, "before", "after"])
def test_a_call_is_compared_with_the_default_that_was_sent(desk, erased):
    desk.box.apply(ship=kind(schema=fields(box="small")))
    desk.block()(A, "ship")
    small, large = A | {"box": "small"}, A | {"box": "large"}
    if erased == "before":
        desk.box.cli("erase", "M-1")
    desk.box.apply(ship=kind(schema=fields(box="large")))
    if erased == "after":
        desk.box.cli("erase", "M-1")
    assert [desk.box.record("ship", "M-1", each).outcome for each in (A, small)] == [
        "duplicate"
    ] * 2
    with pytest.raises(oncebox.Conflict):
        desk.box.record("ship", "M-1", large)
    assert how(desk.block("M-2")(small, "ship")) == "same_request"
    assert how(desk.block("M-3")(large, "ship")) == "done"
    assert desk.sent("ship") == [small, large]


def test_an_unsent_effect_is_compared_with_the_default_that_it_will_get(desk):
    review = [{"name": "all", "then": "review"}]
    desk.box.apply(ship=kind(schema=fields(box="small"), policy=review))
    desk.box.reaches(desk.box.record("ship", "M-1", A).id, "awaiting_approval")
    desk.box.apply(ship=kind(schema=fields(box="large"), policy=review))
    assert desk.box.record("ship", "M-1", A | {"box": "large"}).outcome == "duplicate"


def test_a_call_id_is_known_however_its_defaults_are_spelt(desk):
    desk.box.apply(bag=kind(each_call=True, schema=nested(box="small")))
    call, first = desk.block(), {"to": A | {"box": "small"}}
    answers = [call({"to": A}, "bag", "c1"), call(first, "bag", "c1")]
    desk.box.apply(bag=kind(each_call=True, schema=nested(box="large", notify=True)))
    for again in (A, A | {"box": "small"}, A | {"box": "small", "notify": True}):
        answers.append(call({"to": again}, "bag", "c1"))
    assert ({each.receipt.id for each in answers}, desk.sent("bag")) == ({1}, [first])
    for other in ({"notify": False}, {"box": "large"}):
        call({"to": A | other}, "bag", "c1")
    assert len(desk.sent("bag")) == 3


def test_a_call_that_was_made_late_in_a_long_apply_is_known(desk, monkeypatch):
    keys = {"each_call": True, "similar": {"same": ["items"], "within": "1h"}}
    desk.box.apply(bag=kind(schema=nested(box="small"), **keys))
    call, answers = desk.block(), []

    def take_ten_minutes(tx, *_):
        tx.values("UPDATE oncebox.catalog SET applied_at = applied_at - interval '10 minutes'")
        answers.append(call({"to": A}, "bag", "c1"))

    monkeypatch.setattr(gate, "index_likenesses", take_ten_minutes)
    desk.box.apply(bag=kind(schema=nested(box="large", notify=True), **keys))
    for again in (A, A | {"box": "small"}, A | {"box": "small", "notify": True}):
        answers.append(call({"to": again}, "bag", "c1"))
    assert ([each.receipt.id for each in answers], len(desk.sent("bag"))) == ([1] * 4, 1)


def test_a_guards_call_id_is_known_although_it_spells_out_other_defaults(box):
    sent = []

    def before(order: str, size: str = "small"):
        sent.append(size)

    def after(order: str, size: str = "large", notify: bool = True):
        sent.append(size)

    for tool in (before, after):
        tool.__qualname__ = "bag"
        with box.outbox.tools("M-1", run={"execution": "x", "call_id": "c1"}):
            oncebox.guard(tool, name="bag", each_call=True)("A-1")
    assert (sent, box.value("SELECT count(*) FROM oncebox.kind_version")) == (["small"], 2)


@pytest.mark.parametrize("later", [{"box": "large", "notify": True}, {}])
@pytest.mark.parametrize("is_erased", [False, True])
def test_a_nested_field_that_both_leave_out_is_equal(desk, later, is_erased):
    desk.box.apply(ship=kind(schema=nested(box="small", notify=True)))
    desk.block()({"to": A}, "ship")
    if is_erased:
        desk.box.cli("erase", "M-1")
    desk.box.apply(ship=kind(schema=nested(**later)))
    again = {"to": A | ({"notify": True} if later else {"box": "small"})}
    assert (how(desk.block("M-2")(again, "ship")), len(desk.sent("ship"))) == ("same_request", 1)


@pytest.mark.parametrize("spelt_out", [{}, {"notify": True}])
def test_an_effect_remembers_the_calls_that_it_has_answered(desk, spelt_out):
    def apply(schema):
        reworded = kind(several=3, may_differ=["box"], schema=schema)
        desk.box.apply(refund=reworded, credit=kind(several=1, schema=schema))

    apply(fields())
    first = desk.block()
    first(A | {"box": "one"}), first(TOO_MUCH, "credit"), first(A, "credit")
    rerun = desk.block()
    assert how(rerun(A | {"box": "two"})) == "reworded"
    apply(fields(notify=True))
    assert how(rerun(A | {"box": "two"} | spelt_out)) == "loop"
    assert how(rerun(TOO_MUCH | spelt_out, "credit")) == "rerun"
    assert (len(desk.sent()), desk.sent("credit")) == (1, [A])


def test_a_gateways_unanswered_call_keeps_its_key(box):
    def key_of(payload):
        return box.outbox.database.run(key_for_call, "ship", payload, "host", 0, None, None).key

    box.apply(ship=kind(schema=fields()))
    first = key_of(A)
    box.apply(ship=kind(schema=fields(notify=True)))
    assert key_of(A) == key_of(A | {"notify": True}) == first != key_of(A | {"notify": False})
    box.outbox.database.run(mark_answered, first, True)
    assert key_of(A) != first
    unanswered = key_of(A | {"notify": True})
    box.apply(ship=kind(schema=fields(notify=False)))
    assert key_of(A | {"notify": False}) != unanswered


@pytest.mark.parametrize("block", [{"resumed": True}, {"name": "other"}])
def test_what_may_be_a_rerun_of_an_erased_call_is_doubted_under_each_call(desk, block):
    desk.box.apply(bag=kind(each_call=True, schema=nested()))
    desk.block()({"to": A}, "bag")
    desk.box.cli("erase", "M-1")
    desk.box.apply(bag=kind(each_call=True, schema=nested(notify=True)))
    answer = desk.block(**block)({"to": A | {"notify": True}}, "bag")
    assert (how(answer), len(desk.sent("bag"))) == ("same_request", 1)
    assert "it may repeat an earlier call" in str(answer)


@pytest.mark.parametrize(
    ("change", "other"),
    [
        ({"description": "Ships things.", "schema": nested(box="small")}, {"to": {"order": "B-2"}}),
        ({"schema": nested(box="small", size=1)}, {"to": A, "items": ["two plates"]}),
    ],
)
def test_only_a_field_that_a_new_default_may_explain_is_doubted(desk, change, other):
    desk.box.apply(ship=kind(schema=nested(box="small")))
    desk.block()({"to": A, "items": ["a mug"]}, "ship")
    desk.box.cli("erase", "M-1")
    desk.box.apply(ship=kind(**change))
    assert how(desk.block("M-2")({"items": ["a mug"]} | other, "ship")) == "done"
