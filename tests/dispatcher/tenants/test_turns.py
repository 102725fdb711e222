"""One tenant's backlog, outage or limits hold up no other."""

import asyncio
import threading
import time

import pytest

from oncebox_core import tenants
from oncebox_dispatcher.tenants import SLOW_SECONDS, SpareSlots
from oncebox_service.metrics import read_metrics
from tests.support.api import new_token
from tests.support.http_provider import act_then, answer
from tests.support.kinds import KEYED
from tests.support.tenants import keys_sent, record_for_each, tenant_function_kind, tenant_kind
from tests.support.waiting import until

BY_TENANT = {"url": "${PROVIDER_URL}/{{ tenant }}"}
ALLOW = [{"name": "all", "then": "allow"}]


@pytest.mark.parametrize("more", [{}, {"policy": ALLOW}, {"subject": "{{ payload.n }}"}], ids=str)
def test_a_newcomer_does_not_wait_for_anothers_backlog(box, provider, mode, more):
    box.apply(reply=tenant_kind(http=BY_TENANT, slots=10, **more))
    provider.routes["/busy"] = answer(delay=0.05)
    record_for_each(box, "reply", ["busy"], 3000)
    box.dispatch()
    until(lambda: provider.effects)
    assert box.settles(box.record("reply", "Q", {"n": 1}, tenant="quiet")).state == "done"
    assert len(provider.effects) < 1000


@pytest.mark.parametrize("repeat", [KEYED, "at_most_once"], ids=["keyed", "at_most_once"])
def test_calls_that_hang_never_fill_the_slots_or_a_shared_limit(box, provider, repeat):
    limits = {"desk": {"concurrency": 8}}
    box.apply(
        limits=limits, reply=tenant_kind(repeat, BY_TENANT, timeout="1h") | {"limits": ["desk"]}
    )
    release = threading.Event()

    async def hang(provider, request, writer):
        while not release.is_set():
            await asyncio.sleep(0.01)
        return await answer()(provider, request, writer)

    provider.routes["/stuck"] = hang
    record_for_each(box, "reply", ["stuck"], 50)
    box.dispatch()
    box.callback(release.set)
    until(lambda: provider.in_flight == 4)
    record_for_each(box, "reply", ["quiet"], 20)
    until(lambda: len(provider.effects) == 20)
    assert box.counts()["running"] >= provider.in_flight == 4
    release.set()
    assert box.comes_to_rest() == {"done": 70}
    assert provider.most_in_flight <= 8


def test_a_source_that_hangs_for_one_tenant_delays_no_other(box, provider):
    fact = {"http": "${PROVIDER_URL}/{{ tenant }}/plan", "timeout": "1h"}
    lookup = {"http": "${PROVIDER_URL}/{{ tenant }}/plan", "timeout": "1h", "found": "true"}
    box.apply(
        reply=tenant_kind(facts={"plan": fact}),
        call=tenant_kind(
            "at_most_once", {"url": "${PROVIDER_URL}/lost"}, lookup=lookup, breaker=False
        ),
    )
    provider.routes |= {"/stuck/plan": act_then("hang"), "/lost": act_then("close")}
    record_for_each(box, "reply", ["stuck"], 500)
    record_for_each(box, "call", ["stuck"], 30)
    box.dispatch()
    until(lambda: box.counts().get("in_doubt") == 30 and len(provider.requests) > 30 + 100)
    for name in ("reply", "call"):
        box.reaches(box.record(name, tenant="quiet"), "done")


