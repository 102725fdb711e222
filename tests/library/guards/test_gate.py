"""Guarded kinds in the catalog, at the gate and under approval."""

import pytest

import oncebox
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.waiting import until

POLICY = [
    {"name": "never", "when": "payload.cents > 9000", "then": "deny"},
    {"name": "large", "when": "payload.cents > 1000", "then": "review"},
    {"name": "small", "then": "allow"},
]
TICKET = {"conversation": "T-1"}


@pytest.mark.parametrize("where", ["guard", "catalog"])
def test_a_policy_is_judged_by_a_dispatcher_and_the_tool_still_runs_in_place(
    box, store, deliver, where
):
    refund = oncebox.guard(store.refund, **({"policy": POLICY} if where == "guard" else {}))
    if where == "catalog":
        box.apply(refund={"policy": POLICY})
    box.dispatch()
    small, denied, large = deliver(
        "M-1", (refund, "A-1", 5), (refund, "B-1", 9999), (refund, "C-1", 2000)
    )
    assert (small, store.memory) == ({"id": 1}, [{"order_id": "A-1", "cents": 5}])
    assert "denies it" in denied
    assert "once it is approved, call it again" in large
    assert store.paid == [5]


def test_an_approved_effect_wakes_the_application_and_runs_corrected_for_the_next_equal_call(
    box, store, provider, deliver
):
    notify = [{"on": "approved", "kind": "wake"}]
    box.apply(refund={"policy": POLICY, "notify": notify}, wake=http_kind())
    box.dispatch()
    small, call = (refund := oncebox.guard(store.refund), "B-1", 1), (refund, "A-1", 2000)
    waiting = deliver("M-1", small, call, run=TICKET)[1].receipt
    assert box.cli("approve", waiting.id, "--set", "cents=1500").code == 0
    assert "Nobody has come for it" in box.reaches(waiting, "ready").reason
    assert until(lambda: provider.effects[1:])[0].json["effect_id"] == waiting.id
    assert "Nobody has come for it" in box.cli("show", waiting.id).out

    (ran,) = deliver("M-2", call, run=TICKET)
    assert ("cents = 1500" in ran, ran.receipt.state) == (True, "done")
    assert "cents = 1500" in deliver("M-1", small, call, run=TICKET)[1]
    assert "already recorded for this event" in deliver("M-2", call, run=TICKET)[0]
    assert "This call was not carried out" in deliver("M-3", call, run=TICKET)[0]
    assert store.paid == [1, None, 1500]


def test_a_correction_that_gave_an_error_is_not_tried_again_with_another_reason(
    box, store, provider, deliver
):
    box.apply(refund={"policy": POLICY})
    box.dispatch()
    call = (refund := oncebox.guard(store.refund)), "A-1", 2000
    box.cli("approve", waiting := deliver("M-1", call)[0].receipt.id, "--set", "cents=5")
    box.reaches(waiting, "ready")
    provider.then(answer(422, {"error": "It is closed"}))
    _, again = deliver("M-1", call, (refund, "A-1", 5, "Please, this time"))
    assert (again.receipt.conflict_cause, len(provider.requests)) == ("same_error", 1)


def test_a_reworded_call_runs_only_what_was_approved(box, deliver):
    box.dispatch()
    sent, keys = [], {"policy": [{"name": "all", "then": "review"}], "may_differ": ["text"]}
    send = oncebox.guard(lambda to, text: sent.append(text), name="send", **keys)
    deliver("M-1", (send, "ana", "Hello"))
    box.cli("approve", 1)
    deliver("M-1", (send, "ana", "Something else"))
    assert sent == ["Hello"]


@pytest.mark.parametrize("has_dispatcher", [True, False])
def test_an_effect_that_nobody_comes_for_expires(box, store, deliver, has_dispatcher):
    refund = oncebox.guard(store.refund, policy=POLICY, expires_after="1h")
    with oncebox.dispatching(database_url=box.url):
        deliver("M-1", (refund, "A-1", 2000))
        box.cli("approve", 1)
        box.reaches(1, "ready")
    box.sql("UPDATE oncebox.effect SET waiting_since = now() - interval '2h'")
    if has_dispatcher:
        box.drain()
        box.reaches(1, "cancelled")
    assert "Expired" in deliver("M-1", (refund, "A-1", 2000))[0]
    assert store.paid == []


def test_facts_are_read_again_when_the_caller_comes_late(box, store, deliver):
    box.sql("CREATE TABLE orders AS SELECT 'A-1' AS id, 5000 AS left_over")
    fact = {
        "sql": "SELECT left_over FROM orders WHERE id = :id",
        "params": {"id": "{{ payload.order_id }}"},
    }
    check = {"that": "payload.cents <= facts.order.left_over", "else": "Too little is left"}
    box.apply(refund={"policy": POLICY, "facts": {"order": fact}, "checks": [check]})
    box.dispatch()
    deliver("M-1", (refund := oncebox.guard(store.refund), "A-1", 2000))
    box.cli("approve", 1)
    box.reaches(1, "ready")
    box.sql(
        "UPDATE oncebox.effect SET gated_at = now() - interval '1h'; UPDATE orders SET left_over = 10"
    )
    assert deliver("M-2", (refund, "A-1", 10)) == [{"id": 1}]
    assert "Too little is left" in deliver("M-1", (refund, "A-1", 2000))[0]
    assert store.paid == [10]


