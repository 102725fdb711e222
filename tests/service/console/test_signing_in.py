import re
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from oncebox.errors import Forbidden
from oncebox_service.console.signing_in import _caller
from oncebox_service.postgres import free_port
from oncebox_service.settings import load_settings
from tests.support import shop
from tests.support.api import Api, new_token
from tests.support.processes import Process
from tests.support.scraping import probe
from tests.support.tenants import keys_sent, tenant_kind
from tests.support.waiting import until

SEEN = {"revision": 1, "attempt": 0, "reason": "Because", "as": "not-sent"}


class Visitor:
    """Posts forms that no page would offer."""

    def __init__(self, api, token, **form):
        self.http = api.client()
        self.signed_in = self.post("/sign-in", token=token, **form)

    def post(self, path, headers=None, **form):
        proof = re.search(r'name="proof" value="(\w+)"', self.http.get("/sign-in").text)[1]
        return self.http.post(path, data={"proof": proof} | form, headers=headers)


def changes(effects):
    return {
        f"/effects/{effects.approval.id}/approve": SEEN,
        f"/effects/{effects.approval.id}/reject": SEEN,
        f"/effects/{effects.waiting.id}/cancel": SEEN,
        f"/effects/{effects.failed.id}/retry": SEEN | {"attempt": 1},
        f"/effects/{effects.in_doubt.id}/resolve": SEEN | {"attempt": 1},
        "/bulk/retry": {"effects": f"{effects.failed.id}:1"},
        "/bulk/cancel": {"effects": f"{effects.waiting.id}:0"},
        "/kinds/payout/pause": {},
        "/kinds/charge/resume": {},
    }


def history(box):
    return box.sql(
        "SELECT (SELECT count(*) FROM oncebox.history), count(*) FROM oncebox.kind_history"
    )


def test_a_viewer_can_change_nothing(box, provider, api, sign_in):
    effects = shop.fill(box, provider)
    before, page = history(box), sign_in("viewer")
    for path in (
        "/",
        "/effects?kind=charge",
        *(f"/effects/{e.id}" for e in vars(effects).values()),
    ):
        page.goto(path)
        assert page.locator("main form[method=post], a[href^='/bulk']").count() == 0
    assert page.goto("/bulk/retry?kind=charge").status == 403
    for role, allowed in (("viewer", ()), ("agent", ()), ("approver", ("approve", "reject"))):
        visitor = Visitor(api, new_token(box, role))
        for path, form in changes(effects).items():
            assert path.endswith(allowed) or visitor.post(path, **form).status_code == 403
    assert history(box) == before
    operator = Visitor(api, new_token(box, "operator"))
    statuses = [operator.post(path, **form).status_code for path, form in changes(effects).items()]
    assert statuses == [403, 403, 303, 303, 303, 200, 200, 303, 303]


def test_a_change_needs_a_session_its_own_form_and_its_kind(box, provider, api):
    effects = shop.fill(box, provider)
    before = history(box)
    mine, other = (Visitor(api, new_token(box, "approver", "operator")) for _ in range(2))
    their_proof = re.search(r'name="proof" value="(\w+)"', other.http.get("/").text)[1]
    box.apply(unrelated=shop.charge_kind())
    limited = Visitor(api, new_token(box, "approver", "operator", kinds=["unrelated"]))
    stranger = Visitor(api, "obx_forged")
    assert stranger.signed_in.status_code == 403
    for path, form in changes(effects).items():
        assert mine.http.post(path, data=form).status_code == 403
        assert mine.post(path, **form, proof=their_proof).status_code == 403
        assert mine.post(path, {"Sec-Fetch-Site": "same-site"}, **form).status_code == 403
        assert stranger.post(path, **form).headers["location"] == "/sign-in?ended=1"
        assert limited.post(path, **form).status_code in ((200,) if "bulk" in path else (403, 404))
    assert history(box) == before
    for path in ("/", "/approvals", "/doubts", "/effects", "/bulk/retry?since=1h"):
        assert not re.search(
            "EVT-9|PAY-1|ORD-[23]\\b|Payout|Thank you", limited.http.get(path).text
        )
    for path in (f"/effects/{effects.done.id}", "/event?key=PAY-1", "/run?id=run_8f31"):
        assert limited.http.get(path).status_code == 404


