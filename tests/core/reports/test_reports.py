"""Reports that come early, late, twice, or about something else."""

import asyncio
import random
import signal

import psycopg
import pytest

import oncebox
from oncebox.client import Client
from tests.support.api import new_token
from tests.support.bank import ACCEPTS, payout_kind, settle
from tests.support.http_provider import act_then, answer
from tests.support.kinds import http_kind
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def bank(box, provider):
    provider.default = ACCEPTS
    box.apply(payout=payout_kind(), other=payout_kind(), at_once=http_kind())


def unapplied(box):
    return [(each["reference"], bool(each["flag"])) for each in box.cli("reports", "--json").json]


@pytest.mark.parametrize("outcome", ["done", "failed"])
@pytest.mark.parametrize("by", ["reference", "provider_key"])
def test_one_that_comes_before_the_reply_counts(box, provider, by, outcome):
    provider.holding = True
    effect = box.record("payout", "A")
    box.dispatch()
    (sent,) = until(lambda: provider.effects)
    names = (
        {"reference": "po_A"}
        if by == "reference"
        else {"reference": None, "provider_key": sent.key}
    )
    for _ in range(2):
        settle(box, outcome=outcome, **names)
    provider.holding = False
    box.reaches(effect, outcome)
    until(lambda: unapplied(box) == [])
    assert (box.events(effect).count("reported"), len(provider.requests)) == (1, 1)


def test_one_that_commits_beside_the_reply_is_found_afterwards(box, provider):
    provider.holding = True
    effect = box.record("payout", "A")
    box.dispatch()
    until(lambda: provider.effects)
    with box.engine.begin() as connection:
        assert box.outbox.settle(connection, "payout", "po_A", "done") == "kept"
        provider.holding = False
        box.reaches(effect, "accepted")
    box.reaches(effect, "done")


def test_one_applies_only_to_its_kind_and_to_an_attempt_claimed_before_it_came(box, provider):
    assert settle(box, "po_A") == "kept"
    effect = box.record("payout", "A")
    box.drain()
    assert settle(box, "po_A", kind="other") == "kept"
    box.sql("UPDATE oncebox.report SET look_at = now()")
    box.drain()
    assert (box.get(effect).state, unapplied(box)) == ("accepted", [("po_A", False)] * 2)
    box.sql("UPDATE oncebox.report SET at = at - interval '7 days' WHERE kind = 'other'")
    box.dispatch()
    until(lambda: len(unapplied(box)) == 1)
    assert (settle(box, "po_A"), unapplied(box)) == ("settled", [])


def test_one_that_is_empty_or_fits_several_settles_nothing(box, provider):
    provider.default = answer(202, {"id": "batch"})
    box.record("payout", "A"), box.record("payout", "B")
    box.drain()
    assert [settle(box, name) for name in ("batch", None, "", " ")] == ["flagged"] * 4
    assert (box.counts(), unapplied(box)) == ({"accepted": 2}, [(None, True), ("batch", True)])
    assert "effect 1 and effect 2" in " ".join(box.cli("reports").out.split())


def test_done_overturns_failed_and_stops_an_unsent_retry(box, provider):
    first, second = box.record("payout", "A"), box.record("payout", "B")
    box.drain()
    assert [settle(box, name, "failed") for name in ("po_A", "po_B")] == ["settled"] * 2
    assert box.cli("retry", second.id).code == 0
    assert [settle(box, name) for name in ("po_A", "po_B", "po_B")] == [
        "settled",
        "settled",
        "duplicate",
    ]
    box.drain()
    assert (box.counts(), len(provider.requests)) == ({"done": 2}, 2)
    assert (settle(box, "po_A", "failed"), box.get(first).state) == ("duplicate", "done")


def test_done_after_failed_ends_with_what_was_sent_and_is_flagged(box):
    effect = box.record("payout", "A", {"amount": 500})
    box.drain()
    settle(box, "po_A", "failed", result="Returned")
    box.cli("retry", effect.id, "--set", "amount=900")
    assert (settle(box, "po_A"), unapplied(box)) == ("settled", [("po_A", True)])
    done = box.get(effect)
    assert (done.payload, done.result, done.reference) == ({"amount": 500}, {"id": "po_A"}, "po_A")
    assert [each["id"] for each in box.cli("list", "--about", "po_A", "--json").json] == [effect.id]
    assert box.cli("audit", "verify").code == 0


