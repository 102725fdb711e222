import asyncio
from datetime import UTC, datetime

import pytest

import oncebox
from oncebox.client import Client
from tests.support.api import new_token
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.waiting import until

LATER, LATEST = datetime(2098, 1, 1, tzinfo=UTC), datetime(2099, 1, 1, tzinfo=UTC)


def amend(box, verb, *more, key="M-1"):
    with box.engine.begin() as connection:
        return getattr(box.outbox, verb)(connection, "remind", key, *more)


def test_cancel_stops_all_of_an_events_effects_with_its_transaction(box, provider):
    notify = [{"on": "cancelled", "kind": "tell"}]
    box.apply(remind=http_kind(several=3, notify=notify), tell=http_kind())
    for n in (1, 2):
        box.record("remind", "M-1", {"n": n}, run={"execution": "x"}, run_at=LATER)
    with box.engine.connect() as connection:
        assert box.outbox.cancel(connection, "remind", "M-1") == "changed"
        connection.rollback()
    assert (box.counts(), amend(box, "cancel", key="M")) == ({"proposed": 2}, "not_found")
    assert [amend(box, "cancel"), amend(box, "cancel")] == ["changed", "changed"]
    assert amend(box, "reschedule", LATEST) == "too_late"
    assert box.record("remind", "M-1", {"n": 1}).state == "cancelled"
    box.record("remind", "M-1", {"n": 3}, run={"execution": "x"})
    box.drain()
    assert sorted(each.json.get("state", "sent") for each in provider.effects) == [
        "cancelled"
    ] * 2 + ["sent"]
    assert box.cli("report", "--json").json["human_intervention"]["count"] == 0


def test_what_may_have_been_sent_is_too_late(box, provider):
    box.apply(remind=http_kind(retry={"first": "1h", "max": "1h"}))
    provider.then(answer(500))
    effect = box.record("remind", "M-1")
    box.drain()
    assert [amend(box, "reschedule", LATER), amend(box, "cancel")] == ["too_late"] * 2
    assert box.get(effect).state == "ready"


def test_reschedule_voids_approvals_and_a_redelivery_does_not_undo_it(box, provider):
    box.apply(
        remind=http_kind(subject="one", policy=[{"name": "a", "then": "review", "approvals": 2}])
    )
    effect, behind = box.record("remind", "M-1"), box.record("remind", "M-2")
    box.drain()
    box.cli("approve", effect.id)
    assert amend(box, "reschedule", LATER) == "changed"
    again = box.record("remind", "M-1", run_at=LATEST)
    assert datetime.fromisoformat(again.stands["run_at"]) == box.get(effect).run_at == LATER
    box.drain()
    assert (box.get(effect).reason[:18], box.get(behind).state) == (
        "Scheduled for 2098",
        "awaiting_approval",
    )
    box.cli("reject", behind.id)
    assert amend(box, "reschedule", datetime.now(UTC)) == "changed"
    box.drain()
    assert (box.get(effect).state, box.get(effect).approvals or []) == ("awaiting_approval", [])


def test_a_verdict_that_is_under_way_cannot_send_a_rescheduled_effect(box, provider):
    box.apply(remind=http_kind(facts={"f": {"http": "${PROVIDER_URL}/fact"}}))
    provider.holding = True
    effect, other = box.record("remind", "M-1"), box.record("remind", "M-2")
    box.dispatch()
    until(lambda: provider.in_flight == 2)
    assert amend(box, "reschedule", LATER) == "changed"
    provider.holding = False
    box.settles(other)
    assert box.events(effect) == ["recorded", "rescheduled"]


def test_a_role_or_a_token_amends_only_the_kinds_that_it_may_record(box, api):
    box.apply(remind=http_kind(), charge=http_kind())
    box.record("remind", "M-1"), box.record("charge", "M-1")
    role, url = box.new_role()
    box.cli("grant", role, "--kind", "remind")
    connection = box.connect(url)
    with pytest.raises(oncebox.Forbidden):
        oncebox.Outbox(url).cancel(connection, "charge", "M-1")
    moved = connection.execute("SELECT oncebox.reschedule('remind', 'M-1', %s)", [LATER])
    assert moved.fetchone() == ("changed",)
    connection.commit()
    with Client(api.url, new_token(box, "agent", kinds=["remind"])) as client:
        with pytest.raises(oncebox.Forbidden):
            client.cancel("charge", "M-1")
        assert client.cancel("remind", "M-1") == "not_found"  # It is not this agent's yet.
        client.record("remind", "M-1", {"amount": 5})
        assert (client.reschedule("remind", "M-1", LATEST), box.get(1).run_at) == (
            "changed",
            LATEST,
        )
        assert (client.cancel("remind", "M-1"), client.cancel("remind", "M-2")) == (
            "changed",
            "not_found",
        )
    assert box.counts() == {"cancelled": 1, "proposed": 1}


def test_an_async_outbox_amends_and_lists(box):
    box.apply(remind=http_kind())
    box.record("remind", "M-1", run={"conversation": "T-1"})

    async def amend_and_list():
        outbox = oncebox.AsyncOutbox(box.url)
        async with outbox.engine.begin() as connection:
            assert await outbox.reschedule(connection, "remind", "M-1", LATER) == "changed"
            assert await outbox.cancel(connection, "remind", "M-1") == "changed"
        effects = await outbox.effects(conversation="T-1")
        await outbox.engine.dispose()
        return effects

    assert [(e.state, e.run_at) for e in asyncio.run(amend_and_list())] == [("cancelled", LATER)]


def test_a_cancel_during_an_attempt_that_sends_nothing_stops_the_next(box, provider):
    box.apply(remind=http_kind())
    provider.holding = True
    provider.then(answer(429))
    effect = box.record("remind", "M-1")
    box.dispatch()
    until(lambda: provider.in_flight)
    assert amend(box, "cancel") == "too_late"
    provider.holding = False
    assert (box.settles(effect).state, provider.effects) == ("cancelled", [])
