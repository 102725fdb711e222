from tests.support.kinds import kind
from tests.support.mail_server import MailServer
from tests.support.postfix import postfix
from tests.support.waiting import until

PEOPLE = ["Zoë <zoe@example.com>", "gone@example.com", "ana@bücher.example", "josé@example.com"]


def test_a_real_postfix_with_starttls_a_login_and_a_strict_greeting(box, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "3f2a9c")
    with MailServer() as onward, postfix(onward.port, "p@ss word") as (port, authority):
        url = f"smtp+starttls://shop%40example.com:PASSWORD@127.0.0.1:{port}"
        smtp = {"url": "${SMTP_URL}", "tls": {"ca": str(authority)}, "from": "shop@example.com"}
        smtp |= {"to": PEOPLE, "subject": "Grüße", "text": ".\n..\nend"}
        monkeypatch.setenv("SMTP_URL", url.replace("PASSWORD", "mistaken"))
        box.apply(mail=kind("at_most_once", smtp=smtp | {"ehlo": "unqualified"}))
        effect = box.record("mail")
        box.dispatch()
        until(lambda: "answered 535" in (box.get(effect).reason or ""), lambda: box.get(effect))
        monkeypatch.setenv("SMTP_URL", url.replace("PASSWORD", "p%40ss%20word"))
        until(lambda: "fully-qualified" in str(box.get(effect).reply), lambda: box.get(effect))
        box.apply(mail=kind("at_most_once", smtp=smtp))
        # It takes two recipients at a time, so the mail goes in two parts.
        assert list(box.reaches(effect, "done").result["refused"]) == ["gone@example.com"]
        until(lambda: len(onward.delivered) == 3, onward.copies)
    assert list(onward.copies().values()) == [1, 1, 1]
    (mail,) = onward.delivered["zoe@example.com"]
    assert (mail["Subject"], mail.get_content().split()) == ("Grüße", [".", "..", "end"])
