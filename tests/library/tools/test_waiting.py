"""What a call hears while it waits for its effect, and what it holds meanwhile."""

import asyncio
import gc
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import oncebox
from oncebox import _base
from tests.support.box import Box
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.tenants import tenant_kind
from tests.support.waiting import PATIENCE_SECONDS, until


def call(outbox, key, **options):
    with outbox.tools(key, **options) as tools:
        return tools.call("charge", {"amount": 5})


def test_calls_that_wait_through_a_restart_hear_that_they_are_recorded(
    own_cluster, provider, tmp_path
):
    with Box(own_cluster.url, tmp_path) as box, ThreadPoolExecutor(40) as pool:
        box.apply(charge=http_kind())
        blocks = [box.outbox.tools(n, wait=8) for n in range(41)]
        waiting = [pool.submit(each.call, "charge", {"amount": 5}) for each in blocks[:40]]
        until(lambda: box.counts() == {"proposed": 40})
        own_cluster.stop(signal.SIGQUIT)
        with pytest.raises(oncebox.Unavailable, match="Nothing was saved"):
            blocks[40].call("charge", {"amount": 5})
        assert all("not done yet" in str(each.result()) for each in waiting)
        own_cluster.start()
        assert call(box.outbox, "later", wait=0).receipt.created
        own_cluster.stop()
        own_cluster.start()
        assert call(box.outbox, "on a stale connection", wait=0).receipt.created
        box.drain()
        assert len(provider.effects) == 42


def test_a_lock_that_is_not_given_up_is_not_called_an_outage(box, api):
    box.apply(charge=http_kind())
    effect = box.record()
    box.connect().execute("SELECT FROM oncebox.effect FOR UPDATE")
    reply = api.client("operator").post(f"/v1/effects/{effect.id}/cancel")
    assert (reply.status_code, "holds a lock" in reply.text) == (503, True)


def test_async_calls_leave_the_loops_executor_free_and_an_approval_is_told_at_once(box, provider):
    box.apply(charge=http_kind(policy=[]))

    async def ask(key):
        with box.outbox.tools(key, wait=10 * PATIENCE_SECONDS) as tools:
            return await tools.acall("charge", {"amount": 5})

    async def run():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        calls = asyncio.gather(*map(ask, range(24)))
        await asyncio.to_thread(until, lambda: box.counts() == {"proposed": 24})
        await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 80)
        box.dispatch()
        return await calls

    assert {each.receipt.state for each in asyncio.run(run())} == {"awaiting_approval"}


def test_a_call_waits_for_as_long_as_its_effect_runs(box, provider, monkeypatch):
    monkeypatch.setattr(_base, "DEFAULT_TOOL_WAIT_SECONDS", 2)
    box.apply(charge=http_kind())
    box.dispatch()
    box.settles(box.record())
    provider.then(answer(body={"label": "1Z999"}, delay=4))
    assert "1Z999" in str(call(box.outbox, "M-1"))


def test_the_log_says_that_no_dispatcher_is_running(box, caplog):
    box.apply(charge=http_kind())
    call(box.outbox, "M-1", wait=0.1)
    assert "None is running for this kind" in caplog.text


def test_a_plan_that_is_never_recorded_is_loud(box, caplog):
    box.apply(charge=http_kind())
    with box.outbox.plan("M-1") as plan:
        plan.call("charge", {"amount": 5})
    del plan
    gc.collect()
    assert "A plan was never recorded, so charge will not happen" in caplog.text


def test_a_second_agents_plan_with_no_name_is_loud(box, caplog):
    box.apply(charge=http_kind(), mail=http_kind())
    for kind in ("charge", "mail"):
        with box.outbox.plan("M-1") as plan:
            plan.call(kind, {"amount": 5})
        plan.record()
    assert "A plan with mail was not recorded" in caplog.text


@pytest.mark.parametrize("way", ["tools", "plan"])
def test_a_tenants_block_calls_a_kind_that_has_no_tenants(box, provider, way):
    box.apply(reply=tenant_kind(), charge=http_kind())
    for tenant in ("acme", "globex", "acme"):
        options = {"wait": 0} if way == "tools" else {}
        with getattr(box.outbox, way)(
            "M-1", tenant=tenant, run={"conversation": "1"}, **options
        ) as block:
            block.call("charge", {"amount": 5})
        if way == "plan":
            block.record()
    box.drain()
    assert len(provider.effects) == 2


def test_the_library_imports_where_there_is_no_fork():
    script = (
        "import os; del os.register_at_fork, os.fork; import oncebox.client; print(oncebox.Outbox)"
    )
    assert b"Outbox" in subprocess.check_output([sys.executable, "-c", script])
