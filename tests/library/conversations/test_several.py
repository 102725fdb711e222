from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import oncebox
from tests.support.http_provider import answer
from tests.support.kinds import http_kind


@pytest.fixture(autouse=True)
def catalog(box):
    box.apply(refund=http_kind(several=3, may_differ=["note"], may_correct=True))


def test_each_call_of_one_execution_is_an_effect_up_to_the_limit(box, provider, call):
    made = [call(1, note=note) for note in "abbcd"]
    assert [each.idempotency_key for each in made[:4]] == ["M-1", "M-1#2", "M-1#2", "M-1#3"]
    assert (made[4].outcome, "as often as one event allows" in made[4].message) == (
        "conflict",
        True,
    )
    assert ("`several: 3`" in made[4].advice, "advice" in made[4].as_json()) == (True, False)
    assert [each.json["note"] for each in provider.effects] == ["a", "b", "c"]


def test_a_rerun_is_matched_before_it_may_add(box, provider, call):
    call(1, note="a"), call(2, note="b")
    assert call(3, "y").conflict_cause == "other_choice"
    reworded = call(2, "y", note="B")
    assert (reworded.idempotency_key, reworded.stands) == ("M-1#2", {"payload": {"note": "b"}})
    assert [call(n, "y", note=note).id for n, note in ((2, "B"), (1, "a"))] == [reworded.id, 1]
    assert (call(3, "y").outcome, provider.numbers()) == ("created", [1, 2, 3])


def test_without_an_execution_only_the_first_call_and_its_repeats_pass(box, provider, call):
    assert [call(1, None, note="a").outcome for _ in range(2)] == ["created", "duplicate"]
    for other in (call(1, None, note="b"), call(2, None)):
        assert (other.outcome, "X-Agent-Execution" in other.message) == ("conflict", True)
    assert provider.numbers() == [1]


@pytest.mark.parametrize("execution", ["x", "y"])
@pytest.mark.parametrize("since", ["redone", "lapsed"])
def test_a_refusal_that_was_let_go_is_revived_only_by_a_person(
    box, provider, call, since, execution
):
    call(500)
    if since == "redone":
        call(50, key="M-2")
    else:
        box.sql("UPDATE oncebox.effect SET finished_at = now() - interval '11 minutes'")
    stopped, again = call(51, execution), call(51, execution)
    assert (stopped.conflict_cause, again.state) == ("late_correction", "awaiting_approval")
    assert provider.numbers() == [50] * (since == "redone")


def test_keys_that_end_in_a_number_are_refused(box, call):
    box.apply(refund=http_kind(several=3), line=http_kind(several=2, one_per=["sku"]))
    for key in ("T#2", "k" * 254):
        with pytest.raises(oncebox.InvalidInput, match="key"):
            call(1, key=key)
        with pytest.raises(oncebox.InvalidInput, match="leave room"):
            box.outbox.tools(key)
    assert "sku: must not end in #" in str(box.outbox.tools("M-1").call("line", {"sku": "A#2"}))
    keys = [call(n, kind="line", sku=sku).idempotency_key for n, sku in enumerate("ABA")]
    assert keys == ["M-1/A", "M-1/B", "M-1/A#2"]


def test_adding_or_dropping_several_mixes_up_no_events(box, provider, call):
    box.apply(refund=http_kind())
    call(1, key="T#2")
    box.apply(refund=http_kind(several=2))
    assert [call(n, key="T").idempotency_key for n in (2, 3)] == ["T", "T#3"]
    box.apply(refund=http_kind())
    assert call(4, key="T#3").idempotency_key == "T#3#1"
    assert provider.numbers() == [1, 2, 3, 4]


def test_a_batch_a_decision_and_a_plan_are_each_one_execution(box):
    def effects(key=None):
        return [oncebox.Intent("refund", {"n": n}, key) for n in (1, 2)]

    with box.engine.begin() as connection:
        for outcome in ("created", "duplicate"):
            assert [e.outcome for e in box.outbox.record_many(connection, effects("A"))] == [
                outcome
            ] * 2
        assert len(box.outbox.decide(connection, "B", effects()).effects) == 2
    plan = box.outbox.plan("C")
    assert [plan.call("refund", {"n": n}).ok for n in (1, 1, 2, 3, 4)] == [True] * 4 + [False]
    assert [each.idempotency_key for each in plan.record().effects] == ["C", "C#2", "C#3"]


def test_racing_executions_add_each_effect_once(box):
    def deliver(number):
        tools = box.outbox.tools("M-1", wait=0)
        return [tools.call("refund", {"n": n, "note": str(number)}).receipt.id for n in (1, 2)]

    with ThreadPoolExecutor(5) as pool:
        assert len({tuple(ids) for ids in pool.map(deliver, range(20))}) == 1
    assert box.counts() == {"proposed": 2}


def test_a_snapshot_that_lacks_anothers_effect_must_try_again(box, call):
    call(1)
    connection = box.connect()
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.execute("SELECT 1")
    call(2)
    with pytest.raises(psycopg.errors.SerializationFailure):
        box.outbox.record(connection, "refund", "M-1", {"n": 3}, run={"execution": "x"})


@pytest.mark.parametrize("one_per", [[], ["sku"]])
def test_a_dependant_gets_the_results_as_a_list(box, provider, call, one_per):
    mail = http_kind(after=["refund"], one_per=one_per, http={"json": "{{ results.refund }}"})
    box.apply(refund=http_kind(several=2, one_per=one_per), mail=mail)
    call(1, sku="A"), call(2, sku="A"), call(3, key="M-2", sku="A")
    provider.default = answer()
    call(0, kind="mail", sku="A"), call(9, key="M-2", kind="mail", sku="A")
    assert [each.json for each in provider.effects[3:]] == [[{"id": 1}, {"id": 2}], [{"id": 3}]]
