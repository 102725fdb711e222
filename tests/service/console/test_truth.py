"""What a page shows is what is sent, and what it reports is what happened."""

import re

import pytest
from playwright.sync_api import expect

from oncebox import Conflict, Intent
from tests.support import shop
from tests.support.api import new_token
from tests.support.bank import ACCEPTS, payout_kind, settle
from tests.support.browsing import examine, press, shown, words
from tests.support.http_provider import answer
from tests.support.kinds import charge_kind, http_kind, purchase_kind
from tests.support.waiting import until

pytestmark = pytest.mark.thorough

SPEND = "double(payload.quantity) * facts.supplier.price"
BUDGETS = [{"name": "purchasing", "limit": 500_000, "period": "30d", "amount": SPEND}]
TWO = [{"name": "two", "then": "review", "approvals": 2}]


@pytest.fixture(autouse=True)
def catalog(box, provider):
    shop.open_shop(box, provider)


def fail(box, provider, *keys, status=402, kind="charge"):
    provider.then(*[answer(status)] * len(keys))
    receipts = [box.record(kind, key) for key in keys]
    box.drain()
    return receipts


def test_typing_that_was_closed_again_is_not_sent(box, provider, sign_in):
    approval, (failed,) = shop.order(box), fail(box, provider, "A")
    page = sign_in("approver", "operator")
    for effect, field, button in ((approval, "Quantity", "Approve"), (failed, "Amount", "Retry")):
        page.goto(f"/effects/{effect.id}")
        page.get_by_text("Correct it first").click()
        page.get_by_label(field).fill("900")
        expect(page.get_by_role("button", name=button, exact=True)).to_be_hidden()
        page.get_by_text("Correct it first").click()
        press(page, button)
        box.drain()
    assert [each.json.get("quantity") or each.json["amount"] for each in provider.effects] == [
        500,
        5,
    ]


def test_the_second_approver_sees_the_facts_and_cost_of_the_corrected_request(
    box, provider, sign_in
):
    box.sql("INSERT INTO suppliers VALUES ('SUP-9', true, 90)")
    box.apply(purchase_order=purchase_kind(schema=shop.SCHEMA, budgets=BUDGETS, policy=TWO))
    effect = shop.order(box)
    box.dispatch()
    first = sign_in("approver", at=f"/effects/{effect.id}")
    first.get_by_text("Correct it first").click()
    first.get_by_label("Supplier").fill("SUP-9")
    press(first, "Approve with these corrections")
    box.reaches(effect, "awaiting_approval")
    second = sign_in("approver", at=f"/effects/{effect.id}")
    assert shown(second, "Price") == "90.0"
    assert re.search("Read just now.*This takes 45,000", words(second))
    assert "risen from 19000 to 45000" in words(second)
    press(second, "Approve")
    first.reload()
    press(first, "Approve")
    box.reaches(effect, "done")
    assert [each.json["supplier"] for each in provider.effects] == ["SUP-9"]


def test_a_correction_that_fails_a_check_comes_back_to_its_approver(box, provider, sign_in):
    boxes = [{"that": "payload.quantity % 10 == 0", "else": "Order in boxes of 10."}]
    box.apply(purchase_order=purchase_kind(schema=shop.SCHEMA, checks=boxes))
    effect = shop.order(box)
    box.dispatch()
    page = sign_in("approver", at=f"/effects/{effect.id}")
    for typed in ("305", "300"):
        page.get_by_text("Correct it first").click()
        page.get_by_label("Quantity").fill(typed)
        press(page, "Approve with these corrections")
        if typed == "305":
            box.reaches(effect, "awaiting_approval")
            page.reload()
            assert "did not pass: Order in boxes of 10" in words(page) and "saved" not in words(
                page
            )
            assert (shown(page, "Quantity"), provider.effects) == ("500", [])
            examine(page, "sent-back")
            page.reload()
    box.reaches(effect, "done")
    assert [each.json["quantity"] for each in provider.effects] == [300]


