import sys
import types

import pytest

from tests.support.http_provider import act_then, answer
from tests.support.kinds import REFERENCE, http_kind, ledger_lookup
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")


@pytest.fixture
def doubtful(box, provider):
    def doubtful(behaviour, repeat="at_most_once", retry=None, **lookup):
        keys = {"retry": retry} if retry else {}
        box.apply(
            charge=http_kind(repeat, REFERENCE, lookup=ledger_lookup(provider, **lookup), **keys)
        )
        provider.then(behaviour)
        box.dispatch()
        return box.record()

    return doubtful


def test_found_settles_it_with_the_result(box, provider, doubtful):
    effect = box.reaches(doubtful(act_then("reset")), "done")
    assert (effect.result, box.events(effect)[-2:], len(provider.effects)) == (
        {"id": 1},
        ["unknown", "found"],
        1,
    )


def test_not_found_proves_nothing_and_lookups_back_off(box, provider, doubtful):
    effect = doubtful(answer(500))
    until(lambda: box.events(effect).count("looked_up") >= 2)
    box.sql("UPDATE oncebox.effect SET state_since = now() - interval '9 days', due_at = now()")
    until(lambda: box.value("SELECT due_at > now() + interval '50 minutes' FROM oncebox.effect"))
    assert (box.get(effect).state, box.get(effect).attempt) == ("in_doubt", 1)


def test_it_is_sent_again_only_once_absence_is_reliable(box, provider, doubtful):
    effect = box.reaches(doubtful(answer(500), absent_after="2s"), "done")
    at = {entry.event: entry.at for entry in box.history(effect)}
    assert (at["found_absent"] - at["unknown"]).total_seconds() >= 2
    assert (effect.attempt, len(provider.effects)) == (2, 1)


@pytest.mark.parametrize("reply", [answer(503), answer(body={"error": "?"}, acts=False)])
def test_a_lookup_without_a_clear_answer_is_never_absence(box, provider, doubtful, reply):
    box.apply(
        charge=http_kind(
            "at_most_once", REFERENCE, lookup=ledger_lookup(provider, absent_after="1ms")
        )
    )
    provider.routes["/search"] = reply
    provider.then(answer(500))
    effect = box.record()
    box.dispatch()
    until(lambda: box.events(effect).count("looked_up") >= 2)
    assert (box.get(effect).state, box.get(effect).attempt) == ("in_doubt", 1)


def test_absence_honours_a_cancel_and_the_window_is_shown(box, provider, doubtful):
    keyed = {"key_header": "Idempotency-Key", "remembered_for": "24h"}
    effect = box.reaches(
        doubtful(answer(500), keyed, {"first": "9m"}, absent_after="100ms"), "ready"
    )
    assert (effect.window_closes_at - effect.doubt_since).total_seconds() == 86400
    assert "Safe to repeat until" in box.cli("show", effect.id).out
    box.cli("cancel", effect.id)
    assert box.reaches(effect, "cancelled").attempt == 1


def test_resending_ends_at_give_up_after(box, provider, doubtful):
    provider.default = answer(500)
    effect = doubtful(answer(500), retry={"give_up_after": "1s"}, absent_after="400ms")
    assert "Gave up" in box.reaches(effect, "failed").reason


def test_sql_and_python_lookups(box, provider, monkeypatch):
    monkeypatch.setitem(sys.modules, "erp", types.SimpleNamespace(find=lambda params: params))
    params = {"key": "{{ key }}"}
    provider.default = answer(500)
    box.apply(
        a=http_kind("at_most_once", lookup={"sql": "select :key as key", "params": params}),
        b=http_kind("at_most_once", lookup={"python": "erp:find", "params": params}),
    )
    box.dispatch()
    assert [box.reaches(box.record(kind), "done").result for kind in "ab"] == [{"key": "ORD-1"}] * 2


def test_a_lookup_that_is_added_later_resends_nothing_that_it_cannot_see(box, provider):
    box.apply(charge=http_kind("at_most_once", {"headers": {"X-Reference": "none"}}))
    provider.then(act_then("close"))
    effect = box.record()
    box.drain()
    box.apply(
        charge=http_kind(
            "at_most_once", REFERENCE, lookup=ledger_lookup(provider, absent_after="1ms")
        )
    )
    box.drain()
    assert ("may lack the reference" in box.get(effect).reason, len(provider.effects)) == (True, 1)


def test_an_answer_is_judged_as_it_came_and_stored_scrubbed(box, provider, monkeypatch):
    monkeypatch.setenv("TENANT", "acme-mx")
    provider.routes["/acme-mx"] = answer(body={"ref": "acme-mx-1"}, acts=False)
    source = {"http": "${PROVIDER_URL}/${TENANT}"}
    check = {"that": "facts.f.ref == key", "else": "No."}
    lookup = source | {"found": "answer.ref == key", "absent_after": "1ms"}
    box.apply(
        charge=http_kind("at_most_once", lookup=lookup, facts={"f": source}, checks=[check]),
        quoting=http_kind(http={"json": "{{ facts.f }}"}, facts={"f": source}),
    )
    provider.then(act_then("close"))
    charge, quoting = box.record(key="acme-mx-1"), box.record("quoting")
    box.dispatch()
    assert (
        box.reaches(charge, "done").result == box.get(charge).facts["f"] == {"ref": "${TENANT}-1"}
    )
    assert (
        "cannot be stored" in box.reaches(quoting, "waiting").reason,
        len(provider.effects),
    ) == (True, 1)


def test_an_empty_answer_is_not_a_find(box, provider, monkeypatch):
    monkeypatch.setitem(sys.modules, "erp", types.SimpleNamespace(find=lambda params: ""))
    provider.default = answer(500)
    box.apply(charge=http_kind("at_most_once", lookup={"python": "erp:find"}))
    effect = box.record()
    box.drain()
    assert (box.get(effect).state, box.events(effect)[-1]) == ("in_doubt", "looked_up")


def test_time_spent_in_doubt_beyond_absent_after_uses_up_no_retries(box, provider, doubtful):
    effect = box.reaches(doubtful(answer(500), absent_after="1h"), "in_doubt")
    until(lambda: "looked_up" in box.events(effect))
    box.sql("UPDATE oncebox.effect SET state_since = now() - interval '9 days', due_at = now()")
    assert box.reaches(effect, "done").attempt == 2
