"""Approving by a link, with no sign-in."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from oncebox.errors import CatalogError
from oncebox_service.postgres import free_port
from tests.support.api import Api
from tests.support.browsing import PHONE, examine, press, send_twice, shown, words
from tests.support.dumps import dump
from tests.support.http_provider import act_then, answer
from tests.support.kinds import charge_kind, http_kind, kind
from tests.support.mail_server import MailServer
from tests.support.postfix import postfix
from tests.support.scraping import probe
from tests.support.waiting import until

ANN, BOB = "ann@example.com", "bob@example.com"
TEXT = "{{ payload.?note.orValue('') }} Decide at {{ link }} or see {{ effect.url }}"
ASK = {"kind": "mail", "payload": {"to": "{{ approver }}", "text": TEXT}}
SEEN = {"revision": 1, "attempt": 0}
SECRET = "a secret of thirty-two characters"


def reviewed(**keys):
    return [{"name": "all", "then": "review", "approvers": [ANN, BOB], "ask": ASK} | keys]


@pytest.fixture
def desk(box, provider, monkeypatch):
    """The mails go to a provider that echoes them."""
    port = free_port()
    monkeypatch.setenv("ONCEBOX_LINK_SECRET", SECRET)
    monkeypatch.setenv("ONCEBOX_PUBLIC_URL", f"http://127.0.0.1:{port}")
    provider.routes["/mail"] = answer(body=lambda request: request.json)

    def apply(mail=None, policy=None, **keys):
        mail = mail or http_kind(http={"url": "${PROVIDER_URL}/mail"})
        box.apply(charge=charge_kind(policy=policy or reviewed(), **keys), mail=mail)

    def links(to):
        texts = [each.json["text"] for each in provider.effects if each.json.get("to") == to]
        return [re.search(r"http\S+/approve/\S+", text)[0] for text in texts]

    def charges():
        return [each.json["amount"] for each in provider.effects if each.target == "/charges"]

    apply()
    return SimpleNamespace(port=port, apply=apply, links=links, charges=charges)


@pytest.fixture
def client(box, desk):
    return Api(box, port=desk.port).client()


def test_a_mail_through_postfix_is_opened_on_a_phone_and_leaves_no_link_behind(
    box, desk, open_page, monkeypatch
):
    server = box.spawn("serve", "--port", desk.port, "--log-level", "debug")
    with MailServer() as inboxes, postfix(inboxes.port, "password") as (port, authority):
        monkeypatch.setenv(
            "SMTP_URL", f"smtp+starttls://shop%40example.com:password@127.0.0.1:{port}"
        )
        smtp = {"url": "${SMTP_URL}", "tls": {"ca": str(authority)}, "from": "shop@example.com"}
        smtp |= {"to": "{{ payload.to }}", "subject": "Approve?", "text": "{{ payload.text }}"}
        desk.apply(kind("at_most_once", smtp=smtp))
        effect, dispatcher = (
            box.record(payload={"amount": 500}),
            box.spawn_dispatcher("--log-level", "debug", lease="30s"),
        )
        until(lambda: inboxes.copies() == {ANN: 1, BOB: 1}, inboxes.copies)
    link, console = re.findall(r"http\S+", inboxes.delivered[ANN][0].get_content())
    assert console == f"http://127.0.0.1:{desk.port}/effects/{effect.id}"
    until(lambda: probe(desk.port, "/sign-in") == 200)

    page, referrers = open_page(viewport={"width": 360, "height": 700}), []
    page.on("request", lambda request: referrers.append(request.all_headers().get("referer")))
    page.goto(link)
    assert (shown(page, "Amount"), "For ann@example.com alone" in words(page)) == ("500", True)
    examine(page, "link")
    page.reload()
    assert (box.get(effect).state, desk.charges()) == ("awaiting_approval", [])
    press(page, "Approve")
    expect(page.get_by_role("status")).to_contain_text(f"Approved by {ANN}")
    examine(page, "link-decided")
    box.reaches(effect, "done")
    page.goto(link)
    assert "This link is used" in words(page)
    examine(page, "link-used")
    assert (desk.charges(), set(referrers) - {None, ""}) == ([500], set())
    server.stop(), dispatcher.stop()
    assert link[-32:] not in dump(box.url) + server.log + dispatcher.log


def test_an_altered_used_or_overtaken_link_decides_nothing_and_says_why(box, desk, client):
    def refusal(link):
        answers = client.get(link), client.post(f"{link}/approve", data=SEEN | {"reason": "Anew"})
        assert [each.status_code // 100 for each in answers] == [4, 4]
        assert answers[0].headers["referrer-policy"] == "no-referrer"
        return answers[1].text

    desk.apply(policy=reviewed(approvals=2))
    effect, other = box.record(key="A"), box.record(key="B")
    box.drain()
    (anns, _), (bobs, _) = (sorted(desk.links(to)) for to in (ANN, BOB))
    base, token = anns.rsplit("/", 1)
    parts, bobs_parts = token.split("-"), bobs.rsplit("/", 1)[1].split("-")
    for place, changed in enumerate([str(other.id), "2", "0" * 16, bobs_parts[3], bobs_parts[4]]):
        assert "altered" in refusal(
            f"{base}/{'-'.join([*parts[:place], changed, *parts[place + 1 :]])}"
        )
    assert "altered" in refusal(anns[:-1]) and "altered" in refusal(f"{anns}.")
    assert box.get(effect).approvals in (None, [])

    assert client.post(f"{anns}/approve", data=SEEN).status_code == 200
    assert "used" in refusal(anns)
    assert box.cli("approve", effect.id, "--by", ANN, "--set", "amount=9").code == 0
    box.drain()
    assert "earlier version" in refusal(bobs)
    assert (len(desk.links(ANN)), len(desk.links(BOB)), desk.charges()) == (2, 3, [])
    fresh = desk.links(BOB)[-1]
    client.post(f"{fresh}/approve", data=SEEN | {"revision": box.get(effect).revision})
    box.drain()
    assert desk.charges() == [9]


def test_a_link_ends_with_its_request(box, desk, client):
    box.record(key="A"), box.record(key="B")
    box.drain()
    (first, second), bobs = sorted(desk.links(ANN)), min(desk.links(BOB))
    assert "Give a reason" in client.post(f"{first}/reject", data=SEEN).text
    client.post(f"{first}/reject", data=SEEN | {"reason": "Too much"})
    assert "It is rejected" in client.post(f"{bobs}/approve", data=SEEN).text
    box.sql("UPDATE oncebox.effect SET waiting_since = now() - interval '31 days'")
    assert "expired" in client.post(f"{second}/approve", data=SEEN).text
    box.drain()
    assert desk.charges() == []


def test_nobody_else_can_have_a_link_filled_in_or_read_one(box, provider, desk, client):
    provider.routes["/mail"] = answer(400, lambda request: request.json, acts=True)
    box.record(payload={"amount": 5, "note": "{{ link }}"})
    box.drain()
    link, asking = desk.links(ANN)[0], box.get(2)
    assert link[-32:] not in box.everything_stored()
    assert provider.effects[0].json["text"].startswith("{{ link }} Decide at http")
    assert "nobody can correct it" in box.cli("retry", asking.id, "--set", "to=eve@example.com").err
    box.record("mail", "copy", asking.payload | {"to": "eve@example.com"})
    box.drain()
    assert "/approve/" not in provider.effects[-1].json["text"]


def test_without_its_secret_the_mail_is_held_and_the_console_still_decides(box, desk, monkeypatch):
    monkeypatch.delenv("ONCEBOX_LINK_SECRET")
    effect = box.record()
    box.drain()
    assert (box.get(2).state, "ONCEBOX_LINK_SECRET" in box.get(2).reason) == ("waiting", True)
    assert "ONCEBOX_LINK_SECRET" in Api(box).client().get("/approve/any").text
    box.cli("approve", effect.id, "--by", ANN)
    box.drain()
    assert desk.charges() == [5]
    monkeypatch.setenv("ONCEBOX_LINK_SECRET", SECRET)
    box.drain()
    assert (desk.links(BOB), box.counts()) == ([], {"done": 1, "cancelled": 2})


def test_a_lookup_that_shows_the_mail_stores_no_link(box, provider, desk):
    provider.routes["/mail"] = act_then("close")
    provider.routes["/sent"] = answer(
        body=lambda _: [each.json for each in provider.effects], acts=False
    )
    lookup = {"http": "${PROVIDER_URL}/sent", "found": "size(answer) > 0"}
    desk.apply(http_kind("at_most_once", {"url": "${PROVIDER_URL}/mail"}, lookup=lookup))
    box.record()
    box.dispatch()
    assert "Decide at" in str(box.reaches(until(lambda: box.get(2)), "done").result)
    assert desk.links(ANN)[0][-32:] not in box.everything_stored()


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"approvers": []}, "Add approvers"),
        ({"ask": {"kind": "mail", "payload": {"text": "{{ link.upperAscii() }}"}}}, "alone"),
        ({"ask": {"kind": "charge", "payload": {"amount": 1}}}, "loop|circle|itself"),
        ({"approvers": ["Ann", "token:ann"], "approvals": 2}, "as many"),
    ],
)
def test_check_names_the_mistake(desk, keys, complaint):
    with pytest.raises(CatalogError, match=complaint):
        desk.apply(policy=reviewed(**keys))


def test_a_double_click_on_a_phone_is_told_as_saved_in_the_approvers_words(
    box, desk, client, open_page
):
    desk.apply(policy=reviewed(approvals=2))
    box.record(payload={"customer": "C-1", "amount": 5})
    box.drain()
    page = open_page(viewport=PHONE)
    page.goto(desk.links(ANN)[0])
    assert "needs 1 more approval after yours" in words(page)
    send_twice(page, page.get_by_role("button", name="Approve", exact=True))
    assert f"The decision is saved Approved by {ANN}" in words(page)
    page.goto(desk.links(BOB)[0])
    assert not re.search(r"link:|[Ee]ffect [0-9]", words(page))


def test_an_approval_that_is_needed_again_after_recovery_is_asked_for_again(box, desk):
    box.record(payload={"customer": "C-1", "amount": 5})
    box.drain()
    box.cli("recover", "--rewound"), box.cli("recover", "--doubt")
    assert box.cli("resolve", 1, "--as", "not-sent").code == 0
    box.drain()
    assert (box.get(1).state, len(desk.links(ANN))) == ("awaiting_approval", 2)