@pytest.mark.parametrize("where", ["fact", "connection"])
def test_a_querys_error_is_its_own_tenants_and_quotes_no_secret(box, provider, where):
    box.sql(
        """CREATE SCHEMA b; CREATE TABLE b.account AS SELECT '1' AS token;
           CREATE SCHEMA c; CREATE TABLE c.account AS SELECT 'sk_live_of_c' AS token;
           CREATE FUNCTION token_of(tenant text, OUT token text) LANGUAGE plpgsql AS $$
           BEGIN EXECUTE format('SELECT token FROM %I.account', tenant) INTO token; END $$"""
    )
    source = {"sql": "select token_of(:t)::int as token", "params": {"t": "{{ tenant }}"}}
    if where == "fact":
        box.apply(reply=tenant_kind(facts={"account": source}))
    else:
        box.apply(
            connections={"own": source | {"secret": ["token"]}}, reply=tenant_kind(connection="own")
        )
    record_for_each(box, "reply", "abc")
    box.dispatch()
    until(lambda: box.counts() == {"done": 1, "waiting": 2})
    assert keys_sent(provider) == ["b:K-1"]
    assert box.sql(
        "SELECT DISTINCT effect_id FROM oncebox.history WHERE reason LIKE '%a.account%'"
    ) == [(1,)]
    assert ("sk_live_of_c" in box.everything_stored()) == (where == "fact")


def test_queries_that_hang_for_one_tenant_leave_connections_for_the_others(box, provider):
    wait = "select :n, pg_advisory_xact_lock_shared(hashtext(:t))::text"
    box.apply(
        reply=tenant_kind(
            facts={
                "plan": {
                    "sql": wait,
                    "params": {"t": "{{ tenant }}", "n": "{{ key }}"},
                    "timeout": "1h",
                }
            }
        )
    )
    holder = box.connect()
    holder.execute("SELECT pg_advisory_xact_lock(hashtext('stuck'))")
    box.dispatch()
    box.callback(holder.rollback)
    for number in range(10):
        box.record("reply", number, tenant="stuck")
        box.reaches(box.record("reply", number, tenant="quiet"), "done")
    holder.rollback()
    assert box.comes_to_rest() == {"done": 20}


def test_a_function_that_hangs_for_one_tenant_leaves_threads_for_the_others(box, provider, sdk):
    release = threading.Event()
    sdk.plan = lambda params: params["t"] != "stuck" or release.wait()
    box.apply(
        reply=tenant_kind(
            facts={"plan": {"python": "sdk:plan", "params": {"t": "{{ tenant }}"}, "timeout": "1s"}}
        )
    )
    record_for_each(box, "reply", ["stuck"], 40)
    box.dispatch()
    box.callback(release.set)
    until(lambda: box.counts() == {"waiting": 40})
    box.reaches(box.record("reply", tenant="quiet"), "done")


def test_large_payloads_that_hang_leave_room_for_the_others(box, provider):
    box.apply(reply=tenant_kind(http=BY_TENANT, timeout="1h"))
    for tenant, under_way in (("a", 40), ("b", 58)):
        provider.routes[f"/{tenant}"] = act_then("hang")
        for number in range(50):
            box.record("reply", number, {"text": "x" * 100_000}, tenant=tenant)
        if tenant == "a":
            box.spawn_dispatcher(lease="30s")
        until(lambda: len(provider.requests) >= under_way)  # noqa: B023
    box.reaches(box.record("reply", tenant="quiet"), "done")
    assert len(provider.requests) < 80


def test_every_one_of_many_tenants_gets_its_turn(box, provider, mode):
    box.apply(reply=tenant_kind())
    record_for_each(box, "reply", ["large"], 300)
    record_for_each(box, "reply", [f"t{number}" for number in range(700)], 2)
    box.drain()
    assert len(set(keys_sent(provider))) == len(provider.requests) == 1700


def test_a_breaker_is_each_tenants_own(box, provider):
    box.apply(
        reply=tenant_kind("at_most_once", BY_TENANT, breaker={"pause": "1h", "max_pause": "1h"})
    )
    provider.routes["/down"] = answer(503)
    box.dispatch()
    box.reaches(box.record("reply", "1", tenant="down"), "in_doubt")
    behind = box.record("reply", "2", tenant="down")
    assert box.settles(box.record("reply", "2", tenant="up")).state == "done"
    assert (box.get(behind).attempt, "breaker" in box.get(behind).reason) == (0, True)

    down, up = box.cli("tenants", "--json").json
    assert (down["breakers"], down["in_doubt"], list(down["failing"]), up["breakers"]) == (
        ["reply"],
        1,
        ["reply"],
        [],
    )
    with box.outbox.transaction() as tx:
        samples = {
            (s.name, s.labels.get("condition")): s
            for each in read_metrics(tx)
            for s in each.samples
        }
    assert [samples["oncebox_tenants", each].value for each in ("failing", "succeeding")] == [1, 1]
    assert [samples[name, None].value for name in ("oncebox_breaker_open", "oncebox_due")] == [0, 0]
    assert "down" not in str([each.labels for each in samples.values()])


