"""Every button does what its page said, and every form is safe to send twice."""

import csv
import re

import pytest
from playwright.sync_api import expect

from oncebox_core.effects import search
from tests.service.console.test_truth import TWO, fail
from tests.support import shop
from tests.support.api import new_token
from tests.support.bank import ACCEPTS, payout_kind, settle
from tests.support.browsing import PHONE, examine, press, send_twice, shown, words
from tests.support.http_provider import answer
from tests.support.kinds import charge_kind, http_kind
from tests.support.tenants import HELPDESK, connected_kind, open_accounts

pytestmark = pytest.mark.thorough

ONCE = "at_most_once"
LATER = {"first": "1h", "max": "1h"}


def doubted(box, provider, key, kind="once"):
    return fail(box, provider, key, status=500, kind=kind)[0]


def cancelled_doubt(box, provider, key):
    box.cli("cancel", (effect := doubted(box, provider, key, "slow")).id)
    return effect


def undone_doubt(box, provider, key):
    effect = doubted(box, provider, key)
    box.cli("undo", key)
    return effect


def left_failed(box, provider, key):
    box.cli("resolve", (effect := cancelled_doubt(box, provider, key)).id, "--as", "failed")
    return effect


def returned(box, provider, key):
    provider.then(ACCEPTS)
    effect = recorded("payout")(box, provider, key)
    settle(box, f"po_{key}"), settle(box, f"po_{key}", "failed")
    return effect


def recorded(kind, *answers):
    def record(box, provider, key):
        provider.then(*answers)
        effect = box.record(kind, key)
        box.drain()
        return effect

    return record


def guarded_call(outcome):
    def call(box, _, key):
        lease = key * 8
        box.sql("SELECT oncebox.try_declare('tool', '{}', NULL)")
        effect = box.value(
            """SELECT (receipt).id FROM oncebox.try_claim(
                   'tool', %s, '{}', NULL, NULL, NULL, NULL, NULL, %s, 3600, 'claim', NULL)""",
            *(key, lease),
        )
        if outcome:
            box.sql(
                "SELECT oncebox.try_end_attempt(%s, %s, 'No.', NULL, NULL, NULL, NULL)",
                lease,
                outcome,
            )
        assert box.get(effect).state == (outcome or "running")
        return effect

    return call


SENT, CANCELLED = ("sent if it passes", "done"), ("never be sent", "cancelled")
DONE, FAILED = ("marked done", "done"), ("marked failed", "failed")
WITHDRAWN = {
    "It happened": DONE,
    "mark it cancelled": ("is not sent", "cancelled"),
    "leave it": FAILED,
}
# For each situation: every button, with what the page promises and the state that it then comes to.
SITUATIONS = {
    "proposed": (lambda box, _, key: box.record("charge", key), {"Cancel": CANCELLED}),
    "waiting": (recorded("follower"), {"Cancel": CANCELLED}),
    "ready": (recorded("slow", answer(500)), {"Cancel": ("left in doubt", "in_doubt")}),
    "approval": (
        recorded("one"),
        {"Approve": SENT, "Reject": ("never be sent", "rejected"), "Cancel": CANCELLED},
    ),
    "first approval": (
        recorded("two"),
        {
            "Approve": ("1 more approval", "awaiting_approval"),
            "Reject": ("never", "rejected"),
            "Cancel": CANCELLED,
        },
    ),
    "another's approval": (recorded("anas"), {"Cancel": CANCELLED}),
    "doubt": (doubted, {"It happened": DONE, "send it again": SENT, "leave it": FAILED}),
    "cancelled doubt": (cancelled_doubt, WITHDRAWN),
    "undone doubt": (undone_doubt, WITHDRAWN),
    "failed": (
        recorded("charge", answer(402)),
        {"Retry": SENT, "Dismiss": ("stays as it is", "failed")},
    ),
    "left failed": (left_failed, {}),
    "returned": (returned, {"Dismiss": ("stays as it is", "done")}),
    "accepted": (recorded("payout", ACCEPTS), {}),
    "done": (recorded("charge"), {}),
    "errored": (guarded_call("errored"), {}),
    "running": (guarded_call(None), {}),
    "rejected": (recorded("denied"), {}),
    "cancelled": (
        lambda box, _, key: box.cli("cancel", box.record("charge", key).id, "--json").json["id"],
        {},
    ),
}