def test_an_error_keeps_its_budget_share_frees_its_subject_and_frees_no_dependant(
    box, store, deliver
):
    budget = {"name": "day", "limit": 100, "amount": "payload.cents", "period": "24h"}
    box.apply(
        charge={"budgets": [budget], "subject": "{{ payload.customer }}"},
        receipt=http_kind(after=["charge"]),
    )
    box.dispatch()

    @oncebox.guard
    def charge(customer, cents):
        raise ValueError("No")

    deliver("M-1", (charge, "ana", 60))
    receipt = box.record("receipt", "M-1")
    assert isinstance(deliver("M-2", (charge, "ana", 30))[0], ValueError)
    assert "approval" in deliver("M-3", (charge, "ana", 30))[0]
    assert "which is errored" in box.reaches(receipt, "waiting").reason
    assert box.sql("SELECT * FROM oncebox.breaker") == []


def test_with_no_dispatcher_a_gated_call_is_not_run_and_says_why(box, store, deliver):
    (told,) = deliver("M-1", (refund := oncebox.guard(store.refund, policy=POLICY), "A-1", 5))
    assert "None is running for this kind" in told
    box.drain()
    assert (store.paid, box.get(1).state) == ([], "ready")
    assert deliver("M-1", (refund, "A-1", 5)) == [{"id": 1}]


@pytest.mark.parametrize(
    "keys",
    [
        {"policy": [{"name": "a", "when": "payload.cents >", "then": "allow"}]},
        {"policy": [{"name": "a", "then": "maybe"}]},
        {"checks": [{"that": "false", "else": "${PROVIDER_URL}"}]},
    ],
)
def test_a_guards_broken_rule_holds_its_own_effects_and_stops_no_dispatcher(
    box, store, deliver, keys
):
    box.apply(charge=http_kind())
    box.dispatch()
    assert "Mend the guard" in deliver("M-1", (oncebox.guard(store.refund, **keys), "A-1", 5))[0]
    assert box.settles(box.record()).state == "done"
    assert deliver("M-1", (oncebox.guard(store.refund, policy=POLICY), "A-1", 5), wait=60)[0] == {
        "id": 2
    }


def test_a_guard_cannot_loosen_the_catalog_or_claim_what_dispatchers_send(box, store, deliver):
    box.apply(refund={"policy": POLICY}, open_issue=http_kind())
    box.dispatch()
    loose = {"policy": [{"name": "all", "then": "allow"}], "observe": True, "each_call": True}
    refund = oncebox.guard(store.refund, **loose, repeat="upsert")
    with box.outbox.tools("M-0"):
        until(lambda: refund("Z-1", 9999))
    before = len(store.paid)
    denied, _, loop = deliver("M-1", (refund, "B-1", 9999), (refund, "A-1", 5), (refund, "A-1", 5))
    assert ("denies it" in denied, "Nothing was done again" in loop, store.paid[before:]) == (
        True,
        True,
        [5],
    )
    with pytest.raises(oncebox.Forbidden, match="Dispatchers send open_issue"):
        deliver("M-2", (oncebox.guard(store.open_issue), "Hello"))
    with pytest.raises(oncebox.InvalidInput, match="only its guarded tool can run it"):
        box.record("refund")
    assert [tool.name for tool in box.outbox.tools("M-3")] == ["open_issue"]


def test_a_catalogs_schema_is_enforced_and_a_tools_own_is_left_to_the_tool(box, store, deliver):
    refund = oncebox.guard(store.refund, one_per=["order_id"])
    assert deliver("M-1", (refund, "A-1", "5")) == [{"id": 1}]
    assert "Nothing was recorded" in deliver("M-2", (refund, None, 5))[0]
    box.apply(
        refund={"schema": {"properties": {"cents": {"maximum": 9}}, "additionalProperties": True}}
    )
    assert "cents: " in deliver("M-3", (refund, "A-1", 10))[0]
    assert store.paid == ["5"]


def test_apply_keeps_what_guards_declared_and_names_what_it_would_loosen(box, store, deliver):
    deliver("M-1", (oncebox.guard(store.refund, observe=True, one_per=["order_id"]), "A-1", 5))
    catalog = box.folder / "oncebox.yaml"

    def apply(text):
        catalog.write_text(text)
        return box.cli("apply", catalog)

    assert apply("kinds: {}").code == 0
    assert [kind.observe for kind in box.outbox.guarded_kinds()] == [True]
    assert "Added: refund" in apply("kinds:\n  refund:").out
    assert "unchanged" in apply("kinds:\n  refund:").out
    assert [(kind.observe, kind.one_per) for kind in box.outbox.guarded_kinds()] == [
        (False, ["order_id"])
    ]
    assert "only observe again" in apply("kinds: {}").err
    assert "one_per of refund cannot change" in apply("kinds: {refund: {one_per: [cents]}}").err
    assert "has no use for this" in apply("kinds: {refund: {slots: 3}}").err
    assert (
        "nobody would run this"
        in apply("kinds: {refund: {}, b: {undo: {kind: refund, payload: {}}}}").err
    )
    with pytest.raises(oncebox.InvalidInput, match="cannot change"):
        deliver("M-2", (oncebox.guard(store.refund), "A-1", 5))
