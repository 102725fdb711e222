import random
import ssl

import aiosmtpd.smtp
import pytest
import trustme

from oncebox_service.postgres import free_port
from tests.support.http_provider import answer
from tests.support.kinds import KEYED, kind
from tests.support.mail_server import MailServer
from tests.support.waiting import until

A, B, C = "a@example.com", "b@example.com", "c@example.com"
SMTP = {
    "url": "${SMTP_URL}",
    "from": "Shop <orders@example.com>",
    "to": "{{ payload.to }}",
    "subject": "{{ payload.subject }}",
    "text": "{{ payload.text }}",
}


@pytest.fixture
def server(monkeypatch):
    with MailServer() as server:
        monkeypatch.setenv("SMTP_URL", f"smtp://127.0.0.1:{server.port}")
        yield server


@pytest.fixture
def send(box):
    box.dispatch()

    def send(payload=(), smtp=(), key="ORD-1", repeat="at_most_once", **keys):
        box.apply(mail=kind(repeat, smtp=SMTP | dict(smtp), **keys))
        return box.record("mail", key, {"to": A, "subject": "Hi", "text": "Hello"} | dict(payload))

    return send


@pytest.mark.parametrize("ending", ["silence", "garbled", "299 What"])
def test_a_mail_that_is_kept_with_no_clear_answer_is_in_doubt(box, send, server, ending):
    server.after_data.append(ending)
    assert box.settles(send(timeout="3s")).state == "in_doubt"
    assert server.copies() == {A: 1}


def test_a_drop_at_quit_changes_nothing(box, send, server):
    server.drops_at_quit = True
    assert (box.settles(send()).state, server.copies()) == ("done", {A: 1})


def test_451_is_retried_with_the_same_bytes(box, send, server):
    server.after_data.append("451 Busy")
    effect = box.settles(send(smtp={"html": "<p>Hello</p>"}))
    assert (effect.state, effect.attempt, server.copies()) == ("done", 2, {A: 1})
    assert server.offered[0] == server.offered[1]
    assert server.delivered[A][0]["Message-ID"] == effect.result["message_id"]


def test_550_fails(box, send, server):
    server.after_data.append("550 Spam")
    server.recipient_answers[B] = ["550 No such user"]
    for effect in (box.settles(send()), box.settles(send({"to": B}, key="other"))):
        assert (effect.state, effect.attempt, server.copies()) == ("failed", 1, {})


def test_one_of_three_recipients_is_refused(box, send, server):
    server.recipient_answers[B] = ["550 No such user"]
    effect = box.settles(send({"to": [A, B, C, A, A.replace("example", "EXAMPLE")]}))
    assert (effect.state, server.copies()) == ("done", {A: 1, C: 1})
    assert effect.result["refused"] == {B: "550 No such user"}


def test_only_a_deferred_recipient_is_tried_again(box, send, server):
    server.recipient_answers[B] = ["452 Full", "452 Full"]
    effect = box.settles(send({"to": [A, B, C]}))
    assert (effect.state, effect.attempt, server.copies()) == ("done", 3, {A: 1, B: 1, C: 1})


def test_a_retry_by_a_person_spares_those_who_have_their_copy(box, send, server):
    server.recipient_answers[B] = ["452 Full"] * 99
    effect = box.settles(send({"to": [A, B]}, retry={"first": "20ms", "give_up_after": "100ms"}))
    server.recipient_answers.clear()
    assert (effect.state, box.cli("retry", effect.id).code) == ("failed", 0)
    assert (box.settles(effect).state, server.copies()) == ("done", {A: 1, B: 1})


def test_a_mail_that_reached_some_before_it_failed_is_a_twin_even_once_erased(box, send, server):
    server.recipient_answers[B] = ["452 Full"] * 99
    keys = {
        "retry": {"first": "20ms", "give_up_after": "100ms"},
        "similar": {"same": ["subject"], "within": "7d", "then": "review"},
    }
    assert box.settles(first := send({"to": [A, B]}, **keys)).state == "failed"
    box.cli("erase", "ORD-1")
    assert box.value("SELECT e::text !~ '@' FROM oncebox.effect e WHERE id = %s", first.id)
    again = send({"to": [A, B]}, key="ORD-2", **keys)
    assert (box.comes_to_rest(), server.copies()) == ({"failed": 1, "awaiting_approval": 1}, {A: 1})
    assert "(failed, but partly delivered)" in box.get(again).reason