def test_an_open_breaker_probes_and_closes(box, provider):
    box.apply(reply=tenant_kind(breaker={"after": 1, "pause": "20ms"}))
    provider.then(*[answer(503)] * 3)
    record_for_each(box, "reply", ["acme"], 2)
    box.dispatch()
    assert box.comes_to_rest() == {"done": 2}
    assert box.sql("SELECT tenant, open_until FROM oncebox.breaker") == [("acme", None)]


def test_a_limit_can_be_each_tenants_own(box, provider):
    limits = {
        "hourly": {"rate": "1/h", "per": "tenant"},
        "single": {"concurrency": 1, "per": "tenant"},
    }
    box.apply(
        limits=limits,
        reply=tenant_kind() | {"limits": ["hourly"]},
        note=tenant_kind() | {"limits": ["single"]},
    )
    provider.holding = True
    for name in ("reply", "note"):
        record_for_each(box, name, ["a", "b", "c"], 3)
    box.dispatch()
    until(lambda: provider.in_flight == 6)
    assert keys_sent(provider) == [f"{tenant}:K-1" for tenant in "aabbcc"]
    provider.holding = False
    until(lambda: box.counts() == {"done": 12, "proposed": 6})


def test_a_paused_tenant_waits_alone(box, provider):
    box.apply(reply=tenant_kind(), note=tenant_kind(policy=ALLOW))
    for name in ("reply", "note"):
        record_for_each(box, name, ["a", "b", "c"])
    box.cli("pause", "--tenant", "a", "--reason", "Unpaid")
    box.cli("pause", "reply", "--tenant", "b")
    box.drain()
    assert keys_sent(provider) == ["b:K-1", "c:K-1", "c:K-1"]
    assert box.outbox.get(kind="note", key="K-1", tenant="a").reason.endswith(": Unpaid.")
    assert "Resume the tenant" in box.cli("resume", "note", "--tenant", "a").err
    assert "Did you mean" not in box.cli("resume", "--tenant", "a").err
    box.cli("resume", "--tenant", "b")
    box.drain()
    assert box.counts() == {"done": 6}


def test_subjects_budgets_and_twins_are_each_tenants_own(box, provider):
    box.sql("CREATE TABLE plans AS SELECT * FROM (VALUES ('a', 5), ('b', 10)) plans (tenant, most)")
    plan = {"sql": "select most from plans where tenant = :t", "params": {"t": "{{ tenant }}"}}
    budget = {
        "name": "refunds",
        "limit": "facts.plan.most",
        "period": "1d",
        "amount": "payload.amount",
    }
    box.apply(
        refund=tenant_kind(facts={"plan": plan}, budgets=[budget]),
        mail=tenant_kind(similar={"same": ["amount"], "within": "1d"}),
        step=tenant_kind(
            subject="same", policy=[{"name": "a", "when": "tenant == 'b'", "then": "allow"}]
        ),
    )
    for name in ("refund", "mail", "step"):
        for tenant in "abc":
            for key in "12":
                box.record(name, key, tenant=tenant)
    box.drain()
    states = box.sql(
        "SELECT kind, tenant, string_agg(left(state, 4), ' ' ORDER BY state DESC) "
        "FROM oncebox.effect GROUP BY 1, 2 ORDER BY 1, 2"
    )
    assert [row[2] for row in states] == [
        *["done awai"] * 3,
        "done awai",
        "done done",
        "wait wait",
        "wait awai",
        "done done",
        "wait awai",
    ]
    assert "limit of the budget" in box.outbox.get(kind="refund", key="1", tenant="c").reason


