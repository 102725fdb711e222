import csv
import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from oncebox_core.approvals import LinkTerms
from oncebox_core.effects import jobs
from tests.support import shop
from tests.support.api import new_token
from tests.support.caddy import HOST, SIBLING, behind_caddy
from tests.support.tenants import tenant_kind

# Each is a path, and whether the proxy strips it.
MOUNTS = [("", False), ("/ops/outbox", True), ("/ops/outbox", False)]
LINK_SECRET = "s" * 32
# It fetches one page of each shape, and every address on those, and notes what each answered.
# It asks for one at a time, since a server on a busy machine rightly answers a burst with 503.
# A form's address is asked with PUT, which changes nothing: a route that exists answers 405.
CRAWL = """async ([base, starts]) => {
  const answers = {}, shapes = new Set();
  const visit = async (address, method = "GET") => {
    const url = new URL(address);
    const shape = method + url.origin + url.pathname + [...url.searchParams.keys()];
    if (shapes.has(shape)) return;
    shapes.add(shape);
    const response = await fetch(url, {method});
    answers[url] = [response.url, response.status];
    if (!response.headers.get("content-type").includes("html")) return;
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const name of ["href", "src", "action"])
      for (const each of page.querySelectorAll(`[${name}]`))
        await visit(new URL(each.getAttribute(name), response.url), each.method == "post" ? "PUT" : "GET");
  };
  for (const start of starts) await visit(base + start);
  return answers;
}"""
SEND_FORM = """([action, fields]) => {
  const form = Object.assign(document.createElement("form"), {method: "post", action});
  for (const [name, value] of Object.entries(fields))
    form.append(Object.assign(document.createElement("input"), {name, value}));
  document.body.appendChild(form).submit();
}"""
LIST_TOOLS = """async (token) => (await fetch("mcp", {
  method: "POST",
  headers: {Authorization: `Bearer ${token}`, Accept: "application/json", "Content-Type": "application/json"},
  body: JSON.stringify({jsonrpc: "2.0", id: 1, method: "tools/list"}),
})).text()"""


def enter(page, token):
    page.get_by_label("Token").fill(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


@pytest.mark.parametrize(
    ("root", "strips"),
    [pytest.param(*each, marks=[] if each[1] else [pytest.mark.thorough]) for each in MOUNTS],
)
def test_an_approval_from_start_to_end(box, provider, open_page, root, strips):
    (url,) = behind_caddy(box, root, strips=strips)
    shop.open_shop(box, provider)
    effect, token = shop.order(box), new_token(box, "approver", "agent")
    page = open_page(url, ignore_https_errors=True)
    page.goto(f"{url}/effects/{effect.id}")
    assert page.url == f"{url}/sign-in?next=%2Feffects%2F{effect.id}"
    enter(page, token)
    assert page.url == f"{url}/effects/{effect.id}"
    assert page.evaluate("document.styleSheets[0].cssRules.length")
    (cookie,) = page.context.cookies()
    assert cookie["name"].startswith("__Host-oncebox")
    assert [cookie[each] for each in ("secure", "httpOnly", "sameSite")] == [True, True, "Lax"]

    # A sibling host gets our cookie sent along, and here it even knows the proof.
    form = {"proof": page.locator("[name=proof]").first.input_value(), "revision": 1, "attempt": 0}
    for path, refusal in ((f"/effects/{effect.id}/approve", "another site"), ("/mcp", "Origin")):
        page.goto(url.replace(HOST, SIBLING))
        with page.expect_navigation() as sent:
            page.evaluate(SEND_FORM, [url + path, form])
        assert (sent.value.status, refusal in sent.value.text()) == (403, True)

    # The session ends while the form is open, so the approval passes through the sign-in too.
    page.goto(f"{url}/effects/{effect.id}")
    box.sql("UPDATE oncebox.session SET expires_at = now()")
    page.get_by_role("button", name="Approve", exact=True).click()
    enter(page, token)
    box.dispatch()
    page.get_by_role("button", name="Send it").click()
    page.wait_for_url(re.compile(f"^{url}/effects/{effect.id}(\\?|$)"))
    box.reaches(effect, "done")
    assert len(provider.effects) == 1

    page.goto(f"{url}/effects?kind=purchase_order")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download all as CSV").click()
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [row["state"] for row in rows] == ["done"]
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url(f"{url}/sign-in")

    page.goto(f"{url}/docs")
    assert "purchase_order" in page.evaluate(LIST_TOOLS, token)
    page.locator("[data-path='/v1/tools']").click()
    page.get_by_role("button", name="Try it out").click()
    with page.expect_response("**/v1/tools*") as tried:
        page.get_by_role("button", name="Execute").click()
    assert (tried.value.url, tried.value.status) == (f"{url}/v1/tools", 401)


@pytest.mark.thorough
def test_no_page_leads_out_of_the_path(box, provider, open_page):
    effects, token = shop.fill(box, provider), new_token(box, "approver", "operator")
    job = box.outbox.database.run(jobs.read_job, effects.approval.id)
    link, pages = f"/approve/{LinkTerms.of(job, 'buyer@example.com').token(LINK_SECRET)}", {}
    for root, strips in MOUNTS:
        (url,) = behind_caddy(box, root, strips=strips, link_secret=LINK_SECRET)
        pages[url] = open_page(url, ignore_https_errors=True, bypass_csp=True)
        pages[url].goto(url)
        enter(pages[url], token)

    def crawl(starts, *among_them):
        for url, page in pages.items():
            answers = page.evaluate(CRAWL, [url, starts])
            for asked, (reached, status) in answers.items():
                assert f"{reached}/".startswith(f"{url}/"), asked
                assert status in ((404,) if asked.endswith("/999") else (200, 405)), asked
            assert {*among_them} <= {urlsplit(asked.removeprefix(url)).path for asked in answers}

    # Few links lead to these, or none. The last two are redirected.
    starts = ["", "/sign-in", "/reports", "/effects/999", link, "/find?q=PAY-1", "/approvals/"]
    crawl(starts, "/run", "/event", "/conversation", "/bulk/cancel", f"{link}/approve")
    box.apply(reply=tenant_kind())
    box.record("reply", tenant="acme")
    crawl(["/tenants"], "/tenants/acme/pause", "/static/console.css")


def test_two_consoles_share_a_host(box, open_page):
    urls, token = behind_caddy(box, "/live", "/büro"), new_token(box, "viewer")
    page = open_page(ignore_https_errors=True)
    for url in urls:
        page.goto(url)
        assert page.inner_text("h1") == "Sign in"
        enter(page, token)
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    page.goto(f"{urls[0]}/approvals")
    assert page.inner_text("h1") == "Approvals"
