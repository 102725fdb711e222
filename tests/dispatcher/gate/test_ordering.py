from datetime import UTC, datetime, timedelta

import pytest

import oncebox
from tests.support.http_provider import act_then, answer
from tests.support.kinds import http_kind, kind
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")

MAIL = http_kind(after=["charge"], http={"json": {"text": "Charge {{ results.charge.id }}"}})


def test_a_dependant_names_its_blocker_and_outwaits_a_failure(box, provider):
    box.apply(charge=http_kind(), mail=MAIL)
    mail = box.record("mail")
    box.record("charge", "another event")
    box.dispatch()
    assert "charge, which is not recorded" in box.reaches(mail, "waiting").reason
    box.settles(2)
    provider.then(answer(402))
    charge = box.record("charge")
    until(lambda: f"(effect {charge.id}), which is failed" in box.get(mail).reason)
    box.cli("retry", charge.id)
    box.reaches(mail, "done")
    assert provider.requests[-1].json == {"text": "Charge 2"}


def test_a_dependant_that_commits_after_its_predecessor_has_finished(box, provider):
    box.apply(charge=http_kind(), mail=MAIL)
    slow = box.connect()
    mail = box.outbox.record(slow, "mail", "ORD-1", {})
    box.dispatch()
    box.settles(box.record("charge"))
    slow.commit()
    assert box.settles(mail).state == "done"


def test_one_per_pairs_effects_up_or_gathers_their_results(box, provider):
    box.apply(
        order=http_kind(one_per=["sku"], slots=1),
        ship=http_kind(one_per=["sku"], after=["order"], http={"json": "{{ results.order }}"}),
        summary=http_kind(after=["order"], http={"json": "{{ results.order }}"}),
    )
    with box.engine.begin() as connection:
        chosen = [("order", "A"), ("order", "B"), ("ship", "B"), ("summary", "")]
        box.outbox.decide(connection, "E", [oncebox.Intent(k, {"sku": sku}) for k, sku in chosen])
    box.dispatch()
    until(lambda: box.counts() == {"done": 4})
    assert sorted(str(r.json) for r in provider.requests[2:]) == [
        "[{'id': 1}, {'id': 2}]",
        "{'id': 2}",
    ]


def test_a_cycle_is_refused(box):
    with pytest.raises(oncebox.CatalogError, match="goes in a circle"):
        box.apply(charge=http_kind(after=["mail"]), mail=MAIL)


def test_three_refunds_at_once_never_exceed_the_balance(box, provider):
    def balance(_):
        return {"left": 100 - sum(effect.json["amount"] for effect in provider.effects)}

    provider.routes["/balance"] = answer(body=balance, acts=False, delay=0.1)
    refund = http_kind(
        subject="order:{{ payload.order }}",
        facts={"order": {"http": "${PROVIDER_URL}/balance"}},
        checks=[{"that": "payload.amount <= facts.order.left", "else": "More than is left."}],
    )
    box.apply(refund=refund, goodwill=refund)
    for _ in range(3):
        box.dispatch()
    with box.engine.begin() as connection:
        kinds = {"T1": "goodwill", "T2": "refund", "T3": "goodwill"}
        intents = [oncebox.Intent(k, {"order": 7, "amount": 40}, key) for key, k in kinds.items()]
        refunds = box.outbox.record_many(connection, intents)
    assert [box.settles(each).state for each in refunds] == ["done", "done", "rejected"]
    assert len(provider.effects) == 2


def test_lines_keep_their_order_across_kinds_and_dispatchers(box, provider):
    provider.default = answer(delay=0.01)
    box.apply(**{name: http_kind(subject="{{ payload.line }}") for name in "ab"})
    for number in range(60):
        box.record("ab"[number % 7 % 2], number, {"line": number % 3, "n": number})
    for _ in range(3):
        box.dispatch()
    until(lambda: box.counts() == {"done": 60}, box.counts)
    for line in range(3):
        assert [e.json["n"] for e in provider.effects if e.json["line"] == line] == list(
            range(line, 60, 3)
        )
    assert provider.most_in_flight <= 3


def test_approval_and_doubt_hold_the_line_and_the_unready_have_not_joined_it(box, provider):
    policy = [{"name": "small", "when": "payload.amount < 100.0", "then": "allow"}]
    pay = http_kind("at_most_once", subject="one", policy=policy)
    box.apply(pay=pay, later=pay | {"after": ["never"]}, never=http_kind())
    box.record("later")
    box.record("pay", "scheduled", run_at=datetime.now(UTC) + timedelta(days=1))
    first, second = box.record("pay", "large", {"amount": 500}), box.record("pay", "small")
    provider.then(act_then("close"))
    box.dispatch()
    box.reaches(first, "awaiting_approval")
    box.cli("approve", first.id)
    box.reaches(first, "in_doubt")
    until(
        lambda: (
            box.get(second).reason == f"Waiting for effect {first.id}, which has the same subject."
        )
    )
    assert len(provider.requests) == 1
    box.cli("resolve", first.id, "--as", "done")
    assert box.settles(second).state == "done"


def test_only_what_was_never_sent_expires(box, provider):
    review = kind(http={"url": "${PROVIDER_URL}"}, policy=[])
    box.apply(review=review, charge=http_kind(), paused=http_kind())
    box.cli("pause", "paused")
    provider.then(answer(500, headers={"Retry-After": 600}))
    effects = [box.record(name) for name in ("review", "paused", "charge")]
    box.drain()
    effects.append(box.record("charge", "never looked at"))
    box.sql("UPDATE oncebox.effect SET waiting_since = now() - interval '31 days'")
    scheduled = box.record("paused", "later", run_at=datetime.now(UTC) + timedelta(days=40))
    box.dispatch()
    until(lambda: box.counts().get("cancelled") == 3)
    assert [box.get(effect).state for effect in [*effects, scheduled]] == [
        "cancelled",
        "cancelled",
        "ready",
        "cancelled",
        "proposed",
    ]
    assert (box.get(effects[0]).reason.startswith("Expired"), len(provider.requests)) == (True, 1)


def test_a_dependant_steps_out_of_the_line_for_a_later_predecessor(box, provider):
    box.apply(
        line=http_kind(one_per=["n"], subject="s"),
        ship=http_kind(after=["line"], subject="s", policy=[]),
    )
    box.record("line", payload={"n": 1})
    ship = box.record("ship")
    box.dispatch()
    box.reaches(ship, "awaiting_approval")
    box.record("line", payload={"n": 2})
    box.cli("approve", ship.id)
    assert box.settles(ship).state == "done"


def test_a_dependant_that_needs_an_erased_result_is_held(box, provider):
    box.apply(
        charge=http_kind(),
        mail=http_kind(after=["charge"], http={"json": {"r": "{{ results.charge }}"}}),
    )
    box.record("charge")
    box.drain()
    box.cli("erase", "ORD-1")
    mail = box.record("mail")
    box.drain()
    assert (box.get(mail).state, len(provider.requests)) == ("waiting", 1)
