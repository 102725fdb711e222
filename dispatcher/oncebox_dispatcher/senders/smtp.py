"""The `smtp` sender. Only a failure between the mail's last byte and its answer is unknown."""

import asyncio
import base64
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import aiosmtplib

from oncebox_core.catalog.model.senders import Smtp
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outbound.http_transports import network_cause
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outbound.routes import route_for
from oncebox_dispatcher.outcomes import Confirmed, Hold, NotSent, Outcome, Refused, Unknown
from oncebox_dispatcher.senders.base import Call, Sender
from oncebox_dispatcher.senders.mail import Mail, build_mail

_PORTS = {"smtp": 25, "smtp+starttls": 587, "smtps": 465}
_LOGIN_REQUIRED = 530
_QUIT_SECONDS = 1


@dataclass(frozen=True, slots=True)
class _Server:
    scheme: str
    host: str
    port: int
    username: str
    password: str


class SmtpSender(Sender):
    def __init__(self, smtp: Smtp, resources: Resources) -> None:
        self._smtp = smtp
        self._resources = resources

    def prepare(self, attempt: Attempt) -> Call:
        server = self._server(attempt)
        tls = self._resources.tls(route_for(self._smtp.tls, None, attempt.scope))
        return partial(self._send, attempt, server, build_mail(self._smtp, attempt), tls)

    def _server(self, attempt: Attempt) -> _Server:
        try:
            url = urlsplit(self._smtp.url.text(attempt.scope))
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
        return _Server(url.scheme, url.hostname, port, username, password)

    async def _send(
        self, attempt: Attempt, server: _Server, mail: Mail, tls: ssl.SSLContext
    ) -> Outcome:
        delivery = _Delivery(server, mail, attempt.job.progress, tls)
        try:
            async with asyncio.timeout(attempt.kind.timeout):
                outcome = await delivery.run()
        except (aiosmtplib.SMTPException, OSError) as error:
            outcome = delivery.failure(error)
        else:
            await delivery.quit()
        finally:
            delivery.client.close()
        return outcome


class _Delivery:
    """One conversation. `earlier` names the recipients whom earlier attempts dealt with."""

    def __init__(
        self, server: _Server, mail: Mail, earlier: dict[str, Any] | None, tls: ssl.SSLContext
    ) -> None:
        self._mail = mail
        self._accepted: list[str] = list(earlier["accepted"]) if earlier else []
        self._refused: dict[str, str] = {}
        self._deferred: dict[str, str] = {}
        self._stage = "connecting"
        self.client = aiosmtplib.SMTP(
            hostname=server.host,
            port=server.port,
            username=server.username or None,
            password=server.password or None,
            use_tls=server.scheme == "smtps",
            start_tls=server.scheme == "smtp+starttls",
            tls_context=tls,
            local_hostname=socket.gethostname(),
            timeout=None,
        )

    async def run(self) -> Outcome:
        await self.client.connect()
        if self.client.is_ehlo_or_helo_needed and self._mail.needs_utf8:
            await self.client.ehlo()
        if self._mail.needs_utf8 and not self.client.supports_extension("smtputf8"):
            return Refused("An address is not ASCII, and the mail server lacks SMTPUTF8.")
        self._stage = "envelope"
        options = ["SMTPUTF8"] if self._mail.needs_utf8 else []
        await self.client.mail(self._mail.sender, options=options, encoding="utf-8")
        waiting = [each for each in self._mail.recipients if each not in self._accepted]
        taken = [each for each in waiting if await self._offer(each)]
        if not taken:
            return self._outcome(None)
        self._stage = "content"
        answer = await self.client.data(self._mail.content)
        self._accepted += taken
        return self._outcome(answer)

    async def _offer(self, recipient: str) -> bool:
        try:
            await self.client.rcpt(recipient, encoding="utf-8")
        except aiosmtplib.SMTPRecipientRefused as error:
            verdicts = self._refused if _is_permanent(error.code) else self._deferred
            verdicts[recipient] = f"{error.code} {error.message}"[:300]
            return False
        return True

    def _outcome(self, answer: aiosmtplib.SMTPResponse | None) -> Outcome:
        reply = self._reply(answer.code, answer.message) if answer else self._reply(None, None)
        if self._deferred:
            progress = {"accepted": self._accepted} if self._accepted else None
            reason = f"The mail server deferred {self._count(self._deferred)}."
            return NotSent(reason, reply, progress=progress)
        if not self._accepted:
            return Refused("The mail server refused every recipient.", reply)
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

    def failure(self, error: Exception) -> Outcome:
        if isinstance(error, aiosmtplib.SMTPResponseException) and 400 <= error.code < 600:
            # Either class of answer forbids the server to deliver, even after the last byte.
            said = f"The mail server answered {error.code}."
            reply = self._reply(error.code, error.message)
            refused = self._stage != "connecting" and _is_permanent(error.code)
            return Refused(said, reply) if refused else NotSent(said, reply)
        cause = network_cause(error)
        if self._stage == "content":
            reason = f"The mail server took the mail and gave no clear answer: {cause}."
            return Unknown(reason, self._reply(None, None))
        if type(error) is aiosmtplib.SMTPException:  # STARTTLS or AUTH may be missing.
            cause = error.message.rstrip(".")
        return NotSent(f"Could not hand the mail to the server: {cause}.")

    async def quit(self) -> None:
        """This is only a courtesy, since the outcome is known by now."""
        with suppress(aiosmtplib.SMTPException, OSError):
            await self.client.quit(timeout=_QUIT_SECONDS)


def _is_permanent(code: int) -> bool:
    return code >= 500 and code != _LOGIN_REQUIRED
