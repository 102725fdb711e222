"""People decide in Chromium, and the provider's ledger shows what came of it."""

import pytest
from playwright.sync_api import expect

from tests.support import shop
from tests.support.browsing import press, shown
from tests.support.http_provider import answer


@pytest.fixture(autouse=True)
def catalog(box, provider):
    shop.open_shop(box, provider)


def test_a_manager_judges_an_order_on_a_phone(box, provider, sign_in):
    effect = shop.order(box)
    shop.order(box, "EVT-LATER", quantity=100)
    box.dispatch()
    page = sign_in("approver", name="manager")
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_role("link", name="1 awaiting approval").first.click()
    page.get_by_role("link", name="Purchase order EVT-9").click()
    labels = ("Quantity", "Needed by", "Urgent", "Price")
    assert [shown(page, label) for label in labels] == ["500", "2027-01-15", "Yes", "38.0"]
    text = " ".join(page.inner_text("main").split())
    for told in (
        "No rule allows it",
        "Demand forecast says buy 86% confident 9 days of stock",
        "46,200 left of 50,000 for 30 days. This takes 19,000, and leaves 27,200.",
    ):
        assert told in text
    assert "{" not in text
    assert len(provider.effects) == 1
    press(page, "Approve")
    assert box.reaches(effect, "done").approvals[0]["by"] == "token:manager"
    assert [each.json["quantity"] for each in provider.requests] == [100, 500]


def test_correct_and_approve_changes_only_what_was_typed_over(box, provider, sign_in):
    note, lines = "\nTwo\r\nlines \u202e", [{"sku": "007", "count": 3}, {"sku": "B", "count": 4}]
    effect = shop.order(box, note=note, lines=lines, price=19.99)
    box.dispatch()
    page = sign_in("approver", at=f"/effects/{effect.id}")
    page.get_by_text("Correct it first").click()
    for typed, complaint in (("1,500", "with no commas"), ("0", "at least 1")):
        page.get_by_label("Quantity").fill(typed)
        page.get_by_label("Lines 2. Count").fill("40")
        page.keyboard.press("Enter")  # It decides nothing.
        press(page, "Approve with these corrections")
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(page.get_by_label("Lines 2. Count")).to_have_value("40")
    page.get_by_label("Quantity").fill(" 300 ")
    page.get_by_label("Urgent").select_option("No")
    press(page, "Approve with these corrections")
    box.reaches(effect, "done")
    (sent,) = provider.requests
    assert sent.json == {
        "supplier": "SUP-42",
        "quantity": 300,
        "deliverBy": "2027-01-15",
        "urgent": False,
        "note": note,
        "price": 19.99,
        "lines": [lines[0], {"sku": "B", "count": 40}],
    }


def test_rejecting_takes_a_reason_and_sends_nothing(box, provider, sign_in):
    effect = shop.order(box)
    page = sign_in("approver", at=f"/effects/{effect.id}", name="manager")
    page.get_by_text("Reject it", exact=True).click()
    page.get_by_label("Why you reject it").fill("  ")
    press(page, "Reject")
    expect(page.get_by_role("alert")).to_contain_text("Give a reason")
    page.get_by_label("Why you reject it").fill("Too many")
    press(page, "Reject")
    box.drain()
    assert (box.get(effect).reason, provider.requests) == (
        "Rejected by token:manager: Too many.",
        [],
    )


def test_a_stale_page_cannot_approve_a_changed_effect(box, provider, sign_in):
    box.apply(
        purchase_order=shop.purchase_kind(
            schema=shop.SCHEMA, policy=[{"name": "two", "then": "review", "approvals": 2}]
        )
    )
    effect = shop.order(box)
    page = sign_in("approver", at=f"/effects/{effect.id}")
    assert box.cli("approve", effect.id, "--set", "quantity=9000").code == 0
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("has changed since you saw it")
    box.drain()
    page.goto(f"/effects/{effect.id}")
    assert (shown(page, "Quantity"), provider.requests) == ("9000", [])
    press(page, "Approve")
    box.drain()
    assert [each.json["quantity"] for each in provider.requests] == [9000]