def test_a_mail_that_reached_some_is_too_late_to_cancel_or_undo_even_once_archived(
    box, send, server
):
    server.recipient_answers[B] = ["452 Full"]
    effect = send({"to": [A, B]}, retry={"first": "1m"})
    until(lambda: box.value("SELECT progress IS NOT NULL FROM oncebox.effect"))
    box.cli("cancel", effect.id)
    assert (
        box.cli("archive", box.folder / "a", "--older-than", "1ms", "--json").json["effects"] == 1
    )
    with box.engine.begin() as connection:
        assert box.outbox.cancel(connection, "mail", "ORD-1") == "too_late"
    assert "cannot be reversed: A part of it was delivered." in box.cli("undo", "ORD-1").out
    assert "undo_failed" in box.events(effect)


@pytest.mark.parametrize("then", ["nothing", "erase", "archive", "archive and erase"])
def test_whoever_may_repeat_a_cancelled_mail_is_told_that_it_reached_some(box, send, server, then):
    server.recipient_answers[B] = ["452 Full"]
    effect = send({"to": [A, B]}, retry={"first": "1m"})
    until(lambda: box.value("SELECT progress IS NOT NULL FROM oncebox.effect"))
    payload, told = box.get(effect).payload, "A part of it was delivered"
    box.cli("cancel", effect.id)
    if "archive" in then:
        box.cli("archive", box.folder / "a", "--older-than", "1ms")
    if "erase" in then:
        box.cli("erase", "ORD-1")
    assert told in box.record("mail", "ORD-1", payload).message
    tools, other = box.outbox.tools("ORD-1", wait=0), payload | {"text": "Once more"}
    assert told in str(tools.call("mail", other))
    box.reaches(again := tools.call("mail", other).receipt.id, "awaiting_approval")
    assert told in box.cli("show", again).out


def test_text_and_html_in_any_language_arrive_as_written(box, send, server):
    subject = "¡Tu pedido está confirmado! 注文 " * 4 + "=?utf-8?q?x?="
    text = "Añejo <b>&\n.\n..dots\n" + "long " * 400
    smtp = {
        "html": "<p>{{ payload.text }}</p>",
        "cc": [B],
        "bcc": C,
        "reply_to": "help@example.com",
    }
    box.settles(send({"to": f"José Ñ <{A}>", "subject": subject, "text": text}, smtp))
    mail = server.delivered[A][0]
    assert (mail["Subject"], mail["To"], mail["Cc"], mail["Bcc"]) == (
        subject,
        f"José Ñ <{A}>",
        B,
        None,
    )
    assert mail.get_body("plain").get_content().splitlines() == text.splitlines()
    assert mail.get_body("html").get_content().startswith("<p>Añejo &lt;b&gt;&amp;")
    assert server.copies() == {A: 1, B: 1, C: 1}
    assert server.offered[0].isascii()


def test_an_international_address_and_a_key_header(box, send, server):
    effect = box.settles(send({"to": "josé@例え.example"}, repeat=KEYED))
    (mail,) = server.delivered["josé@例え.example"]
    assert mail["Idempotency-Key"] == effect.provider_key


def test_text_that_would_break_a_header_or_add_a_recipient_is_rejected(box, send, server):
    wrongs = [{"subject": f"Hi\r\nBcc: {B}"}, {"subject": "Hi\u2028there"}]
    wrongs += [{"to": to} for to in (f"{A}\nBcc: {B}", f"{A}, {B}", "nobody", "", [], "a@", 5, "<")]
    for number, wrong in enumerate(wrongs):
        assert box.settles(send(wrong, key=number)).state == "rejected", wrong
    assert server.offered == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["smtps", "smtp+starttls"])