def test_fields_can_be_filled_emptied_and_removed_and_errors_sit_at_theirs(box, provider, sign_in):
    lines = [{"sku": sku, "count": 1} for sku in "ABC"]
    effect = shop.order(box, lines=lines)
    box.dispatch()
    page = sign_in("approver", at=f"/effects/{effect.id}")
    page.get_by_text("Correct it first").click()
    page.get_by_label("Note").fill("By the back door")
    page.get_by_label("Needed by").fill("")
    page.get_by_label("Remove Lines 1").check()
    page.get_by_label("Lines 3. Count").fill("1.5")
    press(page, "Approve with these corrections")
    expect(page.get_by_label("Lines 3. Count")).to_have_accessible_description(
        "This must be a whole number."
    )
    expect(page.get_by_role("alert")).to_contain_text("Lines 3. Count")
    examine(page, "correction-fault")
    page.get_by_label("Lines 3. Count").fill("2")
    press(page, "Approve with these corrections")
    box.reaches(effect, "done")
    expected = {"supplier": "SUP-42", "quantity": 500, "urgent": True, "note": "By the back door"}
    assert provider.effects[0].json == expected | {"lines": [lines[1], {"sku": "C", "count": 2}]}


def test_an_outage_and_a_stuck_effect_need_a_person_and_say_what_to_do(box, provider, sign_in):
    box.apply(
        charge=http_kind(),
        mail=http_kind(after=["charge"]),
        sms=http_kind(http={"url": "${PROVIDER_URL}/sms"}),
    )
    provider.routes["/sms"] = answer(401)
    fail(box, provider, "A")
    mail, sms = box.record("mail", "A"), box.record("sms")
    box.dispatch()
    box.reaches(mail, "waiting"), until(lambda: box.get(sms).attempt > 3)
    page = sign_in("operator")
    for told in (
        "1 cannot get through",
        "1 stuck behind a failed",
        "Sms Not getting through",
        "Mail Stuck",
    ):
        assert told.lower() in words(page).lower()
    examine(page, "outage")
    page.get_by_role("link", name="1 stuck behind").click()
    page.get_by_role("link", name="Mail A").click()
    expect(page.locator(".verdict")).to_contain_text("and retry it, and this follows")
    examine(page, "stuck")
    page.get_by_role("link", name="Charge #1").click()
    expect(page.locator(".verdict")).to_contain_text("Waiting for this: Mail #2")
    press(page, "Retry")
    box.reaches(mail, "done")
    assert len(provider.effects) == 2


def test_bulk_keeps_the_filters_groups_by_reason_and_spares_what_was_dismissed(
    box, provider, sign_in
):
    (old,) = fail(box, provider, "OLD")
    box.sql("UPDATE oncebox.intent SET created_at = now() - interval '3 days'")
    dismissed, *_ = fail(box, provider, "A", "B", "C") + fail(box, provider, "D", status=404)
    fail(box, provider, "E", kind="payout")
    page = sign_in("operator", at=f"/effects/{dismissed.id}")
    page.get_by_text("Dismiss it").click()
    press(page, "Dismiss")
    page.goto("/?period=1h")
    page.get_by_role("link", name="5 failed").click()
    page.locator("select[name=kind]").select_option("Charge")
    page.get_by_role("textbox", name="From").fill("1h")
    press(page, "Search")
    page.get_by_role("link", name="Retry the failed").click()
    expect(page.get_by_label("By kind and reason").get_by_role("listitem")).to_contain_text(
        [re.compile("2 . Charge.*402", re.S), re.compile("1 . Charge.*404", re.S)]
    )
    press(page, "Retry 3 effects")
    box.drain()
    assert [box.get(each).state for each in (old, dismissed)] == ["failed", "failed"]
    assert len(provider.effects) == 3


