import os
import re
import subprocess
import sys

from tests.support.paths import ROOT

FAILING = """

def test_fresh_key(outbox):
    import uuid
    outbox.assert_safe_to_repeat(lambda: handle({"order_id": uuid.uuid4()}))

def test_records_nothing(outbox):
    outbox.assert_safe_to_repeat(lambda: None)

def test_wrong_amount(outbox):
    handle({"order_id": "ORD-1"})
    outbox.assert_recorded("charge_customer", payload={"amount": 1})

def test_drain(outbox):
    handle({"order_id": "ORD-1"})
    assert [effect.state for effect in outbox.drain()] == ["done"]
"""


def test_the_documented_example_passes_and_faulty_handlers_fail(
    mail, provider, server_url, tmp_path
):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)[
        1
    ]
    (tmp_path / "test_theirs.py").write_text(example + FAILING)
    (tmp_path / "oncebox.yaml").write_text(
        (ROOT / "examples/order_triage/oncebox.yaml").read_text()
    )
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "oncebox_service.pytest_plugin", "-q"],
        cwd=tmp_path,
        env=os.environ
        | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "ONCEBOX_TEST_SERVER_URL": server_url},
        capture_output=True,
        text=True,
    )
    assert "3 failed, 2 passed" in ran.stdout, ran.stdout
    for message in (
        "The second added:",
        "first run recorded nothing",
        'charge_customer ORD-1 {"amount":1780',
    ):
        assert message in ran.stdout
    assert len(provider.requests) == 1


def test_the_plugin_is_registered(request):
    assert request.config.pluginmanager.has_plugin("oncebox")