@pytest.fixture(autouse=True)
def catalog(box, provider):
    box.apply(
        charge=http_kind(),
        follower=http_kind(after=["charge"]),
        once=http_kind(ONCE),
        slow=http_kind(retry=LATER),
        payout=payout_kind(),
        one=http_kind(policy=[]),
        two=http_kind(policy=TWO),
        anas=http_kind(policy=[{"name": "ana", "then": "review", "approvers": ["Ana"]}]),
        denied=http_kind(policy=[{"name": "no", "then": "deny"}]),
    )


def offered(page):
    buttons = page.locator(
        ".decide button:not([hidden]), .decide .option strong"
    ).all_text_contents()
    return [each for each in buttons if each != "Resolve" and "corrections" not in each]


@pytest.mark.parametrize("part", range(3))
def test_every_button_does_what_its_page_said(box, provider, sign_in, part):
    page = sign_in("approver", "operator")
    page.set_viewport_size(PHONE)
    for number, (name, (make, buttons)) in list(enumerate(SITUATIONS.items()))[part::3]:
        for place, (button, (promise, state)) in enumerate(buttons.items() or [(None, ("", ""))]):
            box.sql("DELETE FROM oncebox.breaker")
            effect = box.get(make(box, provider, f"K{number}x{place}"))
            page.goto(f"/effects/{effect.id}")
            assert [*map(str.__contains__, offered(page), buttons)] == [True] * len(
                offered(page)
            ), name
            assert len(offered(page)) == len(buttons), name
            if button is None:
                continue
            page.evaluate(
                "for (const each of document.querySelectorAll('.decide > details')) each.open = true"
            )
            form = page.locator(".decide form").filter(has_text=re.compile(button))
            if effect.state == "in_doubt":
                expect(form.locator(".option").filter(has_text=button)).to_contain_text(promise)
                form.get_by_role("radio", name=button).check()
            else:
                expect(form).to_contain_text(promise)
            form.locator("[name=reason]").fill("Checked")
            requests = len(provider.requests)
            send_twice(page, form.locator("button:not([hidden])").first)
            assert page.get_by_role("alert").count() == 0, (name, button, words(page))
            box.drain()
            sent = len(provider.requests) - requests
            assert (box.get(effect).state, sent) == (state, promise == SENT[0]), (name, button)


def test_a_recovery_hold_offers_nothing_and_a_keyed_doubt_then_shows_its_key(
    box, provider, sign_in, api
):
    effects = [
        SITUATIONS[name][0](box, provider, name)
        for name in ("failed", "doubt", "approval", "proposed")
    ]
    box.cli("recover", "--rewound")
    page = sign_in("approver", "operator")
    for effect in effects:
        page.goto(f"/effects/{effect.id}")
        assert (offered(page), "Nothing can be decided until" in words(page)) == ([], True)
    assert "has not happened yet" not in words(page)
    for queue in ("/approvals", "/doubts"):
        page.goto(queue)
        assert re.search("0 that you can decide.*Decisions wait until", words(page))
    page.goto("/effects?kind=charge")
    assert page.get_by_role("link", name=re.compile("Retry|Cancel")).count() == 0
    retry, _ = api.client("operator").get("/v1/effects/1").json()["actions"]
    assert (retry["is_possible"], "Cannot retry" in box.cli("show", 1).out) == (False, True)
    box.cli("recover", "--doubt")
    page.goto("/effects/3")
    assert (box.get(3).state, box.get(3).provider_key in words(page)) == ("in_doubt", True)
    box.dispatch()
    page.get_by_role("radio", name="send it again").check()
    page.get_by_label("How you know").fill("Not there")
    press(page, "Resolve")
    box.reaches(3, "awaiting_approval")
    page.reload()
    assert ("decision is saved" in words(page), "lapsed" in words(page)) == (True, False)


