"""A report applies only to the claim that it came from."""

import pytest

from oncebox_core.store import guards
from tests.support.box import Box
from tests.support.kinds import http_kind
from tests.support.replicas import lagging_copy
from tests.support.waiting import until


@pytest.mark.parametrize("are_ids_reused", [True, False])
def test_calls_in_flight_settle_nothing_on_a_database_that_forgot_them(
    own_cluster, provider, tmp_path, are_ids_reused
):
    with Box(own_cluster.url, tmp_path) as box:
        box.apply(charge=http_kind("at_most_once"), payout=http_kind(policy=[]))
        replica = box.enter_context(lagging_copy(own_cluster))
        provider.holding = True
        lost = [box.record(key=f"lost-{n}", payload={"n": n}) for n in range(10)]
        dispatcher = box.spawn_dispatcher(lease="30s")
        until(lambda: len(provider.requests) == 10)
        own_cluster.stop()
        with replica:
            if not are_ids_reused:
                box.sql("SELECT setval('oncebox.intent_id_seq', 100)")
            new = [box.record("payout", n) for n in range(10)]
            assert (new[0].id == lost[0].id) == are_ids_reused
            provider.holding = False
            until(lambda: dispatcher.log.count("gone back in time") == 10, lambda: dispatcher.log)
            box.reaches(box.record(key="next", payload={"n": 10}), "done")
            until(lambda: box.counts() == {"done": 1, "awaiting_approval": 10}, box.counts)
            assert (provider.numbers(), box.get(lost[0])) == (list(range(11)), None)
            assert dispatcher.stop() == 0


def test_claims_and_orders_wait_for_a_synchronous_standby_whatever_the_role_says(box):
    for guard in (guards.guard_order, lambda tx: guards.guard_transaction(tx, 30)):
        for given, used in {"local": "on", "off": "on", "remote_apply": "remote_apply"}.items():
            with box.outbox.transaction() as tx:
                tx.values(f"SET LOCAL synchronous_commit = {given}")
                guard(tx)
                assert tx.value("SHOW synchronous_commit") == used


def test_with_a_standby_that_is_missing_nothing_is_sent_and_doctor_fails(
    own_cluster, provider, tmp_path
):
    with Box(own_cluster.url, tmp_path) as box:
        box.apply(charge=http_kind("at_most_once"))
        box.sql("ALTER ROLE postgres SET synchronous_commit = local")
        box.engine.dispose()
        admin = box.connect(autocommit=True)
        admin.execute("ALTER SYSTEM SET synchronous_standby_names = 'standby'")
        admin.execute("SELECT pg_reload_conf()")
        until(lambda: "synchronous_commit is local" in box.cli("doctor").out)
        effect = box.record()
        box.dispatch()
        waiting = """SELECT count(*) FROM pg_stat_activity a JOIN pg_locks l USING (pid)
                     WHERE wait_event = 'SyncRep' AND l.relation = 'oncebox.history'::regclass"""
        until(lambda: box.value(waiting))
        assert (provider.requests, box.cli("doctor").code) == ([], 1)
        admin.execute("ALTER SYSTEM RESET synchronous_standby_names")
        admin.execute("SELECT pg_reload_conf()")
        assert (box.settles(effect).state, len(provider.effects)) == ("done", 1)
