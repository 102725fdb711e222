import asyncio
import base64
import email
import email.policy
from collections import deque

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from oncebox_service.postgres import free_port


class MailServer:
    """`delivered` is its ledger: each recipient's copies."""

    def __init__(self, login=None, **options):
        self.mailbox = self.token = None
        self.offered = []
        self.delivered = {}
        self.after_data = deque()
        self.recipient_answers = {}
        self.drops_at_quit = False
        self.greetings = []
        if login:
            options["auth_required"] = True
            options["authenticator"] = lambda *args: AuthResult(
                success=tuple(part.decode() for part in args[-1]) == login, handled=False
            )
        self.port = free_port()
        self._controller = Controller(
            self, "127.0.0.1", self.port, server_hostname="localhost", ready_timeout=30, **options
        )

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *_):
        self._controller.stop()

    def copies(self):
        return {recipient: len(mails) for recipient, mails in self.delivered.items()}

    async def auth_XOAUTH2(self, server, arguments):
        expected = f"user={self.mailbox}\x01auth=Bearer {self.token}\x01\x01"
        return AuthResult(
            success=base64.b64decode(arguments[1]).decode() == expected, handled=False
        )

    async def handle_RCPT(self, server, session, envelope, address, options):
        self.greetings.append(session.host_name)
        if answers := self.recipient_answers.get(address):
            return answers.pop(0)
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.offered.append(envelope.original_content)
        reply = self.after_data.popleft() if self.after_data else "250 Queued"
        if reply[0] not in "45":
            mail = email.message_from_bytes(envelope.original_content, policy=email.policy.default)
            for recipient in envelope.rcpt_tos:
                self.delivered.setdefault(recipient, []).append(mail)
        if reply == "silence":
            await asyncio.sleep(600)
        return reply

    async def handle_QUIT(self, server, session, envelope):
        if self.drops_at_quit:
            server.transport.abort()
        return "221 Bye"
