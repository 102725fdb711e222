import pytest
from playwright.sync_api import expect

from tests.support import shop
from tests.support.caddy import behind_caddy
from tests.support.glewlwyd import Glewlwyd, log_in

pytestmark = pytest.mark.thorough


@pytest.fixture
def issuer(box):
    return Glewlwyd(box)


@pytest.fixture
def page(box, issuer, open_page):
    """The console is on another site than the issuer, under a path, and behind HTTPS."""
    roles = "purchasing=approver, staff=viewer"
    (url,) = behind_caddy(box, "/outbox", strips=True, oidc_roles=roles, **issuer.settings)
    issuer.add_console(url)
    return open_page(f"{url}/", ignore_https_errors=True)


def enter(page, name=None):
    """Without a name, the issuer must still know who is at this browser."""
    page.get_by_role("link", name="Sign in with your organisation").click()
    if name:
        log_in(page, name)
    page.get_by_role("button", name="Continue").click()
    page.locator(".brand").wait_for()


def test_groups_give_roles_and_each_person_at_a_browser_must_say_who_they_are(
    box, provider, issuer, page
):
    shop.open_shop(box, provider)
    effect = shop.order(box)
    issuer.add_person("reader", "staff")
    issuer.add_person("outsider")
    issuer.add_person("buyer", "staff", "purchasing")
    approve = page.get_by_role("button", name="Approve", exact=True)

    page.goto(f"effects/{effect.id}")
    enter(page, "reader")
    expect(page.locator("h1")).to_have_text("Purchase order")
    assert approve.count() == 0
    cookies = page.context.cookies(page.url)
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    page.context.add_cookies(cookies)  # A copy of the old cookie must be of no use.
    page.goto(f"effects/{effect.id}")

    enter(page, "outsider")
    expect(page.get_by_role("alert")).to_contain_text("outsider@example.com is in no group")
    enter(page, "buyer")
    box.dispatch()
    approve.click()
    assert box.reaches(effect, "done").approvals[0]["by"] == "user:buyer@example.com"
    assert len(provider.effects) == 1

    # A session that merely runs out is no sign that someone else has come.
    box.sql("UPDATE oncebox.session SET expires_at = now()")
    page.goto("approvals")
    enter(page)
    expect(page.locator(".me span")).to_have_text("buyer@example.com")


def test_the_issuer_changes_its_key_while_we_serve(box, issuer, page):
    issuer.add_person("reader", "staff")
    page.goto("approvals")
    enter(page, "reader")
    # Some issuers give the new key the name of the old.
    for key_id in ("second", "second"):
        issuer.change_key(key_id)
        box.sql("UPDATE oncebox.session SET expires_at = now()")
        page.goto("approvals")
        enter(page)
        assert page.get_by_role("alert").all_inner_texts() == []
        expect(page.locator(".me span")).to_have_text("reader@example.com")
