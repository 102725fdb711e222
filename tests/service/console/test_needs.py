"""One list says what needs a person, wherever it is shown, and its figures are those of a count."""

import json
import re

import pytest

from tests.service.console.test_truth import fail
from tests.support import shop
from tests.support.bank import payout_kind, settle
from tests.support.browsing import examine, press, words
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.tenants import HELPDESK, connected_kind, open_accounts
from tests.support.waiting import until


def needs(box, *flags):
    return {
        each["cause"]: each["count"] for each in box.cli("report", "--json", *flags).json["needs"]
    }


def test_each_need_stays_however_old_and_leads_to_exactly_its_effects(box, provider, sign_in):
    box.apply(
        charge=http_kind(),
        mail=http_kind(after=["charge"]),
        sms=http_kind(),
        down=http_kind(
            http={"url": "${PROVIDER_URL}/down"},
            breaker={"after": 5, "pause": "1h", "max_pause": "1h"},
        ),
        payout=http_kind("at_most_once"),
    )
    provider.routes["/down"] = answer(500)
    fail(box, provider, "A")
    box.record("mail", "A"), box.record("mail", "never"), box.drain()
    shop.doubt(box, provider)
    box.record("mail", "PAY-1")
    box.sql("UPDATE oncebox.effect SET state_since = now() - interval '40 days' WHERE id <= 3")
    box.cli("pause", "sms"), box.record("sms"), box.record_numbered("down", 60)
    box.dispatch()
    expected = {"doubt": 1, "failed": 1, "blocked": 60, "stuck": 1, "orphaned": 1, "paused": 1}
    until(lambda: needs(box) == expected, lambda: needs(box))
    assert box.cli("report", "--json").json["human_intervention"]["count"] == 1
    for told in (box.cli("report").out, box.cli("doctor").out):
        assert "60 waiting, since the provider is down" in " ".join(told.split())

    page = sign_in("operator")
    assert "Healthy" not in words(page)
    examine(page, "needs")
    for place, count in enumerate(expected.values()):
        page.goto("/")
        page.locator(".need").nth(place).click()
        assert re.search(rf"\b{count} (effects?, newest|in all)", words(page))
    # The card's filter is in plain view, and so can be left.
    page.get_by_label("Needs a person").select_option("")
    press(page, "Search")
    assert "66 effects, newest first; 50 on this page" in words(page)
    assert [each["id"] for each in box.cli("list", "--need", "stuck", "--json").json] == [2]


@pytest.mark.parametrize("status", [500, 403, 400])
def test_a_tenant_whose_every_call_fails_is_not_healthy(box, provider, sign_in, status):
    open_accounts(box, provider, "acme")
    box.apply(connections={"helpdesk": HELPDESK}, reply=connected_kind("at_most_once"))
    provider.default = answer(status)
    box.record("reply", tenant="acme")
    box.dispatch()
    until(lambda: needs(box, "--tenant", "acme").keys() - {"unserved"})
    page = sign_in("operator", at="/tenants")
    until(lambda: page.reload() and "Healthy" not in words(page))
    assert "Tenants: acme" in " ".join(box.cli("doctor").out.split())


def test_a_returned_payout_is_not_green_and_its_flag_stays_until_it_is_dismissed(
    box, provider, sign_in, api
):
    provider.default = answer(202, {"id": "po_A", "status": "pending"})
    box.apply(payout=payout_kind())
    effect = box.record("payout", "A")
    box.dispatch()
    box.reaches(effect, "accepted")
    settle(box, "po_A"), settle(box, "po_9")
    page = sign_in("operator", at="/effects/1")
    assert ("This happened" in words(page), "pending" in words(page)) == (True, False)
    page.goto("/")
    page.get_by_role("link", name="1 report from providers settled nothing").click()
    assert "fits no effect" in words(page)

    settle(box, "po_A", "failed"), settle(box, None, "failed")
    box.sql("UPDATE oncebox.report SET at = now() - interval '40 days'")
    until(lambda: len(box.cli("reports", "--json").json) == 2)
    assert needs(box) == {"flagged": 2}
    for is_open in (True, False):
        page.goto("/effects/1")
        assert (
            "may have been returned" in words(page),
            page.locator("main .done:not(li)").count(),
        ) == (True, 0)
        if is_open:
            examine(page, "returned")
            press(page, "Dismiss")
    page.goto("/effects")
    assert "Done, but flagged" in words(page)
    assert "may have been returned" in box.cli("list", "--csv").out
    (left,) = api.client("viewer").get("/v1/reports").json()["reports"]
    page.goto("/reports")
    page.get_by_text("Dismiss it").click()
    press(page, "Dismiss")
    again = api.client("operator").post(f"/v1/reports/{left['id']}/dismiss")
    assert (needs(box), again.json()) == ({}, {"changed": False})


def test_a_possible_duplicate_stays_until_it_is_dismissed(box, provider, sign_in):
    box.apply(charge=http_kind())
    box.record(), box.drain()
    box.sql("UPDATE oncebox.effect SET possible_duplicate = true")
    page = sign_in("operator")
    page.get_by_role("link", name="1 possibly sent twice").click()
    page.get_by_role("link", name="Dismiss these").click()
    press(page, "Dismiss 1 effect")
    assert (needs(box), box.get(1).state) == ({}, "done")


@pytest.mark.thorough
def test_the_figures_are_those_of_a_count_over_several_days(box, provider, sign_in):
    open_accounts(box, provider, "acme", "beta")
    box.apply(connections={"helpdesk": HELPDESK}, reply=connected_kind())
    for day in (9, 5, 3, 0):
        for number in range(day + 2):
            box.record("reply", f"{day}-{number}", tenant=("acme", "beta")[number % 2])
        # Each fails, and two of them fail again. The first of those is then left.
        failures = day + 2
        for statuses in ([402] * failures, [402, 402], [402]):
            provider.then(*map(answer, statuses))
            box.drain()
            newest = box.cli("list", "--state", "failed", "--since", "1h", "--json").json
            for each in newest if len(statuses) > 1 else ():
                box.cli("retry", each["id"])
        back = f"interval '{day} days'"
        recent = "> now() - interval '1h'"
        box.sql(
            f"""SET session_replication_role = replica;
                UPDATE oncebox.history SET at = at - {back} WHERE at {recent};
                UPDATE oncebox.intent SET created_at = created_at - {back} WHERE created_at {recent};
                UPDATE oncebox.effect SET finished_at = finished_at - {back} WHERE finished_at {recent};
                RESET session_replication_role"""
        )
    box.sql(
        """TRUNCATE oncebox.tally, oncebox.tenant_tally;
           UPDATE oncebox.tally_cursor SET uncounted = DEFAULT, horizon = 0"""
    )
    page = sign_in("viewer")
    for period, tenant in (("7d", ""), ("24h", ""), ("7d", "acme")):
        done, failed = json.loads(
            box.value(
                f"""SELECT json_build_array(count(*) FILTER (WHERE state = 'done'),
                                            count(*) FILTER (WHERE state = 'failed'))::text
                    FROM oncebox.effects WHERE finished_at > now() - interval '{period}'
                      AND '{tenant}' IN ('', tenant)"""
            )
        )
        page.goto(f"/?period={period}&tenant={tenant}")
        assert (done > 0, f"{done} done, {failed} failed" in words(page)) == (True, True), words(
            page
        )
        assert f"of {done + failed} effects were rejected" in words(page)
        assert ("at most" in words(page)) == (not tenant)
    assert len(box.cli("list", "--need", "failed", "--json").json) == 4