def test_sessions_end_and_their_secrets_are_not_stored(box, api):
    token = new_token(box, "viewer", name="desk")
    visitors = [Visitor(api, token) for _ in range(3)]
    cookie = visitors[0].http.cookies["oncebox"]
    assert not {cookie, token} & set(re.findall(r"[\w-]+", box.everything_stored()))

    def signed_in():
        return [visitor.http.get("/approvals").status_code == 200 for visitor in visitors]

    visitors[0].post("/sign-out")
    assert api.client().get("/", headers={"Cookie": f"oncebox={cookie}"}).status_code == 303
    assert signed_in() == [False, True, True]
    box.sql(
        "UPDATE oncebox.session SET expires_at = now() "
        "WHERE expires_at = (SELECT min(expires_at) FROM oncebox.session)"
    )
    assert signed_in() == [False, False, True]
    assert visitors[2].http.get("/v1/effects").status_code == 401
    box.cli("token", "revoke", "desk")
    assert signed_in() == [False, False, False]


def test_cookies_headers_and_where_signing_in_leads(box, api):
    page = api.client().get("/sign-in", headers={"Host": "oncebox.example.com"})
    assert re.fullmatch(
        r"__Host-oncebox=[\w-]{43}; HttpOnly; Path=/; SameSite=lax; Secure",
        page.headers["set-cookie"],
    )
    assert page.headers["content-security-policy"].startswith(
        "default-src 'none'; style-src 'self';"
    )
    token = new_token(box, "viewer")
    for asked in ("//example.com", "/\\example.com", "https://example.com", "/\t/example.com"):
        assert Visitor(api, token, next=asked).signed_in.headers["location"] == "/"
    assert "needs HTTPS" in api.client().post("/sign-in", data={"token": token}).text


