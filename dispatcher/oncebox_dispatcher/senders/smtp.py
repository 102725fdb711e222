"""The `smtp` sender."""

import asyncio
import base64
import re
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import aiosmtplib

from oncebox.shared.outcomes import Confirmed, Hold, NotSent, Outcome, Refused, Unknown
from oncebox_core.catalog import Smtp
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.outbound.http import network_cause, route_for
from oncebox_dispatcher.outbound.oauth import AccessToken, Grant
from oncebox_dispatcher.outbound.requests import header_value, server_url
from oncebox_dispatcher.senders.base import Attempt, Call, Sender
from oncebox_dispatcher.senders.mail import Forms, build_mail

_PORTS = {"smtp": 25, "smtp+insecure": 25, "smtp+starttls": 587, "smtps": 465}


# One conversation with a mail server, by RFC 5321. Only a failure between the mail's last byte and the answer
# to it is unknown.
@dataclass(frozen=True, slots=True)
class Server:
    scheme: str
    host: str
    port: int
    username: str
    password: str = field(repr=False)
    tls: ssl.SSLContext
    ehlo: str | None


class SmtpSender(Sender):
    def __init__(self, smtp: Smtp, resources: Resources) -> None:
        self._smtp = smtp
        self._resources = resources

    def prepare(self, attempt: Attempt) -> Call:
        server = self._server(attempt)
        oauth2 = self._smtp.oauth2
        token = self._resources.access_token(Grant.of(oauth2, attempt.scope)) if oauth2 else None
        return partial(self._send, attempt, server, build_mail(self._smtp, attempt), token)

    def _server(self, attempt: Attempt) -> Server:
        try:
            url = urlsplit(server_url(self._smtp.url, attempt.scope))
            port = url.port or _PORTS[url.scheme]
        except (ValueError, KeyError):
            url, port = urlsplit(""), 0
        if url.scheme not in _PORTS or not url.hostname or url.path.strip("/") or url.query:
            raise Hold(
                f"{self._smtp.url.source} does not give a URL like "
                "smtp+starttls://USER:PASSWORD@HOST, with the password percent-encoded."
            )
        username, password = unquote(url.username or ""), unquote(url.password or "")
        attempt.secrets.hide(password)
        for login in (password, f"\0{username}\0{password}"):  # LOGIN and PLAIN send these.
            attempt.secrets.hide(base64.b64encode(login.encode()).decode())
        if self._smtp.oauth2 and not username:
            raise Hold(f"With oauth2, {self._smtp.url.source} must name the mailbox, as USER@HOST.")
        has_tls = url.scheme != "smtp" or bool(username) or self._smtp.oauth2 is not None
        tls = self._resources.tls(route_for(self._smtp.tls, None, attempt.scope, has_tls=has_tls))
        ehlo = header_value("EHLO", self._smtp.ehlo, attempt.scope) if self._smtp.ehlo else None
        if ehlo is not None and not re.fullmatch(r"[!-~]+", ehlo):
            raise Hold("ehlo must be one name in ASCII, such as mail.example.com. Mend it.")
        return Server(url.scheme, url.hostname, port, username, password, tls, ehlo)

    async def _send(
        self, attempt: Attempt, server: Server, forms: Forms, access: AccessToken | None
    ) -> Outcome:
        token = await access.get(attempt.kind.timeout, server.tls, None) if access else None
        if isinstance(token, NotSent):
            return token
        if token:
            if not attempt.lease.is_surely_held():
                return NotSent(
                    "Fetching a token took most of the lease, so the call was not started."
                )
            attempt.secrets.hide(token)
        session = Session(server, forms, attempt.job.progress, token)
        outcome = await session.deliver(attempt.kind.timeout)
        if access and token and session.was_login_refused:
            access.discard(token)
        return outcome


_QUIT_SECONDS = 1
_CLOSING, _START_INPUT, _COMPLETED = 421, 354, 250
_TOO_MANY_RECIPIENTS = 552  # RFC 5321, 4.5.3.1.10, tells a client to read this as a 452.
# These blame the login or the greeting, and so would fail every mail alike until that is mended.
_OUR_SET_UP = (503, 530, 534, 535, 538)
_ABOUT_THE_CLIENT = re.compile(r"helo|ehlo|client host|relay(ing)? (access )?denied", re.IGNORECASE)


