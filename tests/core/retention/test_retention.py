from decimal import Decimal

import pytest

import oncebox
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")

PAYLOAD = {
    "who": "PRIVATE",
    "amount": 1780,
    "parts": [{"n": 1.105, "text": "1.50"}],
    "note": "PRIVATE",
}


def test_erasing_leaves_no_trace_but_still_tells_a_duplicate_from_a_conflict(box, provider):
    provider.routes["/tell"] = answer()
    provider.then(answer(429, body=["PRIVATE"]), answer(body={"echo": "PRIVATE"}))
    charge = http_kind(
        may_differ=["note"],
        facts={"f": {"sql": "select :who as who", "params": {"who": "{{ payload.who }}"}}},
        policy=[],
        notify=[{"on": "done", "kind": "tell"}],
    )
    box.apply(charge=charge, tell=http_kind(http={"url": "${PROVIDER_URL}/tell"}))
    effect = box.record(
        payload=PAYLOAD, run={"id": "r", "recommendations": [{"evidence": "PRIVATE"}]}
    )
    box.record(payload=PAYLOAD | {"note": "PRIVATE too"})
    box.dispatch()
    box.reaches(effect, "awaiting_approval")
    assert "unfinished: 1" in box.cli("erase", "ORD-1").err
    box.cli("approve", effect.id, "--set", "amount=9", "--reason", "agreed")
    until(lambda: box.counts() == {"done": 2})
    head = box.cli("audit", "head").out.strip()

    assert box.cli("erase", "ORD-1").out == "Erased 2 effects.\n"
    same = PAYLOAD | {
        "amount": Decimal("1780.00"),
        "parts": [{"text": "1.50", "n": Decimal("1.10500")}],
    }
    for repeat in (same, PAYLOAD | {"note": "PRIVATE again"}, PAYLOAD | {"amount": 9}):
        assert box.record(payload=repeat).outcome == "duplicate"
    for parts in ([{"n": 1.15, "text": "1.50"}], [{"n": 1.105, "text": "1.5"}]):
        with pytest.raises(oncebox.Conflict, match="different parts"):
            box.record(payload=PAYLOAD | {"parts": parts})
    stored = box.everything_stored()
    assert ("PRIVATE" in stored, "agreed" in stored, box.get(effect).payload) == (False, True, None)
    assert [
        box.cli(*c).code for c in (["audit", "verify", "--head", head], ["show", 1], ["trace", "r"])
    ] == [0, 0, 0]


def test_keep_for_erases_only_what_is_old_ended_and_no_longer_needed(box, provider):
    box.apply(
        charge=http_kind(keep_for="7d"),
        mail=http_kind(after=["charge"], policy=[]),
        kept=http_kind(),
    )
    box.record_numbered("charge", 450)
    needed, forever = box.record("charge", "E"), box.record("kept")
    box.record("mail", "E")
    box.drain()
    provider.then(answer(400))
    failed = box.record("charge", "failed")
    box.drain()
    box.sql("UPDATE oncebox.effect SET finished_at = finished_at - interval '8 days'")
    recent = box.record("charge", "recent")
    box.dispatch()
    until(lambda: box.value("SELECT count(*) FROM oncebox.effects WHERE payload IS NULL") == 451)
    assert [box.get(each).erased for each in (needed, forever, recent, failed)] == [
        False,
        False,
        False,
        True,
    ]
    assert "was erased" in box.cli("retry", failed.id).err


def test_erasing_one_effect_takes_its_notification_and_its_provider_key_along(box, provider):
    repeat = {"key_header": "K", "key_value": "{{ payload.who + key }}", "remembered_for": "1d"}
    notify = [{"on": "done", "kind": "tell", "payload": "{{ payload }}"}]
    box.apply(order=http_kind(repeat, one_per=["sku"], notify=notify), tell=http_kind())
    box.record("order", "E", {"sku": "A", "who": "PRIVATE"})
    box.record("order", "E", {"sku": "B", "who": "other"})
    box.drain()
    assert box.cli("erase", "E/A").out == "Erased 2 effects.\n"
    assert "PRIVATE" not in box.everything_stored()
