import json
import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from oncebox import Outbox, guard
from oncebox.client import Client
from tests.support.box import COMMAND, run_cli, with_url
from tests.support.mcp import CREATE, calls, over_http
from tests.support.paths import ROOT
from tests.support.processes import Process
from tests.support.waiting import until

PAYLOAD = '{"customer_id": "C", "amount": 5, "currency": "USD"}'


@pytest.fixture
def up(tmp_path, monkeypatch, provider):
    folder = tmp_path / ("a folder, with a long name " * 5).strip()
    folder.mkdir(mode=0o700)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GATEWAY_URL", provider.url)
    monkeypatch.setenv("GATEWAY_TOKEN", "gateway-token")
    run_cli("init")
    started = []

    def up(catalog="oncebox.yaml", *flags):
        started.append(
            Process(
                [*COMMAND, "up", catalog, *flags, "--port", "0"], tmp_path / f"{len(started)}.log"
            )
        )
        return started[-1]

    yield up
    for process in started:
        process.stop()


def record():
    return run_cli("record", "charge_customer", "--key", "K", "--payload", PAYLOAD, "--json").json


@pytest.mark.thorough
def test_up_runs_a_private_database_that_keeps_its_data(up, provider):
    first = up().await_log("dispatcher started")
    api, token = re.search(r"API are at (\S+),.*^(obx_\S+)$", first.log, re.S | re.M).groups()
    with Client(api, token) as client:
        assert client.record("charge_customer", "K", json.loads(PAYLOAD), wait=60).state == "done"

    url = with_url(Outbox().engine.url, drivername="postgresql")
    assert stat.S_IMODE(os.stat(".oncebox").st_mode) == 0o700  # noqa: PTH116
    assert Outbox().engine.url.password not in first.log
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(with_url(url, password="a-guess"))
    with psycopg.connect(url) as connection:
        assert connection.execute("SHOW fsync").fetchone() == ("on",)
    second = up()
    assert (second.wait(), "Another `oncebox up`" in second.log) == (1, True)

    first.send_signal(signal.SIGINT)
    assert first.wait() == 0
    with pytest.raises(psycopg.OperationalError, match="refused"):
        psycopg.connect(url)

    killed = up().await_log("dispatcher started")
    killed.kill()
    killed.wait()
    last = up().await_log("dispatcher started")
    assert (record()["outcome"], len(provider.requests)) == ("duplicate", 1)
    assert (last.stop(), "obx_" in last.log) == (0, False)
    until(lambda: run_cli("list").code == 1)


def test_without_postgresql_the_message_gives_the_install_command(up, monkeypatch, tmp_path):
    monkeypatch.setenv("ONCEBOX_POSTGRES_BIN", str(tmp_path))
    for command in ("up", "demo"):
        ran = subprocess.run([*COMMAND, command], capture_output=True, text=True)
        assert ran.returncode == 1
        assert "Install it with `" in ran.stderr
        assert "postgresql" in ran.stderr.split("`")[1]


def test_the_readme_leads_from_the_decorator_to_a_safe_call(up):
    tools, call = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[
        :2
    ]
    assert run_cli("init", "tools.py").code == 0
    assert tools.removeprefix("# tools.py\n") in Path("tools.py").read_text()
    running = up("tools.py").await_log("dispatcher started")
    ran = subprocess.run([sys.executable, "-c", call], capture_output=True, text=True)
    assert ran.stdout.splitlines() == ["{'refunded': 500}"] * 2, ran.stderr
    assert running.log.count("Refunding 500 cents") == 1


def test_up_runs_the_gateways_of_its_catalog_and_serve_does_not(up, tracker, api):
    running = up(tracker.apply(), "--repeat-window", "10m").await_log("dispatcher started")
    url, token = re.search(
        r"gateway to tracker is at (\S+)\.$.*^(obx_\S+)$", running.log, re.S | re.M
    ).groups()
    write = CREATE, {"title": "a"}
    *_, found = calls(
        over_http(url, token, Prefer="wait=60"), write, write, ("search", {"title": "a"})
    )
    assert (found.structured_content, running.stop(), tracker.processes()) == ({"hits": [1]}, 0, [])
    assert api.client("agent").post("/mcp/tracker", json={}).status_code == 404


@pytest.mark.thorough
def test_up_needs_no_catalog_and_follows_edits_with_reload(up):
    Path("oncebox.yaml").unlink()
    running = up("oncebox.yaml", "--reload").await_log("dispatcher started")
    pay = guard(lambda cents: cents, name="pay")

    def call(key):
        with Outbox().tools(key):
            return pay(5)

    assert call("M-1") == 5
    Path("oncebox.yaml").write_text("kinds: {pay: {policy: [{name: none, then: maybe}]}}")
    running.await_log("Mend the file")
    Path("oncebox.yaml").write_text("kinds: {pay: {policy: [{name: none, then: deny}]}}")
    until(lambda: running.log.count("dispatcher started") == 2, lambda: running.log)
    assert "denies it" in call("M-2")
    assert running.stop() == 0
    until(lambda: run_cli("list").code == 1)
