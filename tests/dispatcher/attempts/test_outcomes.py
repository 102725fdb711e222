"""What each answer, and each silence, leads to."""

import time
from email.utils import formatdate
from uuid import UUID

import pytest

from oncebox_core.effects.scopes import provider_key
from oncebox_service.postgres import free_port
from tests.support.http_provider import act_then, answer
from tests.support.kinds import KEYED, QUICK, http_kind
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")

REPEATS = {"keyed": KEYED, "upsert": "upsert", "once": "at_most_once"}
NEVER_AGAIN = {"first": "1h", "max": "1h"}


def test_default_outcome_of_each_status(box, provider):
    expected = {200: "confirmed", 202: "confirmed", 400: "refused", 404: "refused", 422: "refused"}
    expected |= dict.fromkeys([401, 408, 429], "not_sent")
    expected |= dict.fromkeys([301, 303, 307, 500, 502, 503], "unknown") | {409: "refused"}
    url = {"url": "${PROVIDER_URL}/{{ payload.status }}"}
    box.apply(
        **{name: http_kind(repeat, url, retry=NEVER_AGAIN) for name, repeat in REPEATS.items()}
    )
    for status in expected:
        provider.routes[f"/{status}"] = answer(status, headers={"Location": "/200"})
    effects = {(k, s): box.record(k, str(s), {"status": s}) for k in REPEATS for s in expected}
    box.drain()
    for (kind, status), effect in effects.items():
        outcome = "unknown" if (kind, status) == ("keyed", 409) else expected[status]
        after_unknown = "in_doubt" if kind == "once" else "ready"
        state = {"confirmed": "done", "refused": "failed", "not_sent": "ready"}.get(outcome)
        assert (box.events(effect)[-1], box.get(effect).state) == (outcome, state or after_unknown)
        assert box.get(effect).reply["status"] == status
    assert len(provider.requests) == len(effects)


@pytest.mark.parametrize("ending", ["reset", "close", "hang"])
def test_a_request_that_was_read_is_unknown_never_not_sent(box, provider, ending):
    provider.default = act_then(ending)
    kinds = {
        f"{name}_{method}": http_kind(repeat, {"method": method}, retry=NEVER_AGAIN, timeout="2s")
        for name, repeat in REPEATS.items()
        for method in ("POST", "PUT")
    }
    box.apply(**kinds)
    effects = [box.record(kind) for kind in kinds]
    box.drain()
    assert [box.events(effect)[-1] for effect in effects] == ["unknown"] * 6
    assert len(provider.requests) == 6


def test_a_put_on_a_reused_connection_is_not_silently_repeated(box, provider):
    box.apply(charge=http_kind("upsert", {"method": "PUT"}, retry=NEVER_AGAIN, slots=1))
    provider.then(answer(), act_then("close"))
    box.record(key="warm")
    effect = box.record()
    box.drain()
    assert (box.events(effect)[-1], len(provider.requests), provider.connections) == (
        "unknown",
        2,
        1,
    )


def test_at_most_once_never_reuses_a_connection(box, provider):
    box.apply(charge=http_kind("at_most_once", slots=1))
    box.record_numbered("charge", 3)
    box.drain()
    assert (provider.connections, provider.numbers()) == (3, [1, 2, 3])


@pytest.mark.parametrize("repeat", REPEATS.values())
def test_a_refused_connection_is_retried_until_it_gives_up(box, monkeypatch, repeat):
    monkeypatch.setenv("PROVIDER_URL", f"http://127.0.0.1:{free_port()}")
    box.apply(charge=http_kind(repeat, retry={"first": "20ms", "give_up_after": "1s"}))
    box.dispatch()
    effect = box.settles(box.record())
    assert effect.state == "failed"
    assert "Connection refused. Gave up after" in effect.reason
    assert set(box.events(effect)) == {"recorded", "claimed", "not_sent"}


def test_409_twice_then_200_is_one_key_and_one_body(box, provider):
    box.apply(charge=http_kind())
    provider.then(answer(409, acts=True), answer(409))
    box.dispatch()
    assert box.settles(box.record()).state == "done"
    assert len(provider.requests) == 3
    assert len({(request.key, request.body) for request in provider.requests}) == 1
    assert len(provider.effects) == 1


def test_a_key_that_would_be_forgotten_before_the_retry_leaves_doubt(box, provider):
    forgetful = KEYED | {"remembered_for": "4s"}
    box.apply(charge=http_kind(forgetful, timeout="2s", retry={"first": "5s"}))
    provider.then(act_then("close"))
    box.dispatch(lease_seconds=1)
    effect = box.settles(box.record())
    assert (effect.state, len(provider.requests)) == ("in_doubt", 1)
    assert "may forget the key" in effect.reason


def test_a_key_that_is_forgotten_while_no_dispatcher_runs_leaves_doubt(box, provider):
    box.apply(charge=http_kind(retry=NEVER_AGAIN))
    provider.then(act_then("close"))
    effect = box.record()
    box.drain()
    provider.remembered.clear()
    # Fifty seconds of the window are left: enough for the timeout, but not with the lease.
    box.sql("UPDATE oncebox.effect SET due_at = now(), doubt_since = now() - interval '23:59:10'")
    box.drain()
    assert (box.get(effect).state, box.events(effect)[-1]) == ("in_doubt", "window_closed")
    assert len(provider.effects) == 1


