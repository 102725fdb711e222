import os
import re
import shutil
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


FRESH_KEYS = """

def test_fresh_keys(outbox):
    import uuid
    outbox.run_conversation(lambda cents: answer({"id": uuid.uuid4(), "cents": cents}), [[5]])
"""


def documented():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)


def run_pytest(folder, server_url, source):
    (folder / "test_theirs.py").write_text(source)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "oncebox_service.pytest_plugin", "-q"],
        cwd=folder,
        env=os.environ
        | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "ONCEBOX_TEST_SERVER_URL": server_url},
        capture_output=True,
        text=True,
    ).stdout


def test_the_documented_example_passes_and_faulty_handlers_fail(
    mail, provider, server_url, tmp_path
):
    shutil.copy(ROOT / "examples/order_triage/oncebox.yaml", tmp_path)
    said = run_pytest(tmp_path, server_url, documented()[0] + FAILING)
    assert "3 failed, 2 passed" in said, said
    for message in (
        "The second added:",
        "first run recorded nothing",
        'charge_customer ORD-1 {"amount":1780',
    ):
        assert message in said
    assert len(provider.requests) == 1


def test_the_plugin_is_registered(request):
    assert request.config.pluginmanager.has_plugin("oncebox")


def test_the_documented_conversation_passes_and_a_handler_with_fresh_keys_fails(
    server_url, tmp_path
):
    shutil.copy(ROOT / "service/oncebox_service/starter.py", tmp_path / "tools.py")
    (tmp_path / "pytest.ini").write_text("[pytest]\noncebox_catalog = tools.py\npythonpath = .")
    said = run_pytest(tmp_path, server_url, documented()[1] + FRESH_KEYS)
    assert "1 failed, 1 passed" in said, said
    assert "For message 1, the first run recorded" in said


UNCHANGED = """

def refund(cents):
    return cents

guard = oncebox.langchain.Guard(["refund"])

def test_a_tools_own_test():
    assert refund(5) == 5

def test_fresh_keys(outbox):
    import uuid

    def handle(message):
        with outbox.tools(uuid.uuid4()):
            oncebox.guard(refund)(5)

    outbox.run_conversation(handle, [{}])
"""


def test_guards_need_no_catalog(server_url, tmp_path):
    said = run_pytest(tmp_path, server_url, documented()[2] + UNCHANGED)
    assert ("1 failed, 2 passed" in said, "For message 1, the first run recorded" in said) == (
        True,
        True,
    ), said
