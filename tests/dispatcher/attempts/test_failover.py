"""A claim is durable, also on a synchronous standby."""

from oncebox.shared import transactions
from tests.support.box import Box
from tests.support.kinds import http_kind
from tests.support.waiting import until


def test_claims_and_orders_wait_for_a_synchronous_standby_whatever_the_role_says(box):
    for guard in (transactions.guard_order, lambda tx: transactions.guard_transaction(tx, 30)):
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
        waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        until(lambda: box.value(waiting))
        assert (provider.requests, box.cli("doctor").code) == ([], 1)
        admin.execute("ALTER SYSTEM RESET synchronous_standby_names")
        admin.execute("SELECT pg_reload_conf()")
        assert (box.settles(effect).state, len(provider.effects)) == ("done", 1)
