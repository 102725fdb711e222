"""A value that was masked for storage is never sent on."""

import pytest

from tests.support.http_provider import answer
from tests.support.kinds import http_kind, kind
from tests.support.waiting import until

LINK = "https://acme-tea.shop.example/o/1"
ORDER = {"url": "${PROVIDER_URL}/orders", "headers": {"Shop": "${SHOP}"}}


@pytest.fixture(autouse=True)
def shop_name(provider, monkeypatch):
    monkeypatch.setenv("SHOP", "acme-tea")
    provider.routes["/orders"] = answer(body={"id": 7, "link": LINK, "text": "${HOME}"}, acts=False)


def test_each_use_is_held_until_the_variable_is_declared_plain(box, provider, sdk):
    sdk.send = lambda payload, key: provider.effects.append(payload) and None
    box.sql("CREATE TABLE links (key text PRIMARY KEY, link text)")
    link = "{{ results.order.link }}"
    kinds = {
        "order": http_kind(
            http=ORDER,
            notify=[{"on": "done", "kind": "tell"}],
            undo={"kind": "cancel", "payload": {"link": "{{ result.link }}"}},
        ),
        "mail": http_kind(after=["order"], http={"json": link}),
        "shout": http_kind(after=["order"], http={"json": "{{ results.order.link.upperAscii() }}"}),
        "row": kind(
            "upsert",
            after=["order"],
            sql={"table": "links", "key_column": "key", "columns": {"link": link}},
        ),
        "tell": kind("upsert", python="sdk:send"),
        "cancel": http_kind(),
    }
    box.apply(**kinds)
    for name in ("order", "mail", "shout", "row"):
        box.record(name, "E")
    box.record("order", "undone")
    box.drain()
    box.cli("undo", "undone")
    box.dispatch()
    reasons = "SELECT count(*) FROM oncebox.effects WHERE strpos(reason, 'plain: [SHOP]') > 0"
    until(lambda: box.value(reasons) == 5, lambda: box.sql("SELECT reason FROM oncebox.effects"))
    assert (provider.effects, "acme-tea" in box.everything_stored()) == ([], False)

    box.apply(plain=["SHOP"], **kinds)
    until(lambda: box.counts() == {"done": 7, "cancelled": 1}, box.counts)
    sent = [str(getattr(each, "body", each)).lower() for each in provider.effects]
    assert [LINK in each for each in sent] == [True] * 4
    assert box.value("SELECT link FROM links") == LINK
    assert box.settles(box.record("order", "later")).result["link"] == LINK
    assert box.cli("audit", "verify").code == 0


def test_what_does_not_depend_on_a_mask_is_sent(box, provider):
    body = ["{{ results.order.id }}", "{{ results.order.text }}", "{{ payload.text }}"]
    box.apply(order=http_kind(http=ORDER), mail=http_kind(after=["order"], http={"json": body}))
    box.record("order")
    box.record("mail", payload={"text": "${TEA}"})
    box.drain()
    assert [each.json for each in provider.effects] == [[7, "${HOME}", "${TEA}"]]


def test_a_predecessors_mask_reaches_no_lookup_notification_reversal_or_mail(box, provider):
    link = {"link": "{{ results.order.link }}"}
    lookup = {"http": {"url": "${PROVIDER_URL}/search", "query": link}, "found": "answer != null"}
    lookup["absent_after"] = "1ms"
    mail = {"url": "smtp://127.0.0.1:1", "from": "a@example.com", "subject": "s", "text": "t"}
    kinds = {
        "order": http_kind(
            http=ORDER, undo={"kind": "tell", "payload": {"link": "{{ result.link }}"}}
        ),
        "sms": http_kind(
            "at_most_once", after=["order"], lookup=lookup, http={"url": "${PROVIDER_URL}/sms"}
        ),
        "ship": http_kind(
            after=["order"], notify=[{"on": "done", "kind": "tell", "payload": link}]
        ),
        "mail": kind(
            "at_most_once",
            after=["order"],
            smtp=mail | {"to": "{{ results.order.?link.orValue('') }}"},
        ),
        "tell": http_kind(),
    }
    provider.routes["/sms"] = answer(500)
    box.apply(**kinds)
    for name in ("order", "sms", "ship", "mail"):
        box.record(name, "E")
    box.record("order", "undone")
    box.drain()
    box.apply(**kinds | {"order": kinds["order"] | {"http": {"url": ORDER["url"]}}})
    box.cli("undo", "undone")
    box.dispatch()
    held = "SELECT array_agg(kind ORDER BY kind) FROM oncebox.effects WHERE strpos(reason, 'plain: [SHOP]') > 0"
    until(lambda: box.value(held) == ["mail", "sms", "tell", "tell"], lambda: box.value(held))
    assert sorted(each.target for each in provider.requests) == [
        "/charges",
        "/orders",
        "/orders",
        "/sms",
    ]
