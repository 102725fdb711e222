"""A mail server that stands in for the managers' inboxes. It keeps their mail in `inbox.txt`."""

import email
import email.policy
import os
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from aiosmtpd.controller import Controller

INBOX = Path("inbox.txt")


class _Keeper:
    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        with INBOX.open("a") as inbox:
            print(f"To {mail['To']}: {mail.get_content().strip()}", file=inbox)
        return "250 OK"


@contextmanager
def receiving():
    address = urlsplit(os.environ["SMTP_URL"])
    server = Controller(_Keeper(), address.hostname, address.port, ready_timeout=30)
    server.start()
    try:
        yield
    finally:
        server.stop()


def mails():
    return INBOX.read_text().splitlines() if INBOX.exists() else []
