"""The `smtp` sender."""

import base64
import re
from functools import partial
from urllib.parse import unquote, urlsplit

from oncebox_core.catalog.model.senders import Smtp
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outbound.headers import header_value
from oncebox_dispatcher.outbound.hosts import server_url
from oncebox_dispatcher.outbound.oauth import AccessToken, Grant
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outbound.routes import route_for
from oncebox_dispatcher.outcomes import Hold, NotSent, Outcome
from oncebox_dispatcher.senders.base import Call, Sender
from oncebox_dispatcher.senders.mail import Forms, build_mail
from oncebox_dispatcher.senders.smtp_session import Server, Session

_PORTS = {"smtp": 25, "smtp+insecure": 25, "smtp+starttls": 587, "smtps": 465}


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