def test_a_doubled_correction_reference_or_bulk_form_tells_what_the_first_did(
    box, provider, sign_in
):
    approval, doubt = recorded("one")(box, provider, "A"), doubted(box, provider, "B")
    fail(box, provider, "C", "D")
    page = sign_in("approver", "operator", at=f"/effects/{approval.id}")
    page.set_viewport_size(PHONE)
    page.get_by_label("Comment").fill("Too dear")
    page.get_by_text("Correct it first").click()
    page.get_by_label("Amount").fill("3")
    send_twice(page, page.get_by_role("button", name="Approve with these"))
    assert re.search("The decision is saved. Approved by [^:]*: Too dear", words(page))
    page.goto(f"/effects/{doubt.id}")
    page.get_by_role("radio", name="It happened").check()
    page.get_by_label("the provider's Reference").fill("po_9")
    page.get_by_label("How you know").fill("Their dashboard")
    send_twice(page, page.get_by_role("button", name="Resolve"))
    assert "The decision is saved" in words(page)
    page.goto("/bulk/retry?kind=charge")
    press(page, "Retry 2 effects")
    box.drain()
    page.reload()
    assert re.search("sent before It retried 2 effects.*stand now: 2 done", words(page))
    assert sorted(each.json["amount"] for each in provider.effects) == [3, 5, 5]


def test_an_old_resume_does_not_end_a_newer_pause(box, sign_in):
    box.cli("pause", "charge")
    page = sign_in("operator")
    box.cli("resume", "charge"), box.cli("pause", "charge", "--by", "ana", "--reason", "Incident")
    press(page, "Resume Charge")
    assert "it was paused by ana: Incident. It stays so" in words(page)
    assert "was paused already" in box.cli("pause", "charge").out


def test_only_a_named_approver_decides_whatever_the_capitals(box, provider, sign_in):
    effect = recorded("anas")(box, provider, "A")
    assert "Nobody else can reject it" in box.cli("reject", effect.id, "--by", "bob").err
    press(sign_in("approver", at=f"/effects/{effect.id}", name="ana"), "Approve")
    box.drain()
    assert len(provider.effects) == 1


