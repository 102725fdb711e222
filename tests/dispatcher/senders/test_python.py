import asyncio
import sys
import threading
import types

import httpx
import pytest

import oncebox
from tests.support.http_provider import act_then
from tests.support.kinds import http_kind, kind
from tests.support.waiting import until

REMEMBERED = {"remembered_for": "24h"}


@pytest.fixture
def run(box, monkeypatch):
    box.dispatch()

    def run(function, repeat="at_most_once", **keys):
        monkeypatch.setitem(sys.modules, "sdk", types.SimpleNamespace(call=function))
        box.apply(charge=kind(repeat, python="sdk:call", **keys))
        return box.record(payload={"amount": 19.99})

    return run


def raising(*errors):
    left = list(errors)

    def call(payload, provider_key):
        if left:
            raise left.pop(0)

    return call


def test_a_function_in_the_dispatchers_folder_gets_the_payload_and_one_key(box, provider):
    (box.folder / "billing.py").write_text(
        f"""import httpx
def charge(payload, key):
    return httpx.post("{provider.url}", json=payload, headers={{"Idempotency-Key": key}}).json()
"""
    )
    provider.then(act_then("reset"))
    box.apply(charge=kind(REMEMBERED, python="billing:charge", result="{{ reply.body.id }}"))
    box.spawn_dispatcher(lease="30s")
    effect = box.settles(box.record(payload={"amount": 19.99}))
    assert (effect.state, effect.attempt, effect.result) == ("done", 2, 1)
    assert [(e.key, e.json) for e in provider.effects] == [(effect.provider_key, {"amount": 19.99})]


def test_an_async_function(box, run, provider):
    async def call(payload, provider_key):
        async with httpx.AsyncClient() as client:
            return (await client.post(provider.url, json=payload)).json()

    assert box.settles(run(call)).result == {"id": 1}


@pytest.mark.parametrize(
    ("error", "state", "reason"),
    [
        (oncebox.NotSent("busy", retry_after=0.01), "done", None),
        (oncebox.Refused("card declined", reply={"code": 51}), "failed", "Refused: card declined."),
        (oncebox.Refused("bad key sk_test_123456"), "failed", "bad key ${SDK_API_KEY}."),
        (ValueError("sk_other_secret"), "in_doubt", "raised ValueError at test_python.py:"),
        (SystemExit(3), "in_doubt", "raised SystemExit"),
        (asyncio.CancelledError(), "in_doubt", "raised CancelledError"),
    ],
)
def test_what_each_exception_means(box, run, monkeypatch, error, state, reason):
    monkeypatch.setenv("SDK_API_KEY", "sk_test_123456")
    effect = box.settles(run(raising(error)))
    assert effect.state == state
    assert reason is None or reason in effect.reason
    assert "sk_" not in box.everything_stored()


def test_whatever_it_returns_it_is_done(box, run):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    loop = []
    loop += [loop, loop]
    returned = [{"a": float("nan"), 1: b"\0"}, Unprintable(), loop, 10**5000]
    run(lambda payload, key: returned.pop())
    for number in range(3):
        box.record(key=number)
    assert box.comes_to_rest() == {"done": 4}


def test_a_thread_that_outlives_its_timeout_still_settles_the_doubt(box, run):
    release = threading.Event()
    effect = run(lambda payload, key: release.wait(60) and {"id": 9}, timeout="100ms")
    box.reaches(effect, "in_doubt")
    release.set()
    assert box.reaches(effect, "done").result == {"id": 9}


def test_a_coroutine_is_cancelled_at_its_timeout(box, run):
    cancelled = []

    async def call(payload, provider_key):
        try:
            await asyncio.sleep(600)
        finally:
            cancelled.append(True)

    assert box.settles(run(call, timeout="100ms")).state == "in_doubt"
    until(lambda: cancelled)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda payload: None, "takes (payload, provider_key)"), (5, "must be a function")],
)
def test_a_function_that_cannot_be_called_holds_its_effects(box, run, function, reason):
    effect = box.reaches(run(function), "waiting")
    assert (effect.attempt, reason in effect.reason) == (0, True)


def test_a_missing_module_holds_its_effects(box):
    box.apply(charge=kind("upsert", python="not_installed:charge"))
    effect = box.record()
    box.drain()
    assert "No module named 'not_installed'" in box.get(effect).reason


@pytest.mark.parametrize("second_is_running", [False, True])
def test_a_late_confirmation_stops_every_further_attempt(box, run, second_is_running):
    first, second, calls = threading.Event(), threading.Event(), []

    def call(payload, provider_key):
        calls.append(1)
        if len(calls) == 1:
            return first.wait(60) and {"id": 9}
        second.wait(60)
        raise oncebox.NotSent(retry_after=600)

    effect = run(call, timeout="100ms")
    box.reaches(effect, "in_doubt")
    box.apply(charge=kind("at_most_once", python="sdk:call"))
    box.cli("resolve", effect.id, "--as", "not-sent")
    until(lambda: len(calls) == 2)
    if not second_is_running:
        second.set()
        box.reaches(effect, "ready")
    first.set()
    until(lambda: "late_confirmed" in box.events(effect))
    second.set()
    assert (box.reaches(effect, "done").result, len(calls)) == ({"id": 9}, 2)


def test_ordinary_words_in_a_url_variable_are_no_secret(box, run, monkeypatch):
    monkeypatch.setenv("APP_URL", "postgresql://u:a-password@db/app?sslmode=require&token=abcdef")
    returned = {"status": "requires_action", "echo": "a-password abcdef"}
    result = box.settles(run(lambda payload, key: returned)).result
    assert result == {"status": "requires_action", "echo": "${APP_URL} ${APP_URL}"}


def test_an_import_that_hangs_holds_up_no_other_kind(box, provider):
    (box.folder / "stuck.py").write_text("import time; time.sleep(600)")
    box.apply(stuck=kind("upsert", python="stuck:call"), charge=http_kind())
    box.record("stuck")
    box.spawn_dispatcher()
    assert box.settles(box.record()).state == "done"