@pytest.mark.parametrize(
    ("names", "state"),
    [
        ("['ann', 'bo']", "awaiting_approval"),
        ("['ann', 'ann']", "waiting"),
        ("[]", "waiting"),
        ("['ann', '']", "waiting"),
        ("'ann'", "waiting"),
        ("{'a': ['x']}[tenant]", "waiting"),
    ],
)
def test_too_few_approvers_hold_the_effect(box, provider, names, state):
    box.apply(
        refund=tenant_kind(
            policy=[{"name": "all", "then": "review", "approvals": 2, "approvers_from": names}]
        )
    )
    effect = box.record("refund", tenant="acme")
    box.drain()
    assert box.get(effect).state == state
    assert box.cli("approve", effect.id, "--by", "eve").code == 1
    assert box.cli("approve", effect.id, "--by", "ann").code == (state == "waiting")


def test_offboarding_cancels_and_erases_and_says_what_it_left(box, provider):
    box.apply(
        reply=tenant_kind("at_most_once", notify=[{"on": "cancelled", "kind": "tell"}]),
        tell=tenant_kind(),
    )
    provider.then(act_then("close"))
    doubt = box.record("reply", "doubt", {"text": "unsettled"}, tenant="acme")
    box.drain()
    for tenant in ("acme", "beta"):
        box.record("reply", "done", {"text": f"of-{tenant}"}, tenant=tenant)
    box.drain()
    box.record("reply", "unsent", {"text": "of-acme"}, tenant="acme")
    new_token(box, "agent", name="acme-bot", tenants=["acme"])
    new_token(box, "agent", name="shared", tenants=["acme", "beta"])
    assert "case counts" in box.cli("offboard", "Acme").err
    assert "Would cancel 1 effect" in box.cli("offboard", "acme", "--dry-run").out

    left = box.cli("offboard", "acme")
    assert (left.code, f"may have been sent: {doubt.id}." in left.out, "acme-bot" in left.out) == (
        1,
        True,
        True,
    )
    assert [each["status"] for each in box.cli("token", "list", "--json").json] == [
        "revoked",
        "active",
    ]
    assert "still have access: shared." in left.out
    assert "Cancelled 2 effects, and erased 3 effects" in left.out
    assert [text in box.everything_stored() for text in ("of-acme", "of-beta")] == [False, True]
    box.record("reply", "late", tenant="acme")
    box.drain()
    box.cli("resolve", doubt.id, "--as", "done")
    assert box.cli("offboard", "acme").code == 0
    assert ("unsettled" in box.everything_stored(), len(provider.effects)) == (False, 3)


MANY = [f"stuck-{number}" for number in range(50)]


@pytest.mark.parametrize("where", ["call", "function", "fact"])
def test_fifty_tenants_that_hang_leave_room_for_a_healthy_one(box, provider, sdk, where):
    release, sent = threading.Event(), []
    sdk.send = lambda payload, key, tenant: (
        sent.append(key) if tenant == "quiet" else release.wait()
    )
    provider.routes |= {f"/{tenant}": act_then("hang") for tenant in MANY}
    kind = tenant_kind("at_most_once", BY_TENANT, timeout="1h")
    if where == "function":
        kind = tenant_function_kind(timeout="1h")
    elif where == "fact":
        kind["facts"] = {"plan": {"http": BY_TENANT["url"], "timeout": "1h"}}
    box.apply(reply=kind)
    record_for_each(box, "reply", MANY, 30)
    if where == "function":
        box.dispatch()
        box.callback(release.set)
    else:
        box.spawn_dispatcher(lease="30s")
    until(lambda: box.counts().get("running", len(provider.requests)) >= 20)
    record_for_each(box, "reply", ["quiet"], 35)
    until(lambda: box.counts().get("done") == 35, box.counts)
    assert (
        len(
            sent
            or [
                each
                for each in provider.effects
                if (each.method, each.target) == ("POST", "/quiet")
            ]
        )
        == 35
    )
    assert box.counts().get("running", 0) <= 32 + 50