@pytest.mark.parametrize(
    ("reports", "answers", "state", "is_doubled"),
    [
        ([("po_2", "done"), ("po_1", "done")], ["settled", "duplicate"], "done", True),
        ([("po_1", "failed"), ("po_2", "failed")], ["duplicate", "settled"], "failed", False),
        ([(None, "failed")], ["flagged"], "accepted", False),
    ],
)
def test_two_requests_under_one_key_are_told_apart(
    box, provider, reports, answers, state, is_doubled
):
    box.apply(payout=payout_kind("at_most_once"))
    provider.then(act_then("close"), answer(202, {"id": "po_2"}))
    effect = box.record("payout")
    box.drain(), box.cli("resolve", effect.id, "--as", "not-sent"), box.drain()
    key = box.get(effect).provider_key
    assert [settle(box, *report, provider_key=key) for report in reports] == answers
    assert (box.get(effect).state, box.get(effect).possible_duplicate) == (state, is_doubled)


def test_failed_against_one_that_was_done_at_once_is_flagged(box, provider):
    provider.then(answer(200, {"id": "po_1"}))
    effect = box.record("payout")
    box.drain()
    assert (settle(box, "po_1", "failed"), box.get(effect).state) == ("flagged", "done")


def test_failed_against_done_changes_nothing_and_is_flagged(box):
    effect = box.record("payout", "A")
    box.drain()
    assert [settle(box, "po_A", outcome) for outcome in ("done", "failed")] == [
        "settled",
        "flagged",
    ]
    assert (box.get(effect).state, unapplied(box)) == ("done", [("po_A", True)])


def test_one_about_an_earlier_generation_does_not_fail_the_retry(box, provider):
    effect = box.record("payout", "A")
    box.drain()
    settle(box, "po_A", "failed")
    provider.then(answer(202, {"id": "po_again"}))
    box.cli("retry", effect.id)
    box.drain()
    old_key = provider.effects[0].key
    settle(box, "po_A", "failed"), settle(box, None, "failed", provider_key=old_key)
    assert (box.get(effect).state, box.get(effect).reference) == ("accepted", "po_again")
    settle(box, "po_A")
    assert (box.get(effect).state, box.get(effect).possible_duplicate) == ("done", True)


@pytest.mark.parametrize("outcome", ["done", "failed"])
def test_one_settles_an_effect_whose_reply_was_lost(box, provider, outcome):
    slow = {"first": "1h", "max": "1h"}
    box.apply(payout=payout_kind("at_most_once"), other=payout_kind(retry=slow))
    provider.default = act_then("close")
    effects = {name: box.record(name) for name in ("payout", "other")}
    box.drain()
    assert box.counts() == {"in_doubt": 1, "ready": 1}
    for name, effect in effects.items():
        settle(box, None, outcome, name, provider_key=box.get(effect).provider_key)
    box.make_due(), box.drain()
    assert (box.counts(), len(provider.requests)) == ({outcome: 2}, 2)


def test_an_acceptance_that_outlived_its_lease_ends_the_doubt(box, provider):
    box.apply(payout=payout_kind("at_most_once"))
    provider.holding = True
    effect, frozen = box.record("payout", "A"), box.spawn_dispatcher(lease="1s")
    until(lambda: provider.effects)
    frozen.send_signal(signal.SIGSTOP)
    box.dispatch()
    box.reaches(effect, "in_doubt")
    provider.holding = False
    frozen.send_signal(signal.SIGCONT)
    assert box.reaches(effect, "accepted").reference == "po_A"
    assert (settle(box, "po_A"), len(provider.requests)) == ("settled", 1)