def test_tls_and_login(box, send, scheme, monkeypatch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    implicit = {"ssl_context": context, "auth_require_tls": False}
    tls = implicit if scheme == "smtps" else {"tls_context": context, "require_starttls": True}
    with MailServer(login=("shop@example.com", "p@ss/word"), **tls) as server:
        url = f"{scheme}://shop%40example.com:PASSWORD@127.0.0.1:{server.port}"
        monkeypatch.setenv("SMTP_URL", url.replace("PASSWORD", "mistaken"))
        effect = send()
        until(lambda: "answered 535" in (box.get(effect).reason or ""))
        monkeypatch.setenv("SMTP_URL", url.replace("PASSWORD", "p%40ss%2Fword"))
        assert (box.settles(effect).state, server.copies()) == ("done", {A: 1})
    assert "mistaken" not in box.everything_stored()


def test_a_server_that_is_down_or_lacks_starttls_gets_nothing(box, send, server, monkeypatch):
    monkeypatch.setenv("SMTP_URL", f"smtp://127.0.0.1:{free_port()}")
    effect = send()
    until(lambda: "Connection refused" in (box.get(effect).reason or ""))
    monkeypatch.setenv("SMTP_URL", f"smtp+starttls://127.0.0.1:{server.port}")
    until(lambda: "STARTTLS" in (box.get(effect).reason or ""))
    assert (server.offered, box.get(effect).doubt_since) == ([], None)


def test_a_421_at_the_last_recipient_means_that_nobody_got_it(box, send, server):
    server.recipient_answers |= {B: ["421 Closing"], C: ["552 Too many recipients"]}
    effect = box.settles(send({"to": [C, A, B]}))
    assert (effect.state, "unknown" in box.events(effect)) == ("done", False)
    assert server.copies() == {A: 1, B: 1, C: 1}


def test_a_connection_that_ends_at_the_data_command_has_sent_nothing(
    box, send, server, monkeypatch
):
    real = aiosmtpd.smtp.SMTP.smtp_DATA
    calls = []

    async def hang_up_once(self, argument):
        calls.append(argument)
        return self.transport.abort() if len(calls) == 1 else await real(self, argument)

    monkeypatch.setattr(aiosmtpd.smtp.SMTP, "smtp_DATA", hang_up_once)
    effect = box.settles(send())
    assert (box.events(effect)[2], server.copies()) == ("not_sent", {A: 1})


def test_the_greeting_is_an_address_unless_a_qualified_name_is_known(
    box, send, server, monkeypatch
):
    for key, host in enumerate(["3f2a9c", "app.example.com"]):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        box.settles(send(key=key))
    box.settles(send(smtp={"ehlo": "mail.example.com"}))
    assert server.greetings == ["[127.0.0.1]", "app.example.com", "mail.example.com"]


def test_a_login_by_oauth2(box, send, provider, monkeypatch):
    tokens = iter(["stale-token", "fresh-token"])
    provider.default = answer(body=lambda _: {"access_token": next(tokens), "token_type": "Bearer"})
    with MailServer(login=("", ""), auth_require_tls=False) as server:
        server.mailbox, server.token = "shop@example.com", "fresh-token"
        monkeypatch.setenv(
            "SMTP_URL", f"smtp+insecure://shop%40example.com@127.0.0.1:{server.port}"
        )
        oauth2 = {
            "token_url": "${PROVIDER_URL}",
            "client_id": "a",
            "client_secret": "${PROVIDER_URL}",
        }
        assert (box.settles(send(smtp={"oauth2": oauth2})).attempt, server.copies()) == (2, {A: 1})


def test_nothing_in_a_mail_field_may_be_null_empty_or_absent(box, send, server):
    smtp = {"cc": "{{ payload.cc }}", "bcc": "{{ payload.?cc.orValue('') }}"}
    smtp |= {"html": "{{ payload.?cc.orValue('') }}", "text": "Hi{{ payload.?cc.orValue('') }}"}
    smtp |= {"headers": {"In-Reply-To": "{{ payload.?thread.orValue(null) }}"}}
    for key, payload in enumerate([{}, {"cc": None}, {"cc": ""}]):
        assert box.settles(send(payload, smtp, key)).state == "done"
    for mail in server.delivered[A]:
        assert (mail["Cc"], mail["In-Reply-To"], mail.get_content().strip()) == (None, None, "Hi")


NAMES = [
    "",
    "Zoë",
    "Doe, John",
    "Dr. Seán O'Brien",
    "Ana (Sales)",
    'Robert "Bob" Smith',
    "Acme @ Home",
    "山田 太郎",
    "Müller, Jürgen & Söhne " * 3,
]
MAILBOXES = ["a", "o'brien", "first.last+tag", "x" * 64]
DOMAINS = {
    "example.com": "example.com",
    "bücher.example": "xn--bcher-kva.example",
    "m" * 40 + ".example": None,
}


def test_names_and_addresses_as_people_have_them_arrive_intact(box, monkeypatch):
    chance = random.Random(13)
    with MailServer(enable_SMTPUTF8=False) as server:
        monkeypatch.setenv("SMTP_URL", f"smtp://127.0.0.1:{server.port}")
        box.apply(mail=kind("at_most_once", smtp=SMTP))
        meant = [[("", "x" * 64, "example123.com"), ("Zoë", "zoe", "example.com")]]
        for _ in range(60):
            choices = (NAMES, MAILBOXES, list(DOMAINS))
            meant.append([tuple(map(chance.choice, choices)) for _ in range(chance.randint(1, 4))])
        for key, people in enumerate(meant):
            to = [f"{name} <{mailbox}@{domain}>" for name, mailbox, domain in people]
            box.record("mail", key, {"to": to, "subject": str(key), "text": "t"})
        unsendable = box.record("mail", "x", {"to": "josé@example.com", "subject": "", "text": ""})
        box.drain()
    arrived = {int(mail["Subject"]): mail for mails in server.delivered.values() for mail in mails}
    for key, people in enumerate(meant):
        expected = [
            (name.strip(), f"{mailbox}@{DOMAINS.get(at) or at}") for name, mailbox, at in people
        ]
        assert [
            (each.display_name, each.addr_spec) for each in arrived[key]["To"].addresses
        ] == expected
        assert all(
            arrived[key]["Subject"] in [m["Subject"] for m in server.delivered[a]]
            for _, a in expected
        )
    assert "lacks SMTPUTF8" in box.get(unsendable).reason


def test_a_mail_that_only_its_bcc_would_get_is_not_sent(box, send, server):
    server.recipient_answers[A] = ["550 No such user"]
    assert (box.settles(send(smtp={"bcc": B})).state, server.copies()) == ("failed", {})


def test_a_field_is_text_in_a_page_unless_the_template_marks_it(box, send, server):
    for n, page in enumerate(("{{ payload.text }}", "{{ html(payload.text) }}")):
        box.settles(send({"text": "<b>Hi</b>"}, {"html": page}, key=n))
    pages = [mail.get_body("html").get_content().strip() for mail in server.delivered[A]]
    assert pages == ["&lt;b&gt;Hi&lt;/b&gt;", "<b>Hi</b>"]


@pytest.mark.parametrize(
    ("scheme", "has_tls", "copies"),
    [("smtp", True, 1), ("smtp", False, 0), ("smtp+insecure", False, 1)],
)
def test_a_password_goes_in_clear_only_if_that_is_asked_for(
    box, tmp_path, monkeypatch, scheme, has_tls, copies
):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").configure_cert(context)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
    options = {"tls_context": context} if has_tls else {"auth_require_tls": False}
    with MailServer(("shop", "hunter22"), **options) as server:
        monkeypatch.setenv("SMTP_URL", f"{scheme}://shop:hunter22@127.0.0.1:{server.port}")
        box.apply(mail=kind("at_most_once", smtp=SMTP, retry={"first": "9m"}))
        effect = box.record("mail", payload={"to": A, "subject": "Hi", "text": "Hello"})
        box.drain()
    assert (len(server.offered), "smtp+insecure" in (box.get(effect).reason or "")) == (
        copies,
        not copies,
    )
