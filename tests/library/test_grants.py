import subprocess

import psycopg
import pytest

import oncebox
from oncebox import Intent, Outbox
from oncebox_service.postgres import find_programs
from tests.support.box import Box
from tests.support.kinds import charge_kind


@pytest.fixture
def agent(box, provider):
    box.apply(charge=charge_kind(), refund=charge_kind())
    role, url = box.new_role()
    assert box.cli("grant", role, "--kind", "charge").out == f"{role} may record and read charge.\n"
    return role, url


def test_a_granted_role_records_and_reads_its_own_kinds(box, agent, provider):
    role, url = agent
    hidden = box.record("refund")
    outbox = Outbox(url)
    box.callback(outbox.engine.dispose)
    with outbox.engine.begin() as connection:
        with pytest.raises(oncebox.Forbidden, match=f"oncebox grant {role} --kind refund"):
            outbox.record(connection, "refund", "ORD-1", {"amount": 5})
        mine = outbox.record(connection, "charge", "ORD-1", {"amount": 5})
        outbox.decide(connection, "ORD-2", [Intent("charge", {"amount": 1})])
    box.drain()
    assert (outbox.wait(mine).state, outbox.get(mine).recorded_by) == ("done", f"role:{role}")
    assert outbox.get(hidden) is None
    connection = box.connect(url)
    assert connection.execute("SELECT DISTINCT kind FROM oncebox.effects").fetchall() == [
        ("charge",)
    ]
    assert "PROVIDER_URL" not in str(connection.execute("TABLE oncebox.kinds").fetchall())


def test_a_granted_role_changes_no_state_payload_or_catalog(box, agent):
    effect = box.record()
    connection = box.connect(agent[1], autocommit=True)
    tables = box.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'oncebox'")
    statements = [
        f"{verb} oncebox.{name}" for (name,) in tables for verb in ("TABLE", "DELETE FROM")
    ]
    for statement in [
        *statements,
        "UPDATE oncebox.effect SET state = 'ready'",
        "UPDATE oncebox.intent SET payload = '{}'",
        "UPDATE oncebox.kind SET may_differ = '{amount}'",
        "INSERT INTO oncebox.catalog VALUES (9, '{}')",
        "TABLE oncebox.effect_detail",
        "SELECT oncebox.receipt_for(1, 'x')",
        "SELECT oncebox.note_repeat(1, 'approved', 'x', NULL)",
        "CREATE TABLE oncebox.mine ()",
        "SELECT oncebox.record('refund', 'K', '{}')",
    ]:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute(statement)
    with pytest.raises(psycopg.Error):
        connection.execute("UPDATE oncebox.effects SET state = 'done'")
    assert box.get(effect).state == "proposed"


def test_a_role_cannot_record_in_another_name_or_skip_the_schema(box, agent, provider):
    role, url = agent
    query = "SELECT id FROM oncebox.try_call('charge', 'K', '{}', NULL, NULL, 'user:boss', 1, NULL, NULL)"
    (effect,) = box.connect(url, autocommit=True).execute(query).fetchone()
    box.drain()
    assert (box.get(effect).recorded_by, box.get(effect).state) == (f"role:{role}", "rejected")
    assert provider.requests == []


def test_set_role_counts_and_revoke_ends_it(box, agent):
    role, _ = agent
    connection = box.connect()
    connection.execute(f"SET ROLE {role}")
    with pytest.raises(oncebox.Forbidden):
        box.outbox.record(connection, "refund", "K", {"amount": 5})
    assert box.outbox.record(connection, "charge", "K", {"amount": 5}).created
    connection.commit()
    assert "no kind" in box.cli("revoke", role).out
    with pytest.raises(oncebox.Forbidden):
        box.outbox.record(connection, "charge", "K", {"amount": 5})


def test_a_role_without_a_grant_is_told_the_command(box):
    role, url = box.new_role()
    with pytest.raises(oncebox.Forbidden, match=f"oncebox grant {role}"):
        box.outbox.record(box.connect(url), "charge", "K", {})
    assert "no role nobody_here" in box.cli("grant", "nobody_here").err
    assert "skip the gate" in box.cli("grant", "postgres").err


def test_an_awkward_role_name_stays_a_name(box):
    box.sql('''CREATE ROLE "Odd'; --%s :x"''')
    assert box.cli("grant", "Odd'; --%s :x").code == 0
    assert box.value("SELECT has_schema_privilege(%s, 'oncebox', 'USAGE')", "Odd'; --%s :x")


def test_nothing_is_open_to_public_and_every_definer_fixes_its_path(box):
    functions = box.sql(
        """SELECT proname, has_function_privilege('public', oid, 'EXECUTE'),
                  prosecdef AND proconfig IS NULL
           FROM pg_proc WHERE pronamespace = 'oncebox'::regnamespace"""
    )
    assert len(functions) > 10
    assert [name for name, is_public, is_loose in functions if is_public or is_loose] == []


def test_a_revoked_role_claims_no_event_and_notes_no_run(box, agent):
    role, url = agent
    outbox = Outbox(url)
    box.callback(outbox.engine.dispose)
    box.outbox.plan("decided").record()
    box.cli("revoke", role)
    with (
        pytest.raises(oncebox.Forbidden, match="oncebox grant"),
        outbox.engine.begin() as connection,
    ):
        outbox.decide(connection, "E", [])
    with pytest.raises(oncebox.Forbidden):
        outbox.note("run", cost=1)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        box.connect(url).execute("SELECT oncebox.decide('E', '[]')")
    assert (outbox.decision("decided"), box.outbox.plan("E").record().created) == (None, True)


def test_a_dump_is_restored_where_the_agents_role_is_missing(box, agent, empty_url, tmp_path):
    role, programs = agent[0], find_programs()
    effect = box.record()
    subprocess.run([programs / "pg_dump", "-Fc", "-f", tmp_path / "dump", box.url], check=True)
    box.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")
    restore = [programs / "pg_restore", "--no-acl", "--exit-on-error", "-d", empty_url]
    subprocess.run([*restore, tmp_path / "dump"], check=True)
    with Box(empty_url, tmp_path) as restored:
        other, url = restored.new_role()
        restored.cli("grant", other, "--kind", "charge")
        assert restored.connect(url).execute("SELECT id FROM oncebox.effects").fetchall() == [
            (effect.id,)
        ]