@pytest.mark.parametrize(
    ("choice", "state", "entries"),
    [("It happened", "done", 1), ("send it again", "done", 2), ("leave it", "failed", 0)],
)
def test_each_resolution_does_what_it_says(box, provider, sign_in, choice, state, entries):
    effect = shop.doubt(box, provider)
    box.record("receipt", "PAY-1")
    page = sign_in("operator", at="/doubts")
    page.get_by_role("link", name="Payout PAY-1").click()
    assert shown(page, "Reference") == provider.requests[0].headers["x-reference"]
    assert "did not find it" in shown(page, "Lookups")
    page.get_by_role("radio", name=choice).check()
    page.get_by_label("the provider's Reference").fill("po_9")
    page.get_by_label("How you know").fill("Checked their dashboard")
    press(page, "Resolve")
    box.drain()
    assert (box.get(effect).state, len(provider.effects)) == (state, entries)
    assert (box.get(effect).result == {"reference": "po_9"}) == (choice == "It happened")


def test_bulk_changes_touch_only_what_was_counted(box, provider, sign_in):
    def fail(*keys):
        provider.then(*[answer(402)] * len(keys))
        receipts = [box.record(key=key) for key in keys]
        box.drain()
        return receipts

    fail(1, 2, 3)
    page = sign_in("operator", at="/effects?kind=charge")
    page.get_by_role("link", name="Retry the failed").click()
    (latecomer,) = fail(4)
    provider.then(answer(402))
    press(page, "Retry 3 effects")
    box.drain()
    page.reload()  # Sends the form again.
    expect(page.locator("main")).to_contain_text("As they stand now: 2 done, 1 failed")
    box.drain()
    assert (len(provider.requests), len(provider.effects), box.get(latecomer).attempt) == (7, 2, 1)

    page.goto("/")
    page.get_by_label("Pause Charge").click()
    press(page, "Pause sending")
    box.record(key=5), box.record(key=6)
    page.goto("/effects?kind=charge")
    page.get_by_role("link", name="Cancel the unsent").click()
    box.record(key=7, payload={"amount": 7})
    press(page, "Cancel 2 effects")
    box.drain()
    assert len(provider.effects) == 2
    page.goto("/")
    press(page, "Resume Charge")
    box.drain()
    assert [each.json for each in provider.effects[2:]] == [{"amount": 7}]


def test_it_works_by_keyboard_alone(box, provider, sign_in):
    def tab_to(text):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.innerText").strip().startswith(text):
                return
        raise AssertionError(f"Tab never reaches {text}")

    def follow(text):
        tab_to(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")

    shop.order(box)
    shop.doubt(box, provider)
    page = sign_in("approver", "operator")
    for text in ("Approvals", "Purchase order", "Approve", "In doubt", "Payout"):
        follow(text)
    tab_to("As the provider gets it")
    for key in ("Tab", "ArrowDown", "Tab", "Tab", *"Gone"):
        page.keyboard.press(key)
    follow("Resolve")
    box.drain()
    assert (len(provider.effects), box.counts()) == (2, {"done": 2})


def test_resolving_asks_for_the_result_that_a_dependant_reads(box, provider, sign_in):
    citing = {"json": {"payout": "{{ results.payout.id }}"}}
    box.apply(
        payout=shop.http_kind("at_most_once"), receipt=shop.http_kind(http=citing, after=["payout"])
    )
    effect = shop.doubt(box, provider)
    box.record("receipt", "PAY-1")
    page = sign_in("operator", at=f"/effects/{effect.id}")
    page.get_by_role("radio", name="It happened").check()
    page.get_by_label("How you know").fill("Their dashboard")
    press(page, "Resolve")
    expect(page.get_by_role("alert")).to_contain_text("Other effects need it")
    page.get_by_label("the provider's ID").fill("po_9")
    press(page, "Resolve")
    box.drain()
    assert [each.json for each in provider.effects] == [{"payout": "po_9"}]


def test_an_approver_sees_the_path_and_query_and_hears_when_it_is_too_late(box, provider, sign_in):
    url = f"{provider.url}/hooks/T0K3N0123456789abcdef/users/{{{{ payload.user }}}}"
    box.apply(
        purge=shop.http_kind(
            http={"url": url, "method": "DELETE", "query": {"hard": True}}, policy=[]
        )
    )
    effect = box.record("purge", "K", {"user": "U-7"})
    box.drain()
    page = sign_in("approver", at=f"/effects/{effect.id}")
    page.get_by_text("As the provider gets it").click()
    expect(page.locator("main")).to_contain_text("/hooks/[secret]/users/U-7")
    assert shown(page, "Hard") == "Yes"
    box.cli("approve", effect.id)
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text(
        "Nothing of yours was saved. The last decision: Approved by"
    )