def test_the_window_counts_from_the_first_attempt_that_may_have_been_sent(box, provider):
    box.apply(charge=http_kind())
    provider.then(answer(429), answer(500), answer(500), answer(429, headers={"Retry-After": 3600}))
    effect = box.record()
    box.dispatch()
    until(lambda: len(box.events(effect)) == 9)
    claims = [entry.at for entry in box.history(effect) if entry.event == "claimed"]
    assert claims[0] < box.get(effect).doubt_since <= claims[1]


@pytest.mark.parametrize(
    ("later", "state"),
    [
        ([answer(400)], "in_doubt"),
        ([answer(429), answer(400)], "in_doubt"),
        ([answer(418), answer(400)], "in_doubt"),
        ([answer(429, headers={"Retry-After": 10**9})], "in_doubt"),
        ([answer(402)], "failed"),
        ([answer(410)], "done"),
        ([answer(200)], "done"),
    ],
)
def test_doubt_is_sticky(box, provider, later, state):
    rules = {418: "retry", 402: "failed", 410: "done"}
    replies = [
        {"when": f"reply.status == {status}", "then": then} for status, then in rules.items()
    ]
    box.apply(charge=http_kind(http={"replies": replies}))
    provider.then(answer(500), *later)
    box.dispatch()
    assert box.settles(box.record()).state == state
    assert len(provider.requests) == 1 + len(later)


def test_running_out_of_retries_after_an_unknown_leaves_doubt(box, provider):
    box.apply(charge=http_kind("upsert", retry=QUICK | {"give_up_after": "300ms"}))
    provider.then(answer(500))
    provider.default = answer(429)
    box.dispatch()
    assert box.settles(box.record()).state == "in_doubt"


def test_waiting_while_paused_does_not_use_up_the_retries(box, provider):
    box.apply(charge=http_kind(retry={"first": "2s", "give_up_after": "1h"}))
    provider.then(answer(429), answer(429))
    effect = box.record()
    box.drain()
    box.sql(
        "UPDATE oncebox.effect SET due_at = now() - interval '9d', state_since = now() - interval '9d'"
    )
    box.drain()
    assert (box.get(effect).state, box.get(effect).attempt) == ("ready", 2)


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "600"},
        {"Retry-After": "Sun, 06 Nov 1994 08:59:37 GMT", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"},
        {"Retry-After": "Sunday, 06-Nov-94 08:59:37 GMT", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"},
        {"Retry-After": "Sun Nov  6 08:59:37 1994", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"},
        None,
    ],
)
def test_retry_after_is_honoured(box, provider, headers):
    box.apply(charge=http_kind())
    headers = headers or {"Retry-After": formatdate(time.time() + 600, usegmt=True)}
    provider.then(answer(429, headers=headers))
    receipt = box.record()
    box.drain()
    effect = box.get(receipt)
    assert 540 < (effect.due_at - effect.state_since).total_seconds() < 601


@pytest.mark.parametrize("nonsense", ["-5", "soon", "NaN", "²", "Sun, 99 Nov 99999999999 08:59:37"])
def test_a_senseless_retry_after_is_passed_over(box, provider, nonsense):
    box.apply(charge=http_kind("at_most_once"))
    provider.then(answer(429, headers={"Retry-After": nonsense}))
    box.dispatch()
    assert box.settles(box.record()).state == "done"


@pytest.mark.parametrize("repeat", REPEATS.values())
def test_fifty_calls_hit_the_deadline_and_leak_no_connection(box, provider, repeat):
    box.apply(charge=http_kind(repeat, timeout="3s", slots=50, retry=NEVER_AGAIN))
    provider.default = act_then("hang")
    box.record_numbered("charge", 50)
    box.dispatch()
    until(lambda: box.counts() in ({"ready": 50}, {"in_doubt": 50}), box.counts)
    until(lambda: provider.open_connections == 0)
    provider.default = answer()
    healed = [box.record(key=f"later-{n}") for n in range(50)]
    assert {box.settles(effect).state for effect in healed} == {"done"}


def test_a_hanging_provider_holds_up_no_other_kind(box, provider):
    provider.routes["/hangs"] = act_then("hang")
    hanging = http_kind(http={"url": "${PROVIDER_URL}/hangs"}, timeout="10m", slots=300)
    box.apply(stuck=hanging, charge=http_kind())
    box.record_numbered("stuck", 1000)
    box.spawn_dispatcher(lease="30s")
    until(lambda: len(provider.requests) == 300)
    box.record_numbered("charge", 500)
    until(lambda: box.counts() == {"running": 300, "proposed": 700, "done": 500}, box.counts)
    assert len(provider.requests) == 800


def test_the_provider_key_never_changes_and_joins_its_parts_unambiguously():
    assert (
        provider_key("", "charge_customer", "ORD-2041", 0) == "f0df71fc-9998-5d09-9f6e-dbb3bd21421c"
    )
    parts = [("a", "b", "c", 10), ("a", "b", "c1", 0), ("ab", "", "c", 10), ("a", 'b","c', "", 10)]
    assert len({UUID(provider_key(*each)) for each in parts}) == 4
