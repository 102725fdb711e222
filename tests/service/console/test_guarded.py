"""Guarded effects in the console and the metrics."""

from contextlib import suppress

import oncebox
from oncebox_service.metrics import OutboxCollector
from tests.support.browsing import examine, words
from tests.support.waiting import until


def test_observed_and_errored_calls_are_shown_and_counted(box, sign_in):
    def refund(order_id, cents):
        if cents > 5:
            raise ValueError("Only 5 are left")

    for _ in range(2):
        with box.outbox.tools("M-1"):
            oncebox.guard(refund, name="seen", observe=True)("A-1", 5)
    with box.outbox.tools("M-2"), suppress(ValueError):
        oncebox.guard(refund)("A-1", 9)

    page = sign_in("operator", at="/")
    page.get_by_role("link", name="Observed").first.click()
    assert "2 calls. Enforcing would have had 1 absorbed." in words(page)
    assert "Would not run again" in words(page)
    examine(page, "observed")
    page.goto("/effects/3")
    assert ("Only 5 are left" in words(page), page.get_by_role("button", name="Retry").count()) == (
        True,
        0,
    )
    examine(page, "errored")

    def errors():
        (family,) = (each for each in OutboxCollector(box.url).collect() if "errored" in each.name)
        return {each.labels["kind"]: each.value for each in family.samples}

    box.dispatch()
    until(lambda: errors() == {"refund": 1, "seen": 0}, errors)


def test_a_call_that_no_agent_comes_for_needs_a_person(box, sign_in):
    def refund(order_id):
        raise oncebox.Refused("No such order")

    with box.outbox.tools("M-1"), suppress(oncebox.Refused):
        oncebox.guard(refund)("A-1")
    box.cli("retry", 1)
    box.sql("UPDATE oncebox.effect SET state_since = now() - interval '11 minutes'")
    assert "1 waiting, since no agent has come" in words(sign_in("operator"))
    (family,) = (each for each in OutboxCollector(box.url).collect() if "needs_a" in each.name)
    assert [(each.labels, each.value) for each in family.samples] == [
        ({"kind": "refund", "cause": "unclaimed"}, 1)
    ]