def test_a_bulk_cancel_says_which_are_in_doubt_and_who_got_there_first(box, provider, sign_in):
    box.apply(charge=charge_kind(retry={"first": "1h", "max": "1h"}))
    fail(box, provider, "A", status=500)
    taken, _ = box.record(key="B"), box.record(key="C")
    page = sign_in("operator", at="/bulk/cancel?kind=charge")
    box.cli("cancel", taken.id, "--by", "night-shift")
    press(page, "Cancel 3 effects")
    assert re.search(
        "Cancelled 1 effect .* Now in doubt: 1.*Left alone: 1.*night-shift", words(page)
    )
    examine(page, "bulk-cancelled")


def test_a_decision_that_came_second_is_not_reported_as_saved(box, provider, sign_in):
    effect = shop.order(box)
    page = sign_in("approver", "operator", at=f"/effects/{effect.id}?did=approve")
    assert "saved" not in words(page)
    box.cli("reject", effect.id, "--by", "first", "--reason", "Too many")
    page.get_by_text("Reject it", exact=True).click()
    page.get_by_label("Why you reject it").fill("Too dear")
    press(page, "Reject")
    expect(page.get_by_role("alert")).to_contain_text(
        re.compile("Nothing of yours.*first: Too many")
    )
    page.goto("/")
    box.cli("pause", "charge", "--by", "first")
    page.get_by_label("Pause Charge").click()
    press(page, "Pause sending")
    assert "already paused by first" in words(page)


def test_a_killed_dispatchers_effect_is_not_said_to_be_on_its_way(box, provider, sign_in):
    provider.holding = True
    effect, dispatcher = box.record(), box.spawn_dispatcher(lease="1h")
    until(lambda: provider.effects)
    dispatcher.destroy()
    provider.holding = False
    box.sql("UPDATE oncebox.dispatcher SET seen_at = seen_at - interval '12s'")
    assert "Its dispatcher has gone silent" in words(sign_in("viewer", at=f"/effects/{effect.id}"))


def test_a_database_that_went_back_in_time_is_announced_on_every_page(box, provider, sign_in):
    box.cli("recover", "--rewound")
    page = sign_in("viewer")
    assert "Payout Held for recovery" in words(page) and "Nothing needs" not in words(page)
    examine(page, "rewound")
    page.goto("/approvals")
    assert "oncebox recover" in words(page)


def test_peaks_and_totals_are_true(box, provider, sign_in):
    box.record_numbered("payout", 45)
    for label in range(57):
        box.outbox.note("run", outcome=f"label-{label}")
    box.drain()
    text = words(sign_in("viewer", at="/?period=7d"))
    assert "0 unfinished now, at most 45" in text and "Business outcomes 57" in text


def test_a_search_a_run_and_an_event_tell_the_whole_story(box, provider, sign_in):
    undo = {"kind": "refund", "payload": {"charge": "{{ result.id }}"}}
    lines = {
        "schema": {
            "properties": {"sku": {"type": "string"}},
            "required": ["sku"],
            "type": "object",
        },
        "one_per": ["sku"],
    }
    box.apply(
        charge=charge_kind(undo=undo, bound=["customer"]),
        refund=http_kind(),
        pick=http_kind(**lines),
        pack=http_kind(after=["pick"], **lines),
    )
    for key in "AB":
        box.record(key=key, payload={"customer": f"CUST-{key}", "amount": 5})
    with pytest.raises(Conflict):
        box.outbox.commit(
            Intent("charge", {"customer": "CUST-A", "amount": 7}, "A", {"id": "rerun"})
        )
    picks = [box.record("pick", "E", {"sku": sku}).id for sku in "XY"]
    for sku in "XY":
        box.record("pack", "E", {"sku": sku})
    box.drain(), box.cli("undo", "A"), box.drain(), box.cli("erase", "B")
    page = sign_in("viewer", at="/find?q=CUST-A")
    assert re.search(r"Undone by Refund #\d+ Done", words(page))
    examine(page, "search-undone")
    page.goto("/find?q=CUST-B")
    assert "was erased has no values left" in words(page)
    page.goto("/run?id=rerun")
    assert shown(page, "Amount") == "7"
    page.goto("/event?key=E")
    expect(page.locator(".after")).to_have_text(
        [f"Comes after Pick #{each} Done" for each in picks]
    )