def test_a_correction_that_no_fact_can_read_comes_back_and_a_second_approver_sees_one(
    box, provider, sign_in
):
    fields = {"id": {"type": "string", "pattern": "^[0-9a-z-]+$"}, "count": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": ["id"]}
    fact = {"sql": "SELECT CAST(:id AS uuid)::text AS id", "params": {"id": "{{ payload.id }}"}}
    policy = [TWO[0] | {"when": "facts.found.id != ''"}]
    box.apply(order=http_kind(schema=schema, facts={"found": fact}, policy=policy))
    effect = box.record("order", "A", {"id": (uuid := "0" * 32), "count": 500})
    box.drain()
    page = sign_in("approver", at="/effects/1", name="ana")
    page.set_viewport_size(PHONE)
    page.get_by_text("Correct it first").click()
    for typed, told in (
        ("", "This is required"),
        ("A B", "not in the expected form"),
        ("0x0", "saved"),
    ):
        page.get_by_label("ID").fill(typed)
        press(page, "Approve with these corrections")
        assert (told in words(page), "[0-9" in words(page)) == (True, False)
    box.drain()
    page.reload()
    assert (shown(page, "ID"), "taken back, and is no part" in words(page)) == (uuid, True)
    page.get_by_text("Correct it first").click()
    page.get_by_label("Count").fill("300.0")
    press(page, "Approve with these corrections")
    box.drain()
    second = sign_in("approver", at="/effects/1")
    assert re.search("ana corrected it just now: Count, before 500 After 300 ", words(second))
    second.get_by_text("Correct it first").click()
    assert "A correction cancels the approvals given so far" in words(second)
    assert not re.search(r"token:|role:|awaiting_approval|[{}]", words(second)), words(second)
    examine(second, "corrected")
    second.reload()
    press(second, "Approve")
    box.drain()
    assert (box.get(effect).state, repr(provider.effects[0].json["count"])) == ("done", "300")


def test_a_search_and_a_bulk_retry_say_what_they_leave_out(box, provider, sign_in):
    box.apply(charge=charge_kind(bound=["customer"]), mail=http_kind())
    provider.then(answer(body={"id": "ch_77"}))
    box.record(payload={"customer": "C-1", "amount": 5}), box.drain()
    provider.then(*[answer(402)] * 3)
    for key in "ABC":
        box.record("mail", key, {"customer": "C-1"})
    box.drain(), box.cli("dismiss", 2), box.cli("dismiss", 3), box.record_numbered("mail", 55)
    page = sign_in("operator", at="/find?q=C-1")
    assert re.search("Customer in Charge.*left out, as were all fields of .*Mail", words(page))
    page.goto("/find?q=ch_77")
    indexed = "SELECT upto = (SELECT max(id) FROM oncebox.history) FROM oncebox.term_cursor"
    box.outbox.database.run(search.index_batch, box.value("SELECT max(id) FROM oncebox.history"))
    assert box.value(indexed)  # So only the index can find it.
    page.reload()
    assert ("about=ch_77" in page.url, "1 effect," in words(page)) == (True, True)
    page.goto("/effects?kind=mail")
    assert "58 effects" in words(page)
    page.get_by_role("link", name="Retry the failed").click()
    assert "Retry 1 effect? This leaves out 2 failures that a person dismissed" in words(page)


def test_a_tenant_that_is_typed_counts_for_the_search_and_its_download(box, provider, sign_in):
    open_accounts(box, provider, "acme", "beta")
    box.apply(connections={"helpdesk": HELPDESK}, reply=connected_kind())
    box.record("reply", tenant="acme"), box.record("reply", tenant="beta")
    page = sign_in("viewer", at="/find?q=ORD-1")
    assert "choose the tenant first" in words(page)
    page.get_by_label("Tenant").fill("acme")
    press(page, "Search")
    page.get_by_role("link", name="Open ORD-1").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download all as CSV").click()
    assert [
        row["tenant"]
        for row in csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    ] == ["acme"]


def test_a_months_books_can_be_summed(box, provider, sign_in):
    provider.then(*(answer(body={"id": f"re_{n}", "fee": {"cents": n}}) for n in range(3)))
    for number, amount in enumerate([19.99, "-5", 1000]):
        box.record("charge", number, {"amount": amount, "note": "=1+1", "card": 10**16})
        box.drain()
    for number, moment in enumerate(["11-30 23:30", "12-31 22:30", "12-31 23:30"]):
        box.sql(f"UPDATE oncebox.effect SET finished_at = '2025-{moment}Z' WHERE id = {number + 1}")
    page = sign_in("viewer", at="/effects")
    for label, typed in (
        ("From", "2025-12-01"),
        ("Until", "2025-12-31"),
        ("Time zone", "Europe/Berlin"),
    ):
        page.get_by_role("textbox", name=label).fill(typed)
    page.get_by_label("Those times are").select_option("done")
    press(page, "Search")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download all as CSV").click()
    text = download.value.path().read_text("utf-8-sig")
    columns = (
        "finished_at",
        "payload.amount",
        "payload.note",
        "payload.card",
        "result.id",
        "result.fee.cents",
    )
    assert [[row[name] for name in columns] for row in csv.DictReader(text.splitlines())] == [
        ["2025-12-01 00:30:00", "19.99", "'=1+1", "'10000000000000000", "re_0", "0"],
        ["2025-12-31 23:30:00", "-5", "'=1+1", "'10000000000000000", "re_1", "1"],
    ]
    flags = [
        "--time",
        "done",
        "--since",
        "2025-12-01",
        "--until",
        "2026-01-01",
        "--zone",
        "Europe/Berlin",
    ]
    assert box.cli("list", "--csv", *flags).out.lstrip("\ufeff").splitlines() == text.splitlines()
    assert "is no time zone" in box.cli("list", "--zone", "../Berlin").err


def test_doubts_are_settled_in_bulk_and_a_queue_can_be_skipped_through(box, provider, sign_in):
    for key in "ABC":
        doubted(box, provider, key)
    page = sign_in("operator", at="/effects/1")
    page.get_by_role("link", name="Skip to the next").click()
    box.cli("resolve", 2, "--as", "done")
    page.get_by_role("radio", name="leave it").check()
    page.get_by_label("How you know").fill("Not there")
    press(page, "Resolve")
    expect(page.get_by_role("link", name="On to the next")).to_have_attribute("href", "/effects/3")
    doubted(box, provider, "D")
    page.goto("/doubts")
    page.get_by_role("link", name="Resolve many at once").click()
    examine(page, "bulk-resolve")
    page.get_by_label("Resolve #3").uncheck()
    page.get_by_role("radio", name="send them again").check()
    page.get_by_label("How you know").fill("Their export has only C")
    box.sql("DELETE FROM oncebox.breaker")
    send_twice(page, page.get_by_role("button", name="Resolve those ticked"))
    box.drain()
    assert (len(provider.effects), box.get(3).state) == (2, "in_doubt")


def test_a_form_outlasts_a_sign_in_in_another_tab_and_signing_out_always_works(
    box, provider, sign_in
):
    shop.open_shop(box, provider)
    effect = shop.order(box, lines=[{"count": 1}])
    page = sign_in("approver", at=f"/effects/{effect.id}")
    page.get_by_text("Correct it first").click()
    page.get_by_label("Lines 1. Count").fill("7")
    other = page.context.new_page()
    other.goto("/sign-in")
    other.get_by_label("Token").fill(new_token(box, "approver"))
    press(other, "Sign in")
    press(page, "Approve with these corrections")
    assert shown(page, "Lines 1. Count") == "7"
    press(page, "Send it")
    box.drain()
    assert provider.effects[0].json["lines"] == [{"count": 7}]
    page.context.clear_cookies()
    press(page, "Sign out")
    assert page.url.endswith("/sign-in")


def test_a_conversation_shows_long_texts_whole(box, sign_in):
    texts = [
        f"{'We are sorry that it came late. ' * 3}{end}" for end in ("Keep it.", "Send it back.")
    ]
    for key, text in enumerate(texts):
        box.record("charge", key, {"text": text}, run={"conversation": "T-1"})
    told = words(sign_in("viewer", at="/conversation?id=T-1"))
    assert [each in told for each in texts] == [True, True]


def test_a_dismissal_outlasts_a_failed_correction_and_covers_no_later_report(
    box, provider, sign_in
):
    box.apply(
        charge=http_kind(checks=[{"that": "payload.amount < 9", "else": "No."}]),
        payout=payout_kind(),
    )
    fail(box, provider, "A", "B")
    box.cli("dismiss", 1), box.cli("retry", 1, "--set", "amount=500"), box.drain()
    box.cli("pause", "charge")
    page = sign_in("operator", at="/bulk/retry?kind=charge")
    assert re.search("Retry 1 effect.*since sending is paused", words(page))
    recorded("payout", ACCEPTS)(box, provider, "C")
    settle(box, "po_C", "failed")
    page.goto("/bulk/dismiss?kind=payout")
    settle(box, "po_C", "done")
    press(page, "Dismiss 1 effect")
    assert ("reported on since" in words(page), len(box.cli("reports", "--json").json)) == (True, 1)


def test_a_bulk_form_says_what_follows_for_each(box, provider, sign_in):
    undone_doubt(box, provider, "A"), doubted(box, provider, "B"), doubted(box, provider, "C")
    page = sign_in("operator", at="/bulk/resolve?need=doubt")
    choice = page.locator(".option").filter(has_text="send them again")
    expect(choice).to_contain_text(
        re.compile("#1: .*is not sent.*#2, #3: .*sent if it passes", re.S)
    )
    assert box.get(2).provider_key not in words(page)  # Its request carried no key.
    page.get_by_role("radio", name="send them again").check()
    page.get_by_label("How you know").fill("Their export")
    page.context.clear_cookies()
    press(page, "Resolve those ticked")
    page.get_by_label("Token").fill(new_token(box, "operator"))
    press(page, "Sign in")
    assert re.search("3 effects: #1 #2 #3.*did not happen: send it again", words(page))


def test_the_books_say_what_a_sum_would_miss(box, provider, sign_in):
    for key, amount in enumerate(["999.50", "1,200.50"]):
        box.record("charge", key, {"amount": amount, "amount_usd": "10.00", "price_id": "7"})
    box.drain()
    box.cli("resolve", doubted(box, provider, "C").id, "--as", "done")
    box.sql("DELETE FROM oncebox.breaker")
    doubted(box, provider, "D")
    assert "leaves out 1 that may have happened" in words(
        sign_in("viewer", at="/effects?time=done")
    )
    rows = list(csv.DictReader(box.cli("list", "--csv", "--time", "done").out.splitlines()))
    assert (rows[0]["payload.amount_usd"], rows[0]["payload.price_id"]) == ("10.00", "'7")
    assert [row["warning"][:21] for row in rows] == [
        "",
        "An amount is no plain",
        "It was confirmed only",
    ]
