import re
from datetime import UTC
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.support import shop
from tests.support.browsing import examine
from tests.support.http_provider import answer

MARKUP = "<img id=x src=x onerror=alert(1)>\"'><b id=x>{{7*7}}&amp;/../?#"
EMPTY = ["/", "/approvals", "/doubts", "/effects", "/bulk/retry?kind=charge", "/nowhere"]


def pages(effects, text):
    return [
        *EMPTY,
        *(f"/effects/{effect.id}" for effect in vars(effects).values()),
        "/event?key=PAY-1",
        "/conversation?id=TICKET-1",
        "/run?id=run_8f31",
        f"/run?{urlencode({'id': text})}",
        f"/effects?{urlencode({'key': text})}",
    ]


@pytest.mark.thorough
def test_empty_pages_are_accessible_and_fit_a_phone(box, provider, open_page, sign_in):
    page = open_page()
    page.goto("/")
    examine(page, "empty-sign-in")
    page = sign_in("approver", "operator")
    for place, path in enumerate(EMPTY):
        page.goto(path)
        examine(page, f"empty-{place}")


@pytest.mark.thorough
def test_full_pages_are_accessible_and_fit_a_phone(box, provider, sign_in):
    effects = shop.fill(box, provider)
    page = sign_in("approver", "operator")
    for place, path in enumerate(pages(effects, "Thank you")[:-2]):
        if path != "/nowhere":
            assert page.goto(path).ok
            examine(page, f"full-{place:02}")
    page.goto("/bulk/retry?kind=charge")
    box.cli("retry", effects.failed.id)
    with page.expect_navigation():
        page.get_by_role("button", name="Retry 1 effect").click()
    examine(page, "full-retried")


def test_markup_shows_as_text(box, provider, sign_in):
    effects = shop.fill(box, provider, MARKUP)
    page = sign_in("approver", "operator")
    page.set_viewport_size({"width": 360, "height": 600})
    without = []
    for path in pages(effects, MARKUP):
        page.goto(path)
        assert page.locator("#x").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        without += [path] * (MARKUP[:40] not in page.inner_text("main"))
    assert without == [
        "/approvals",
        "/bulk/retry?kind=charge",
        "/nowhere",
    ]
    page.goto(f"/effects/{effects.done.id}")
    page.locator(".gist a").first.click()
    assert page.inner_text("h1") == f"Event {MARKUP}"


def test_was_this_customer_charged(box, provider, sign_in):
    shop.fill(box, provider, "ORD-1")
    page = sign_in("viewer")

    def find(text):
        page.get_by_role("searchbox").fill(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        return page.locator(".effects .badge").all_inner_texts()

    assert (find("CUST-7"), find("CUST-11"), find("1780.50")) == (["Failed"], [], ["Done"])
    assert find(" CUST-118 ") == ["Done"]
    page.get_by_role("link", name="Charge ORD-1").click()
    expect(page.locator(".verdict")).to_contain_text("This happened")
    assert [each.json["customer"] for each in provider.effects if "customer" in each.json] == [
        "CUST-118"
    ]
    repeats = " ".join(
        page.locator("section:has(h2:text('Repeated 3 times'))").inner_text().split()
    )
    assert "Note, as it stands ORD-1 In the repeat Again: ORD-1" in repeats
    assert (
        "Refused, because it asked for something else. Amount, as it stands 1780.5 In the repeat 1870"
        in repeats
    )

    assert find("PAY-1") == ["Waiting", "In doubt"]
    page.goto("/event?key=PAY-1")
    expect(page.locator(".after")).to_contain_text("Comes after Payout #3 In doubt")
    page.get_by_role("link", name="effect 3").click()
    expect(page.locator("h1")).to_have_text("Payout")
    find("run_8f31")
    expect(page.locator("main")).to_contain_text("Allow, by the rule small")
    find("#3")
    expect(page.locator("h1")).to_have_text("Payout")


def test_a_search_is_shared_by_its_address_and_paged(box, provider, sign_in):
    shop.fill(box, provider)
    box.record_numbered("charge", 60)
    page = sign_in("viewer", at="/effects")
    page.locator("select[name=kind]").select_option("Charge")
    page.get_by_label("State").select_option("Proposed")
    page.get_by_label("From").fill("2h")
    page.get_by_role("textbox", name="Until").fill("2999-03-01 09:30")
    with page.expect_navigation():
        page.get_by_role("button", name="Search").click()
    first = page.locator(".effects .key").all_inner_texts()
    other = sign_in("viewer", at=page.url)
    assert other.locator(".effects .key").all_inner_texts() == first
    with other.expect_navigation():
        other.get_by_role("link", name="Next page").click()
    rest = other.locator(".effects .key").all_inner_texts()
    assert first + rest == [f"K-{n}" for n in range(60, 0, -1)] + ["ORD-4"]
    other.goto(f"/effects?{urlencode({'until': box.get(3).created_at.isoformat()})}")
    assert other.locator(".effects .key").all_inner_texts() == ["EVT-9", "EVT-8"]
    day = box.get(1).created_at.astimezone(UTC).date()
    other.goto(f"/effects?key=EVT-8&since={day}&until={day}")
    assert other.locator(".effects .key").all_inner_texts() == ["EVT-8"]
    other.goto("/effects?since=yesterday")
    expect(other.get_by_role("alert")).to_contain_text("From takes a duration")
    expect(other.get_by_label("From")).to_have_value("yesterday")


@pytest.mark.parametrize("period", ["1h", "7d"])
def test_the_overview_adds_up(box, provider, sign_in, period):
    shop.fill(box, provider)
    text = " ".join(sign_in("viewer", at=f"/?period={period}").inner_text("main").split())
    for told in (
        "1 awaiting approval",
        "1 in doubt",
        "1 failed",
        "4 done, 2 failed, errored, rejected or cancelled",
        "4 unfinished now",
        "Duplicates absorbed 2 1 reworded. Besides: 1 conflict",
        "Charge Paused 1 proposed",
        "Receipt No dispatcher 1 waiting",
    ):
        assert told in text


def test_a_missing_secret_and_an_old_effects_new_failure_need_a_person(box, provider, sign_in):
    box.apply(charge=shop.http_kind(), mail=shop.http_kind(http={"headers": {"X-Key": "${UNSET}"}}))
    provider.then(answer(400))
    old, held = box.record(), box.record("mail")
    box.sql("UPDATE oncebox.intent SET created_at = now() - interval '3 days'")
    box.dispatch()
    box.reaches(old, "failed"), box.reaches(held, "waiting")
    page = sign_in("viewer")
    expect(page.locator(".needs")).to_contain_text("held until something is mended")
    assert "A secret is missing" in page.inner_text("main")
    page.get_by_role("link", name="1 failed").click()
    expect(page.locator(".effects .key")).to_have_text("ORD-1")


def test_a_conversation_shows_its_effects_in_order_and_why_one_was_corrected(
    box, provider, sign_in
):
    shop.fill(box, provider, "Only 400 are left")
    page = sign_in("viewer")
    page.get_by_role("searchbox").fill("TICKET-1")
    page.keyboard.press("Enter")
    rows = page.locator("ul.effects > li")
    expect(rows).to_contain_text(["M-1", "M-2"])
    expect(rows.first).to_contain_text(re.compile("Only 400 are left"))