def test_tenants_that_are_known_to_hang_take_no_spare_slots(box, provider):
    provider.routes |= {f"/{tenant}": act_then("hang") for tenant in MANY}
    box.apply(reply=tenant_kind("at_most_once", BY_TENANT, timeout="2s", slots=4, breaker=False))
    record_for_each(box, "reply", MANY, 5)
    box.spawn_dispatcher(lease="30s")
    until(lambda: box.counts().get("in_doubt", 0) >= 50 + 8)
    assert box.counts().get("running", 0) <= 4
    assert box.settles(box.record("reply", tenant="quiet")).state == "done"


@pytest.mark.parametrize(("limits", "most"), [([], 4 + 200), (["desk"], 6)])
def test_a_kill_leaves_no_more_in_doubt_than_the_slots_and_the_spare_ones(
    box, provider, limits, most
):
    provider.holding = True
    kind = tenant_kind("at_most_once", timeout="1h", slots=4, limits=limits)
    box.apply(limits={"desk": {"concurrency": 6}}, reply=kind)
    record_for_each(box, "reply", [f"tenant-{number}" for number in range(250)])
    dispatcher = box.spawn_dispatcher()
    until(lambda: len(provider.requests) >= most)
    # These calls become slow in their turn, which must not add spare slots again.
    time.sleep(1.5 * SLOW_SECONDS)
    dispatcher.destroy()
    provider.holding = False
    box.dispatch(lease_seconds=2)
    until(lambda: box.counts() == {"in_doubt": most, "done": 250 - most}, box.counts)
    assert len(provider.requests) == 250


def test_spare_slots_that_end_while_the_tenants_are_read_are_not_taken(box, sdk, monkeypatch):
    release, spare, batches = threading.Event(), SpareSlots(), []
    read, lock = tenants.due_tenants, tenants.lock_due_of_tenants

    def reading_slowly(tx, *arguments):
        if len((due := read(tx, *arguments)).tenants) >= len(MANY) and not release.is_set():
            release.set()
            # The dispatcher's other work goes on only while the database is being asked.
            until(lambda: tx.values("SELECT pg_sleep(0.05)") and not spare.free(4))
        return due

    def locking(*arguments):
        batches.append(len(jobs := lock(*arguments)))
        return jobs

    monkeypatch.setattr("oncebox_dispatcher.tenants.SpareSlots", lambda: spare)
    monkeypatch.setattr(tenants, "due_tenants", reading_slowly)
    monkeypatch.setattr(tenants, "lock_due_of_tenants", locking)
    sdk.send = lambda payload, key, tenant: release.wait()
    box.apply(reply=tenant_function_kind(timeout="1h", slots=4))
    record_for_each(box, "reply", ["slow"], 3)
    box.dispatch()
    box.callback(release.set)
    until(lambda: spare.free(4))
    batches.clear()
    record_for_each(box, "reply", MANY)
    until(lambda: box.counts().get("done") == 53, box.counts)
    assert next(filter(None, batches)) <= 4


def test_a_tenant_whose_function_hangs_is_told_so(box, sdk):
    release = threading.Event()
    sdk.send = lambda payload, key, tenant: tenant == "quiet" or release.wait()
    box.apply(reply=tenant_function_kind(timeout="0.2s"))
    record_for_each(box, "reply", ["stuck"], 20)
    box.dispatch()
    box.callback(release.set)
    last = until(lambda: box.counts().get("in_doubt") == 10 and box.record("reply", tenant="stuck"))
    until(lambda: "that this tenant may have of reply is taken" in box.get(last).reason)
    told = box.cli("doctor")
    assert (told.code, "calls that hang fill the slots of reply for stuck" in told.out) == (1, True)
    assert "since earlier calls hang" in told.out
    assert box.settles(box.record("reply", tenant="quiet")).state == "done"
