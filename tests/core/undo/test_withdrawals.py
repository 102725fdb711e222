"""What a person has undone or cancelled is never sent."""

import random
from collections import Counter
from contextlib import suppress
from functools import partial

from oncebox.errors import WrongState
from oncebox_core import interventions, undo
from oncebox_core.effects.search import Filter
from oncebox_core.interventions import Order
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.waiting import until

LATER = {"retry": {"first": "9m"}}


def test_a_failure_that_was_undone_is_not_retried(box, provider):
    box.apply(charge=http_kind())
    provider.default = answer(402)
    undone, other = box.record(key="A"), box.record(key="B")
    box.drain()
    box.cli("undo", "A", "--by", "ana")
    provider.default = answer()
    ran = box.cli("retry", "--kind", "charge")
    assert (ran.out, "Left out 1 effect" in ran.err) == ("Changed 1 effect.\n", True)
    assert "user:ana cancelled or undid" in box.cli("retry", undone.id).err
    box.drain()
    assert [box.get(each).state for each in (undone, other)] == ["failed", "done"]
    assert len(provider.effects) == 1


def test_a_cancelled_doubt_that_was_not_sent_stays_cancelled(box, provider):
    box.apply(charge=http_kind(**LATER))
    provider.then(answer(500))
    effect = box.record()
    box.drain()
    box.cli("cancel", effect.id)
    box.cli("resolve", effect.id, "--as", "not-sent")
    box.drain()
    assert (box.get(effect).state, provider.effects) == ("cancelled", [])


def test_only_its_id_retries_what_a_person_resolved_as_failed(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    provider.then(answer(500), answer(402))
    effect = box.record()
    box.drain()
    box.cli("resolve", effect.id, "--as", "failed")
    assert box.cli("retry", "--kind", "charge").out == "Changed 0 effects.\n"
    assert box.cli("retry", effect.id).code == 0
    box.drain()
    assert box.cli("retry", "--kind", "charge").out == "Changed 1 effect.\n"


def test_no_sequence_of_commands_sends_what_was_undone_or_cancelled(box, provider):
    """Many effects each get a sequence of their own, and dispatchers run between its steps."""
    chance, run, order = random.Random(13), box.outbox.database.run, Order("user:ana")
    box.apply(keyed=http_kind(**LATER), keyless=http_kind("at_most_once", **LATER))
    ids = [box.record(("keyed", "keyless")[n % 2], n, {"n": n}).id for n in range(80)]
    commands = {
        "cancel": lambda n: run(interventions.cancel, ids[n], order),
        "undo": lambda n: run(undo.undo_event, str(n), order),
        "retry": lambda n: run(interventions.retry, ids[n], order),
        "not-sent": lambda n: run(interventions.resolve, ids[n], order, "not-sent"),
        "failed": lambda n: run(interventions.resolve, ids[n], order, "failed"),
    }
    withdrawn, tried_since = set(), Counter()
    provider.default = lambda *given: answer(chance.choice([402, 429, 500]))(*given)
    for _ in range(8):
        box.make_due()
        box.drain()
        assert withdrawn.isdisjoint(request.json["n"] for request in provider.requests)
        provider.requests.clear()
        for n in range(len(ids)):
            (name,) = chance.choices(list(commands), [1, 1, 4, 4, 3])
            with suppress(WrongState):
                commands[name](n)
                tried_since[name] += n in withdrawn
                withdrawn |= {n} if name in ("cancel", "undo") else set()
        failures = run(interventions.select_for, "retry", Filter(kinds=("keyed", "keyless")))
        interventions.apply_to_all(
            box.outbox.database, failures, partial(interventions.retry, order=order)
        )
    assert (len(withdrawn) > 40, tried_since["not-sent"] > 3, tried_since["retry"]) == (
        True,
        True,
        0,
    )


def test_reversals_that_share_a_subject_do_not_wait_for_each_other(box, provider):
    undo = {"kind": "refund", "payload": {"n": "{{ payload.n }}"}}
    policy = [
        {"name": "big", "when": "payload.n == 1", "then": "review"},
        {"name": "a", "then": "allow"},
    ]
    box.apply(
        pay=http_kind(one_per=["n"], undo=undo),
        refund=http_kind(http={"url": "${PROVIDER_URL}/refunds"}, subject="one", policy=policy),
    )
    for n in (1, 2):
        box.record("pay", "E", {"n": n})
        box.drain()
    provider.then(answer(402))
    reversals = box.cli("undo", "E", "--json").json["reversals"]
    box.dispatch()
    box.reaches(reversals["2"], "failed")
    box.reaches(reversals["1"], "awaiting_approval")
    box.cli("retry", reversals["2"])
    box.reaches(reversals["2"], "waiting")
    assert box.cli("approve", reversals["1"], "--by", "ana").code == 0
    until(lambda: box.counts() == {"done": 4}, box.counts)
    assert [each.json["n"] for each in provider.effects if each.target == "/refunds"] == [2, 1]


def test_a_failed_notification_of_an_undone_event_is_not_retried(box, provider):
    box.apply(charge=http_kind(notify=[{"on": "done", "kind": "ship"}]), ship=http_kind())
    provider.then(answer(), answer(400))
    box.record()
    box.drain()
    box.cli("undo", "ORD-1")
    assert box.cli("retry", "--kind", "ship", "--json").json["changed"] == []
    assert box.counts() == {"done": 1, "failed": 1}