class _Stage(Enum):
    GREETING = auto()
    LOGIN = auto()
    ENVELOPE = auto()
    CONTENT = auto()


class Session:
    """`earlier` names the recipients whom earlier attempts dealt with. `token` is for XOAUTH2."""

    def __init__(
        self, server: Server, forms: Forms, earlier: dict[str, Any] | None, token: str | None
    ) -> None:
        self._server = server
        self._forms = forms
        self._mail = forms.written
        self._token = token
        self._accepted: list[str] = list(earlier["accepted"]) if earlier else []
        self._refused: dict[str, str] = {}
        self._deferred: dict[str, str] = {}
        self._stage = _Stage.GREETING
        self._client = aiosmtplib.SMTP(
            hostname=server.host,
            port=server.port,
            use_tls=server.scheme == "smtps",
            start_tls=False,
            tls_context=server.tls,
            local_hostname="localhost",  # `_greet` replaces this, once our own address is known.
            timeout=None,
        )

    @property
    def was_login_refused(self) -> bool:
        return self._stage is _Stage.LOGIN

    async def deliver(self, timeout: float) -> Outcome:
        try:
            async with asyncio.timeout(timeout):
                await self._greet()
                outcome = await self._hand_over()
            # This is only a courtesy, since the outcome is known by now.
            with suppress(aiosmtplib.SMTPException, OSError):
                await self._client.quit(timeout=_QUIT_SECONDS)
        except (aiosmtplib.SMTPException, OSError) as error:
            outcome = self._failure(error)
        finally:
            self._client.close()
        return outcome

    async def _greet(self) -> None:
        client, server = self._client, self._server
        await client.connect()
        client.local_hostname = server.ehlo or _own_name(client.get_transport_info("sockname")[0])
        if server.scheme == "smtp" and server.username:
            await client.ehlo()
            if not client.supports_extension("starttls"):
                raise aiosmtplib.SMTPException(
                    "it offers no STARTTLS. To send the login in clear, write smtp+insecure://"
                )
        if server.scheme == "smtp+starttls" or (server.scheme == "smtp" and server.username):
            await client.starttls()
        self._stage = _Stage.LOGIN
        if self._token:
            await client.ehlo()
            await client.auth_xoauth2(server.username, self._token)
        elif server.username:
            await client.login(server.username, server.password)
        elif self._mail.needs_utf8:
            with suppress(aiosmtplib.SMTPHeloError):  # Then it is too old to have SMTPUTF8.
                await client.ehlo()

    async def _hand_over(self) -> Outcome:
        if self._mail.needs_utf8 and not self._client.supports_extension("smtputf8"):
            if self._forms.in_ascii is None:
                return Refused("An address is not ASCII, and the mail server lacks SMTPUTF8.")
            self._mail = self._forms.in_ascii
        self._stage = _Stage.ENVELOPE
        options = ["SMTPUTF8"] if self._mail.needs_utf8 else []
        if options and self._client.supports_extension("8bitmime"):
            options.append("BODY=8BITMIME")
        await self._client.mail(self._mail.sender, options=options, encoding="utf-8")
        # Progress names recipients as the mail spelt them, even if their ASCII form is what is sent.
        taken = [
            written
            for same, written in self._forms.written.recipients.items()
            if written not in self._accepted
            and await self._offer(written, self._mail.recipients[same])
        ]
        # A copy must not go out while the mail reaches none of the people whom it is for.
        if not self._reaches_an_addressee([*self._accepted, *taken]):
            taken = []
        answer = await self._send_content() if taken else None
        self._accepted += taken
        return self._outcome(answer)

    def _reaches_an_addressee(self, recipients: list[str]) -> bool:
        to = self._forms.written.addressed_to
        return bool(to.intersection(recipients) if to else recipients)

    async def _offer(self, written: str, recipient: str) -> bool:
        try:
            await self._client.rcpt(recipient, encoding="utf-8")
        except aiosmtplib.SMTPRecipientRefused as error:
            if error.code == _CLOSING or not 400 <= error.code < 600:
                raise
            is_final = _is_permanent(error) and error.code != _TOO_MANY_RECIPIENTS
            verdicts = self._refused if is_final else self._deferred
            verdicts[written] = f"{error.code} {error.message}"[:300]
            return False
        return True

    async def _send_content(self) -> aiosmtplib.SMTPResponse:
        """The library's own `data` would not tell a failure before the content from one after."""
        answer = await self._client.execute_command(b"DATA")
        if answer.code != _START_INPUT:
            raise aiosmtplib.SMTPDataError(answer.code, answer.message)
        lines = re.sub(rb"\r\n|\r|\n", b"\r\n", self._mail.content).removesuffix(b"\r\n")
        protocol = self._client.protocol
        if protocol is None:
            raise aiosmtplib.SMTPServerDisconnected("Connection lost")
        self._stage = _Stage.CONTENT
        protocol.write(re.sub(rb"(?m)^\.", b"..", lines) + b"\r\n")
        answer = await self._client.execute_command(b".")
        if answer.code != _COMPLETED:
            raise aiosmtplib.SMTPDataError(answer.code, answer.message)
        return answer

    def _outcome(self, answer: aiosmtplib.SMTPResponse | None) -> Outcome:
        reply = self._reply(answer.code, answer.message) if answer else self._reply(None, None)
        if self._deferred:
            progress = {"accepted": self._accepted} if self._accepted else None
            reason = f"The mail server deferred {self._count(self._deferred)}."
            return NotSent(reason, reply, progress=progress)
        if not self._reaches_an_addressee(self._accepted):
            return Refused(
                "The mail server refused every recipient that it is addressed to.", reply
            )
        refusals = f"The mail server refused {self._count(self._refused)}; see the result."
        return Confirmed(reply, refusals if self._refused else None)

    def _count(self, verdicts: dict[str, str]) -> str:
        return f"{len(verdicts)} of {len(self._mail.recipients)} recipients"

    def _reply(self, status: int | None, text: str | None) -> dict[str, Any]:
        body = {
            "message_id": self._mail.message_id,
            "accepted": self._accepted,
            "refused": self._refused,
            "deferred": self._deferred,
            "response": text,
        }
        return {"status": status, "body": body}

    def _failure(self, error: Exception) -> Outcome:
        if isinstance(error, aiosmtplib.SMTPResponseException) and 400 <= error.code < 600:
            # Either class of answer forbids the server to deliver, even after the last byte.
            said = f"The mail server answered {error.code}."
            reply = self._reply(error.code, error.message)
            is_about_the_mail = self._stage in (_Stage.ENVELOPE, _Stage.CONTENT)
            if is_about_the_mail and _is_permanent(error):
                return Refused(said, reply)
            return NotSent(said, reply)
        cause = network_cause(error)
        if self._stage is _Stage.CONTENT:
            reason = f"The mail server took the mail and gave no clear answer: {cause}."
            return Unknown(reason, self._reply(None, None))
        if type(error) is aiosmtplib.SMTPException:  # STARTTLS or AUTH may be missing.
            cause = error.message.rstrip(".")
        return NotSent(f"Could not hand the mail to the server: {cause}.")


def _own_name(address: str) -> str:
    """RFC 5321, 4.1.4, asks for a qualified name, and else for the address in brackets."""
    if "." in (name := socket.gethostname()).strip("."):
        return name
    return f"[IPv6:{address.partition('%')[0]}]" if ":" in address else f"[{address}]"


def _is_permanent(error: aiosmtplib.SMTPResponseException) -> bool:
    if isinstance(error, aiosmtplib.SMTPHeloError) or error.code in _OUR_SET_UP:
        return False
    # A server may put off refusing the client until a recipient is named. That address is no clue.
    return error.code >= 500 and not _ABOUT_THE_CLIENT.search(re.sub(r"\S+@\S+", "", error.message))
