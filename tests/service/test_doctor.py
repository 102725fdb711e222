import json

from sqlalchemy import make_url

from oncebox_service.postgres import free_port
from tests.support.box import run_cli, with_url
from tests.support.kinds import http_kind
from tests.support.waiting import until


def faults(url, *flags):
    """The test server has fsync off, which is left out here."""
    ran = run_cli("doctor", "--json", *flags, url=url)
    findings = json.loads(ran.out)
    assert ran.code == any(each["status"] == "problem" for each in findings)
    assert all(each["fix"] for each in findings if each["status"] != "ok")
    return {
        each["check"]: f"{each['detail']} {each['fix']}"
        for each in findings
        if each["status"] != "ok" and not each["detail"].startswith("fsync")
    }


def test_each_step_of_setting_up_is_named_in_turn(empty_url):
    assert "ONCEBOX_DATABASE_URL" in faults(None)["connection"]
    assert "Write postgresql://" in faults("mysql://x")["connection"]
    wrong = faults(with_url(empty_url, password="wrong-password"))["connection"]
    assert ("authentication failed" in wrong, "wrong-password" in wrong) == (True, False)
    assert "is running" in faults(with_url(empty_url, port=free_port()))["connection"]
    assert "oncebox migrate" in faults(empty_url)["schema"]
    run_cli("migrate", url=empty_url)
    assert "oncebox apply" in faults(empty_url)["catalog"]
    assert "Fix: Set fsync = on" in run_cli("doctor", url=empty_url).out


def test_dispatchers_and_the_secrets_that_they_lack(box, provider, monkeypatch, redis_server):
    paying = http_kind(http={"headers": {"Authorization": "${PAYMENT_SECRET}"}})
    box.apply(charge=paying, mail=http_kind())
    found = faults(box.url)
    assert "None is running for charge, mail" in found["dispatchers"]
    assert "charge, in this shell: ${PAYMENT_SECRET} is not set" in found["secrets"]

    lacking = box.spawn_dispatcher()
    monkeypatch.setenv("PAYMENT_SECRET", "sk_payments")
    until(lambda: faults(box.url).keys() == {"secrets"})
    assert f":{lacking.pid}:" in faults(box.url)["secrets"]
    assert faults(box.url, "--kind", "mail") == {}
    lacking.stop()
    box.dispatch()
    until(lambda: faults(box.url, "--redis-url", redis_server.url) == {})
    assert "sk_payments" not in box.everything_stored()
    redis_server.kill()
    assert "poll slowly" in faults(box.url, "--redis-url", redis_server.url)["redis"]


def test_long_transactions_and_unsafe_settings(box):
    held = box.connect(application_name="reporting")
    held.execute("SELECT pg_current_xact_id()")
    assert "transactions" not in faults(box.url)
    long = faults(box.url, "--long-transaction", "1ms")["transactions"]
    assert ("reporting" in long, f"backend({held.info.backend_pid})" in long) == (True, True)
    box.sql(f"ALTER DATABASE {make_url(box.url).database} SET synchronous_commit = off")
    assert "Set synchronous_commit = on" in faults(box.url)["durability"]
    box.sql("UPDATE oncebox.alembic_version SET version_num = '0001'")
    assert "oncebox migrate" in faults(box.url)["schema"]


def test_an_agents_role_is_told_what_it_cannot_see(box):
    role, url = box.new_role()
    assert f"oncebox grant {role}" in faults(url)["schema"]
    box.cli("grant", role)
    found = faults(url)
    assert ("owner" in found["dispatchers"], "pg_read_all_stats" in found["transactions"]) == (
        True,
        True,
    )
