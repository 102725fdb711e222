"""Observing changes no call, and says what enforcing would have done."""

import pytest

import oncebox
from tests.library.guards.test_gate import POLICY
from tests.support.http_provider import answer
from tests.support.proxies import Link
from tests.support.waiting import until


@pytest.fixture
def observe(box, deliver):
    """An observed call does not wait for a slow database, so each delivery here waits until it is stored."""

    def run(key, *calls, **options):
        def patiently(tool, *arguments):
            before = sum(box.counts().values())
            try:
                return tool(*arguments)
            finally:
                until(lambda: sum((c := box.counts()).values()) > before and "running" not in c)

        return deliver(key, *((patiently, *call) for call in calls), **options)

    return run


def test_every_call_runs_and_the_report_says_what_would_have_become_of_it(box, store, api, observe):
    refund = oncebox.guard(store.refund, observe=True, policy=POLICY)
    calls = [
        (refund, "A-1", 5),
        (refund, "A-1", 5),
        (refund, "A-1", 6),
        (refund, "B-1", 2000),
        (refund, "C-1", 9999),
    ]
    assert observe("M-1", *calls) == [{"id": number} for number in range(1, 6)]
    observe("M-2", calls[0], name="night")
    observe("M-2", calls[0], (refund, "D-1", 7), name="night")
    assert "wait for a dispatcher" in box.cli("report", "--observed").out
    box.drain()

    found = box.cli("report", "--observed", "--json").json
    counts = [
        [each[n] for n in ("caller", "calls", "absorbed", "stopped", "reviewed", "denied")]
        for each in found
    ]
    assert counts == [["role:postgres", 5, 1, 1, 1, 1], ["role:postgres as night", 3, 1, 0, 0, 0]]
    assert [each["id"] for each in found[0]["examples"]] == [2, 5, 4, 3]
    assert (
        "It would have been denied. The rule never denies it."
        in box.cli("report", "--observed").out
    )
    assert box.counts() == {"done": 8}

    (catalog := box.folder / "stricter.yaml").write_text(
        "kinds: {refund: {policy: [{name: all, then: review}]}}"
    )
    simulated = box.cli("simulate", catalog, "--json").json
    assert (simulated["before"], simulated["after"]) == (
        {"allow": 6, "review": 1, "deny": 1},
        {"review": 8},
    )


def test_an_apply_enforces_with_no_deploy_and_observed_endings_count(
    box, store, provider, observe, deliver
):
    refund = oncebox.guard(store.refund, observe=True)
    provider.then(answer(422, {"error": "Too much"}))
    calls = (refund, "A-1", 900), (refund, "A-1", 600)
    observe("M-1", *calls)
    observe("M-1", calls[1])
    box.apply(refund={})
    deliver(
        "M-0", (refund, "Z-1", 0)
    )  # On a busy machine, this first call may not hear of it in time.
    error, result, new = deliver("M-1", *calls, (refund, "B-1", 7))
    assert ("Too much" in error, result, new) == (True, {"id": 1}, {"id": 4})
    assert store.paid == [600, 600, 0, 7]


@pytest.mark.parametrize("fault", ["stopped", "frozen"])
@pytest.mark.parametrize("is_known", [True, False])
def test_a_database_that_is_away_changes_no_result(box, store, observe, deliver, fault, is_known):
    refund = oncebox.guard(store.refund, observe=True)
    with Link(box.url) as link:
        outbox = oncebox.Outbox(link.url)
        if is_known:
            observe("M-0", (refund, "Z-1", 0), outbox=outbox)
        link.is_frozen = fault == "frozen"
        if fault == "stopped":
            link.cut(3600)
        for number in range(3):
            assert deliver(f"M-{number}", (refund, "A-1", 5), outbox=outbox) == [
                {"id": len(store.paid)}
            ]
        link.cut(3600)
    assert store.paid[is_known:] == [5, 5, 5]


def test_an_observing_guard_runs_its_tool_even_with_no_block_or_a_wrong_key(store, deliver, caplog):
    assert oncebox.guard(store.refund, observe=True, name="never_enforced")("A-1", 5) == {"id": 1}
    assert "outside a block" in caplog.text
    assert deliver("M-1", (oncebox.guard(store.refund, observe=True, several=0), "A-1", 5)) == [
        {"id": 2}
    ]
    until(lambda: "`several` must be" in caplog.text)


def test_while_enforcing_the_tool_does_not_run_without_the_database(box, store):
    refund = oncebox.guard(store.refund)
    with Link(box.url) as link, oncebox.Outbox(link.url).tools("M-1"):
        link.cut(3600)
        with pytest.raises(
            oncebox.Unavailable, match=r"refund was not run\. The database cannot be reached"
        ):
            refund("A-1", 5)
    assert store.paid == []


def test_large_calls_that_do_not_fit_one_batch_are_judged_in_the_next(box, store, observe):
    refund = oncebox.guard(store.refund, observe=True, policy=POLICY)
    for number in range(12):
        observe(f"M-{number}", (refund, f"{number}" + "x" * 230_000, 9999))
    box.drain()
    (found,) = box.cli("report", "--observed", "--json").json
    assert (found["denied"], found["unjudged"]) == (12, 0)