def test_an_approver_keeps_their_place_in_a_long_queue(box, provider, sign_in):
    box.apply(charge=http_kind(policy=TWO))
    box.record_numbered("charge", 55)
    box.drain()
    box.cli("approve", 3, "--by", "manager")
    page = sign_in("approver", at="/effects/2", name="manager")
    press(page, "Approve")
    examine(page, "approved")
    page.get_by_role("link", name="On to the next").click()
    expect(page).to_have_url(re.compile("/effects/4$"))
    page.goto("/approvals")
    assert "55 in all, and 53 that you can decide" in words(page)
    page.get_by_role("link", name="Next page").click()
    expect(page.locator(".effects .key")).to_have_text(["K-53", "K-54", "K-55", "K-2", "K-3"])
    examine(page, "queue-paged")
    page.goto("/effects/2/approve")
    expect(page).to_have_url(re.compile("/effects/2$"))


def test_typing_outlasts_a_session(box, provider, sign_in):
    effect = shop.order(box)
    page = sign_in("approver", at=f"/effects/{effect.id}")
    page.get_by_text("Correct it first").click()
    page.get_by_label("Quantity").fill("300")
    box.sql("UPDATE oncebox.session SET expires_at = now()")
    press(page, "Approve with these corrections")
    page.get_by_label("Token").fill(new_token(box, "approver"))
    press(page, "Sign in")
    assert (shown(page, "Quantity"), box.get(effect).approvals) == ("300", [])
    examine(page, "kept-form")
    press(page, "Send it")
    box.drain()
    assert [each.json["quantity"] for each in provider.effects] == [300]


@pytest.mark.parametrize(("typed", "sent"), [("2", 2), ('"2"', "2"), ("007", "007")])
def test_a_result_keeps_its_type(box, provider, sign_in, typed, sent):
    citing = {"json": {"payout": "{{ results.payout.id }}"}}
    box.apply(payout=http_kind("at_most_once"), receipt=http_kind(http=citing, after=["payout"]))
    effect = shop.doubt(box, provider)
    box.record("receipt", "PAY-1")
    page = sign_in("operator", at=f"/effects/{effect.id}")
    page.get_by_role("radio", name="It happened").check()
    page.get_by_label("the provider's ID").fill(typed)
    page.get_by_label("How you know").fill("Their dashboard")
    press(page, "Resolve")
    box.drain()
    assert [each.json for each in provider.effects] == [{"payout": sent}]


def test_an_accepted_effect_needs_nobody_but_a_flagged_report_does(box, provider, sign_in):
    provider.default = ACCEPTS
    box.apply(payout=payout_kind())
    effect, _ = box.record("payout", "A"), box.record("payout", "B")
    box.dispatch()
    until(lambda: box.counts() == {"accepted": 2})
    page = sign_in("operator")
    assert "Nothing needs a person" in words(page) and "2 accepted" in words(page)
    page.goto(f"/effects/{effect.id}")
    assert "has not ended yet" in words(page) and "reference: po_A" in words(page)
    assert page.locator("main form").count() == 0
    examine(page, "accepted")
    (
        settle(box, "po_B"),
        settle(box, "po_B", "failed", reason="<b>Returned</b>"),
        settle(box, "po_9"),
    )
    page.goto("/")
    page.get_by_role("link", name="1 flagged among").click()
    expect(page.locator(".effects li")).to_contain_text(["<b>Returned</b>", "fits no effect"])
    examine(page, "reports")
