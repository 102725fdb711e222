import json
import subprocess
import sys

from oncebox.shared.database import parse_url
from tests.support.kinds import http_kind
from tests.support.paths import EXAMPLES
from tests.support.tools_files import write_tools

PROGRAM = """
import datetime, os, django, sqlalchemy, pytest
from django.conf import settings
url = sqlalchemy.make_url(os.environ["ONCEBOX_DATABASE_URL"])
login = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password}
settings.configure(DATABASES={"default": {
    "ENGINE": "django.db.backends.postgresql", "HOST": url.host, "PORT": url.port, **login}})
django.setup()
from django.db import connection, transaction
import oncebox, oncebox.django as outbox

def charge(key, amount=5):
    return outbox.record("charge_customer", key, {"customer_id": "100%", "amount": amount, "currency": "USD"})

with pytest.raises(oncebox.NoTransaction, match="transaction.atomic"):
    charge("outside")
with pytest.raises(ZeroDivisionError), transaction.atomic():
    charge("rolled-back")
    1 / 0
with transaction.atomic():
    kept = charge("kept")
    with pytest.raises(oncebox.Conflict):
        charge("kept", 6)
    connection.cursor().execute("CREATE TABLE decision AS SELECT 1")
assert outbox.wait(kept, 60).state == "done"

tools = outbox.tools("tool", {"customer_id": "C"}, kinds=["charge_customer"])
with pytest.raises(oncebox.OnceboxError, match="Use plan"), transaction.atomic():
    tools.call("charge_customer", {"amount": 7, "currency": "USD"})

plan = outbox.plan("planned", {"customer_id": "C"}, kinds=["charge_customer"])
plan.call("charge_customer", {"amount": 7, "currency": "USD"})
with transaction.atomic():
    plan.record()
    transaction.set_rollback(True)
assert outbox.decision("planned") is None
assert plan.record().created

import tools
later = datetime.datetime(2099, 1, 1, tzinfo=datetime.UTC)
with outbox.tools("M-1", kinds=["remind"], run={"conversation": "T-1"}, wait=60):
    assert tools.remind("now") == "now"
    assert "not done yet" in tools.remind.at(later, "later")
with transaction.atomic():
    tools.remind.record(connection, "M-2", text="rolled back")
    transaction.set_rollback(True)
with transaction.atomic():
    assert outbox.reschedule("remind", "M-1", later.replace(day=2)) == "too_late"
    assert [outbox.cancel("remind", key) for key in ("M-1", "M-2")] == ["too_late", "not_found"]
assert [each.state for each in outbox.effects(conversation="T-1")] == ["done", "cancelled"]
"""
REMIND = """
@oncebox.effect(repeat="at_most_once", several=2)
def remind(text: str):
    return text
"""


def test_effects_share_djangos_transaction(box, provider, mail):
    tools = write_tools(box.folder, REMIND)
    catalog = (EXAMPLES / "order_triage/oncebox.yaml").read_text() + f"include: [{tools.stem}]"
    (box.folder / "oncebox.yaml").write_text(catalog)
    assert box.cli("apply", box.folder / "oncebox.yaml").code == 0
    box.dispatch()
    program = PROGRAM.replace("import tools", f"import {tools.stem} as tools")
    ran = subprocess.run(
        [sys.executable, "-c", program], cwd=box.folder, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert box.comes_to_rest() == {"done": 3, "cancelled": 1}
    assert [request.json["amount"] for request in provider.requests] == [5, 7]
    assert box.sql("TABLE decision") == [(1,)]


SETTINGS = """
TEST_RUNNER = "oncebox_service.django_testing.Runner"
INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
DATABASES = {{"default": {{"ENGINE": "django.db.backends.postgresql", "NAME": "{dbname}",
    "USER": "{user}", "PASSWORD": "{password}", "HOST": "{host}", "PORT": {port}}}}}
"""
TESTS = """
from django.db import transaction
from django.test import TestCase, TransactionTestCase
import oncebox.django

class Twice:
    def test_one(self):
        with transaction.atomic():
            assert oncebox.django.record("charge", "ORD-1", {"amount": 5}).created
    test_two = test_one

class RolledBack(Twice, TestCase): pass
class Flushed(Twice, TransactionTestCase): pass
"""


def test_djangos_test_runner_gets_an_outbox_and_no_effect_leaks_between_tests(box, tmp_path):
    (tmp_path / "oncebox.yaml").write_text(json.dumps({"kinds": {"charge": http_kind()}}))
    (tmp_path / "settings.py").write_text(SETTINGS.format(**parse_url(box.url)))
    (tmp_path / "tests.py").write_text(TESTS)
    command = [sys.executable, "-m", "django", "test", "--settings", "settings"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, "Ran 4 tests" in ran.stderr) == (0, True), ran.stderr