def test_each_way_in_needs_the_right_to_settle(box, api):
    for key in "ABCD":
        box.record("payout", key)
    box.drain()
    role, url = box.new_role()
    box.cli("grant", role)
    own = box.connect(url)
    with pytest.raises(oncebox.Forbidden, match=f"grant {role} --settle"):
        oncebox.Outbox(box.engine).settle(own, "payout", "po_A", "done")
    assert "may settle payout" in box.cli("grant", role, "--settle", "--kind", "payout").out
    assert own.execute("SELECT oncebox.settle('payout', 'po_A', 'done')").fetchone() == ("settled",)
    own.commit()
    with pytest.raises(psycopg.Error, match="may not settle other"):
        own.execute("SELECT oncebox.settle('other', 'po_A', 'done')")
    assert "settle" not in box.cli("revoke", role, "--settle").out

    with pytest.raises(oncebox.Forbidden):
        Client(api.url, new_token(box, "agent")).settle("payout", "po_B", "done")
    assert Client(api.url, new_token(box, "reporter")).settle("payout", "po_B", "done") == "settled"
    assert (
        "cannot also be"
        in box.cli("token", "create", "x", "--role", "agent", "--role", "reporter").err
    )

    async def rolled_back_then_committed():
        outbox = oncebox.AsyncOutbox(box.url)
        for reference, end in (("po_C", "rollback"), ("po_D", "commit")):
            async with outbox.engine.connect() as connection:
                await outbox.settle(connection, "payout", reference, "failed")
                await getattr(connection, end)()
        await outbox.engine.dispose()

    asyncio.run(rolled_back_then_committed())
    assert [box.get(n).state for n in range(1, 5)] == ["done", "done", "accepted", "failed"]


def test_a_bad_report_names_its_fault_and_leaves_the_transaction_usable(box):
    faults = {
        "no kind": {"kind": "payuot"},
        "takes no reports": {"kind": "at_once"},
        "done or failed": {"outcome": "paid"},
        "255": {"reference": "x" * 256},
        "64 KiB": {"result": "x" * 70_000},
        "tenant": {"tenant": "acme"},
    }
    with box.engine.begin() as connection:
        for complaint, change in faults.items():
            with pytest.raises(oncebox.OnceboxError, match=complaint):
                box.outbox.settle(
                    connection, **{"kind": "payout", "reference": "po", "outcome": "done"} | change
                )
        assert box.outbox.record(connection, "payout", "A", {}).created
    assert unapplied(box) == []


@pytest.mark.thorough
def test_those_that_fit_nothing_are_written_once_and_capped_for_each_tenant(box):
    box.apply(payout=payout_kind(per_tenant=True))

    def send(tenant, count):
        box.sql(
            """SELECT count(*) FROM generate_series(1, %s) n, oncebox.settle(
                   'payout', 'stray-' || n, 'done', tenant => %s, result => to_jsonb(ARRAY(
                       SELECT md5(n || '-' || m) FROM generate_series(1, 1500) m)))""",
            count,
            tenant,
        )

    send("quiet", 2)
    send("flood", 500)
    kept = "SELECT tenant, reference, xmin::text FROM oncebox.report ORDER BY at"
    before = box.sql(kept)
    assert [row[:2] for row in (*before[:2], before[-1])] == [
        ("quiet", "stray-1"),
        ("quiet", "stray-2"),
        ("flood", "stray-500"),
    ]
    assert 15 < box.value("SELECT sum(pg_column_size(result)) / 2 ^ 20 FROM oncebox.report") < 16.5
    box.drain()
    assert box.sql(kept) == before


def test_only_the_newest_ten_thousand_small_strays_are_kept(box):
    box.sql(
        """INSERT INTO oncebox.report (digest, at, kind, tenant, reference, outcome, actor, look_at)
           SELECT int4send(n), now() - n * interval '1s', 'payout', '', n, 'done', 'bank', 'infinity'
           FROM generate_series(1, 10050) n"""
    )
    # A report of this size always counts the others.
    assert settle(box, "0", result=random.Random(1).randbytes(3000).hex()) == "kept"
    kept = "SELECT count(*), min(reference::int), max(reference::int) FROM oncebox.report"
    assert box.sql(kept) == [(10_000, 0, 9_999)]
