from playwright.sync_api import expect

from tests.service.console.test_pages import MARKUP, examine
from tests.support.http_provider import answer
from tests.support.tenants import HELPDESK, connected_kind, keys_sent, open_accounts


def test_the_page_says_who_is_in_trouble_and_why_and_pauses_one_tenant(box, provider, sign_in):
    longest = "w" * 64
    open_accounts(box, provider, "acme", "beta", longest)
    box.apply(connections={"helpdesk": HELPDESK}, reply=connected_kind("at_most_once"))
    provider.then(answer(503))
    box.record("reply", tenant="beta")
    box.drain()
    box.cli("pause", "--tenant", longest, "--reason", MARKUP)
    effects = {each: box.record("reply", tenant=each) for each in ("acme", "lost", longest)}
    box.drain()

    page = sign_in("operator")
    page.goto("/tenants")
    examine(page, "tenants")
    row = page.get_by_role("listitem").filter
    expect(row(has_text="acme")).to_contain_text("Healthy")
    expect(row(has_text="beta")).to_contain_text("1 in doubt")
    expect(row(has_text="lost")).to_contain_text("no row")
    expect(row(has_text=longest)).to_contain_text(MARKUP)
    for place, path in enumerate(
        [f"/?tenant={longest}", "/doubts?tenant=beta", "/effects", f"/effects/{effects['lost'].id}"]
    ):
        assert page.goto(path).ok
        examine(page, f"tenants-{place}")

    page.goto("/tenants")
    page.get_by_label("Pause acme").click()
    row(has_text="acme").get_by_role("button", name="Pause sending").click()
    page.get_by_role("button", name=f"Resume {longest}").click()
    expect(page.get_by_role("button", name=f"Resume {longest}")).to_have_count(0)
    box.record("reply", "later", tenant="acme")
    box.drain()
    assert keys_sent(provider) == ["acme:ORD-1", f"{longest}:ORD-1"]