def test_a_bad_address_gets_a_page_that_says_so(box, api):
    visitor = Visitor(api, new_token(box, "operator"))
    paths = f"""/effects/{"9" * 20} /effects/x /effects?key=%00 /effects?state=x /effects?cursor=x
        /effects?value={"9" * 300} /find?q=%00 /event?key=%00 /event /run?id=%00 /?period=1y /bulk/retry"""
    for path in paths.split():
        page = visitor.http.get(path)
        assert (page.status_code // 100, page.headers["content-type"][:9]) == (4, "text/html"), path


@pytest.fixture
def issuer(box):
    port, program = free_port(), Path(sys.prefix, "apart/bin/oidc-provider-mock")
    box.callback(Process([program, "--port", str(port)], box.folder / "issuer.log").destroy)
    until(lambda: probe(port, "/.well-known/openid-configuration") == 200)
    return f"http://localhost:{port}"


def test_openid_connect_maps_groups_to_roles(box, provider, open_page, issuer):
    shop.open_shop(box, provider)
    effect, port = shop.order(box), free_port()
    console = Api(
        box,
        port=port,
        public_url=f"http://127.0.0.1:{port}",
        oidc_issuer=issuer,
        oidc_client_id="oncebox",
        oidc_client_secret="client-secret",
        oidc_roles="purchasing=approver, staff=viewer",
    )

    def enter(name, **claims):
        httpx.put(f"{issuer}/users/{name}", json={"email": f"{name}@example.com"} | claims)
        page = open_page(console.url)
        # The stand-in's form asks a public host for its styles.
        page.route(re.compile("^https:"), lambda route: route.abort())
        page.goto(f"/effects/{effect.id}")
        page.get_by_role("link", name="Sign in with your organisation").click()
        page.get_by_placeholder("sub").fill(name)
        page.get_by_role("button", name="Authorize").click()
        page.wait_for_url(f"{console.url}/**")
        return page

    expect(enter("outsider", groups=["sales"]).get_by_role("alert")).to_contain_text("in no group")
    unverified = enter("unverified", groups=["purchasing"], email_verified=False)
    expect(unverified.get_by_role("alert")).to_contain_text("has not verified")
    unverified.goto("/sign-in/callback?code=made-up&state=made-up")
    expect(unverified.get_by_role("alert")).to_contain_text("mismatching_state")
    reader = enter("reader", groups="staff")
    expect(reader.locator("h1")).to_have_text("Purchase order")
    assert reader.get_by_role("button", name="Approve").count() == 0
    enter("buyer", groups=["staff", "purchasing"]).get_by_role("button", name="Approve").click()
    box.dispatch()
    assert box.reaches(effect, "done").approvals[0]["by"] == "user:buyer@example.com"
    assert len(provider.effects) == 1


def admitted(claims, roles, **settings):
    caller = _caller(claims, load_settings(oidc_roles=roles, **settings))
    return caller.actor, sorted(caller.roles)


def test_google_sends_no_groups_so_roles_go_by_address_or_domain():
    private = {"sub": "1", "email": "ann@example.com", "email_verified": True}
    staff, ann = private | {"hd": "example.com"}, "user:ann@example.com"
    roles = "ann@example.com=approver, example.com=viewer"
    assert admitted(staff, roles, oidc_groups_claim="email") == (ann, ["approver"])
    assert admitted(staff, roles, oidc_groups_claim="hd") == (ann, ["viewer"])
    for claims, groups, refusal in (
        (staff, "groups", "use email or hd"),
        (private, "hd", "sent no hd claim"),
        (staff | {"hd": "example.org"}, "hd", "in no group"),
        (private | {"email_verified": False}, "email", "has not verified"),
    ):
        with pytest.raises(Forbidden, match=refusal):
            admitted(claims, roles, oidc_groups_claim=groups, oidc_name_claim="sub")


def test_entra_must_vouch_for_an_address_and_may_leave_groups_out():
    person = {"tid": "t-1", "oid": "o-1", "email": "ann@example.com", "roles": ["Buyer"]}
    roles, by_role = "Buyer=approver, g-1=viewer", {"oidc_groups_claim": "roles"}
    vouched, ann = person | {"xms_edov": True}, "user:ann@example.com"
    assert admitted(vouched | {"groups": ["g-1"]}, roles) == (ann, ["viewer"])
    assert admitted(person, roles, **by_role, oidc_name_claim="oid") == ("user:o-1", ["approver"])
    for claims in (person, person | {"xms_edov": False}):
        with pytest.raises(Forbidden, match="does not vouch"):
            admitted(claims, roles, **by_role)
    for overage in ({"_claim_names": {"groups": "src1"}}, {"hasgroups": True}):
        with pytest.raises(Forbidden, match="too many groups"):
            admitted(vouched | overage, roles)
        assert admitted(vouched | overage, roles, **by_role) == (ann, ["approver"])


def test_partial_or_mistyped_settings_name_the_fix(box, monkeypatch):
    monkeypatch.setenv("ONCEBOX_OIDC_CLIENT_SECRET", "client-secret")
    assert "Set ONCEBOX_OIDC_ISSUER, ONCEBOX_OIDC_CLIENT_ID" in box.cli("serve", "--port", 0).err
    monkeypatch.setenv("ONCEBOX_OIDC_ROLES", "staff=admin")
    assert box.cli("serve").err.startswith("ONCEBOX_OIDC_ROLES is not valid. Write GROUP=ROLE")


def test_a_group_can_be_limited_to_tenants(box, provider, open_page, issuer):
    box.apply(reply=tenant_kind(policy=[{"name": "all", "then": "review"}]))
    effects = {name: box.record("reply", tenant=name) for name in ("acme", "beta", "gamma")}
    box.dispatch()
    until(lambda: box.counts() == {"awaiting_approval": 3})
    port = free_port()
    console = Api(
        box,
        port=port,
        public_url=f"http://127.0.0.1:{port}",
        oidc_issuer=issuer,
        oidc_client_id="oncebox",
        oidc_client_secret="client-secret",
        oidc_roles="managers=approver:acme, customer-*=viewer:*",
    )
    claims = {"email": "manager@example.com", "groups": ["managers", "customer-beta"]}
    httpx.put(f"{issuer}/users/manager", json=claims)
    page = open_page(console.url)
    page.route(re.compile("^https:"), lambda route: route.abort())
    page.goto("/tenants")
    page.get_by_role("link", name="Sign in with your organisation").click()
    page.get_by_placeholder("sub").fill("manager")
    page.get_by_role("button", name="Authorize").click()
    expect(page.locator("li strong")).to_have_text(["acme", "beta"])
    assert page.goto(f"/effects/{effects['gamma'].id}").status == 404

    page.goto(f"/effects/{effects['beta'].id}")
    assert page.get_by_role("button", name="Approve").count() == 0
    form = {"proof": page.locator("[name=proof]").first.input_value(), "revision": 1, "attempt": 0}
    assert page.request.post(f"/effects/{effects['beta'].id}/approve", form=form).status == 404

    page.goto("/approvals")
    page.get_by_role("combobox", name="Tenant").select_option("acme")
    page.get_by_role("button", name="Show").click()
    page.get_by_role("link", name="Reply").click()
    page.get_by_role("button", name="Approve", exact=True).click()
    assert box.settles(effects["acme"]).state == "done"
    assert keys_sent(provider) == ["acme:ORD-1"]
