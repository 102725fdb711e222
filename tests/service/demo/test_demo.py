import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from oncebox_service.demo import report
from oncebox_service.demo.stage import LedgerLine
from tests.support.api import Api
from tests.support.kinds import http_kind
from tests.support.paths import ROOT
from tests.support.waiting import until


@pytest.mark.thorough
def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    packages = {path.name for path in (tmp_path / "site").iterdir() if not path.suffix}
    assert packages == {
        "oncebox",
        "oncebox_core",
        "oncebox_dispatcher",
        "oncebox_migrations",
        "oncebox_service",
    }
    assert (tmp_path / "site/oncebox_service/console/static/console.css").exists()
    # -S leaves out the editable install, so only the wheel can supply the packages.
    ran = subprocess.run(
        [sys.executable, "-S", "-m", "oncebox_service", "demo"],
        env={
            "PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}",
            "PATH": os.environ["PATH"],
        },
        cwd="/",
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert "scripted" in ran.stdout
    for line in (
        r"Gateway \(charges\) +2 +1 +CUST-118 1780 MXN",
        r"\(orders\) +4 +3 +200 BOLT-7; 300 NUT-9; 500 ABC-123",
        r"approved +by role:operations_manager",
        r"\(emails\) +2 +1 ",
        r"\(rows\) +- +1 +ORD-2041 normal",
    ):
        assert re.search(line, ran.stdout), ran.stdout


@pytest.mark.thorough
def test_on_a_given_server_the_demo_serves_its_console_and_leaves_no_trace(box):
    box.apply(charge=http_kind())
    before = box.everything_stored(), box.sql("SELECT datname FROM pg_database")
    demo = box.spawn("demo", "--serve", "--port", 0).await_log("Ctrl-C")
    url, token = re.search(r"Open (\S+)/ .*\n(obx_\S+)", demo.log).groups()
    client = Api(box, url).client(token=token)
    assert "Sign in" in client.get("/", follow_redirects=True).text
    doubt, order = client.get("/v1/effects?state=in_doubt&state=awaiting_approval").json()[
        "effects"
    ]
    client.post(f"/v1/effects/{order['id']}/approve").raise_for_status()
    client.post(f"/v1/effects/{doubt['id']}/resolve", json={"as": "done"}).raise_for_status()
    until(lambda: client.get(f"/v1/effects/{order['id']}").json()["state"] == "done")
    assert demo.stop() == 0, demo.log
    assert demo.log.endswith("the ERP once.\nThat email reached the mail server once.\n")
    assert (box.everything_stored(), box.sql("SELECT datname FROM pg_database")) == before


def test_a_ledger_with_a_duplicate_or_a_gap_fails_the_demo():
    verdicts = [report([LedgerLine("Gateway", 2, held, ["a"])]) for held in (["a"], ["a", "a"], [])]
    assert verdicts == [True, False, False]
