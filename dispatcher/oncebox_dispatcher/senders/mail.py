"""Render a mail. Every attempt at one effect gives the same bytes."""

import hashlib
import html
from dataclasses import dataclass
from email import policy
from email.header import Header
from email.headerregistry import Address
from email.message import EmailMessage

from oncebox_core.catalog.expressions.errors import UnfitValue
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.model.senders import Smtp
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outbound.headers import header_value, key_header_value
from oncebox_dispatcher.senders.mail_addresses import (
    MAX_RECIPIENTS,
    address_header,
    in_ascii,
    read_addresses,
)


@dataclass(frozen=True, slots=True)
class Mail:
    """`recipients` gives each address as this form spells it, by its spelling in ASCII."""

    sender: str
    recipients: dict[str, str]
    content: bytes
    message_id: str
    needs_utf8: bool
    addressed_to: frozenset[str]


@dataclass(frozen=True, slots=True)
class Forms:
    """A mail as it was written, and the same for a server that lacks SMTPUTF8, if it has such a form."""

    written: Mail
    in_ascii: Mail | None


def build_mail(smtp: Smtp, attempt: Attempt) -> Forms:
    fields = {"From": smtp.sender, "To": smtp.to, "Cc": smtp.cc, "Bcc": smtp.bcc}
    fields["Reply-To"] = smtp.reply_to
    people = {name: read_addresses(name, tree, attempt.scope) for name, tree in fields.items()}
    mail = plain = _build(smtp, attempt, people)
    if mail.needs_utf8:
        plain = _build(smtp, attempt, {n: list(map(in_ascii, each)) for n, each in people.items()})
    return Forms(mail, None if plain.needs_utf8 else plain)


def _build(smtp: Smtp, attempt: Attempt, people: dict[str, list[Address]]) -> Mail:
    scope, job = attempt.scope, attempt.job
    recipients: dict[str, str] = {}
    for each in (*people["To"], *people["Cc"], *people["Bcc"]):
        recipients.setdefault(_mailbox(each), each.addr_spec)
    if not 1 <= len(recipients) <= MAX_RECIPIENTS or len(people["From"]) != 1:
        raise UnfitValue(f"A mail needs one sender and 1 to {MAX_RECIPIENTS} recipients.")
    (sender,) = people["From"]
    needs_utf8 = not all(each.addr_spec.isascii() for group in people.values() for each in group)
    mail_policy = policy.SMTP.clone(utf8=needs_utf8, cte_type="7bit", refold_source="none")
    message = EmailMessage(mail_policy)
    for name, addresses in people.items():
        if addresses and name != "Bcc":
            message.set_raw(name, address_header(name, addresses, mail_policy))
    token = message_token(job.kind, job.key, attempt.provider_key)
    message_id = f"<{token}@{sender.domain}>"
    message["Date"] = job.created_at
    message.set_raw("Message-ID", message_id)
    for name, template in {"Subject": smtp.subject, **smtp.headers}.items():
        if name == "Subject" or not template.is_left_out(scope):
            message.set_raw(name, _encoded(name, header_value(name, template, scope)))
    if (keyed := attempt.kind.keyed) and (name := keyed.key_header or ""):
        message.set_raw(name, key_header_value(name, attempt.provider_key))
    _write_body(message, smtp, scope, attempt.kind)
    if message.is_multipart():
        message.set_boundary(f"=_{token}")
    to = frozenset(recipients[_mailbox(each)] for each in people["To"])
    return Mail(sender.addr_spec, recipients, message.as_bytes(), message_id, needs_utf8, to)


def _mailbox(address: Address) -> str:
    """A domain's case means nothing, while a mailbox's may."""
    return f"{address.username}@{in_ascii(address).domain.lower()}"


def message_token(kind: str, key: str, provider_key: str) -> str:
    """The part of the Message-ID before its @."""
    return hashlib.sha256(f"{kind}\0{key}\0{provider_key}".encode()).hexdigest()[:32]


def _encoded(name: str, value: str) -> str:
    """Text that only looks like an encoded word is encoded too, or readers would decode it."""
    is_plain = value.isascii() and "=?" not in value and len(value) < 900
    return value if is_plain else Header(value, "utf-8", header_name=name).encode()


def _write_body(message: EmailMessage, smtp: Smtp, scope: Scope, kind: Kind) -> None:
    text = page = None
    if smtp.text and not smtp.text.is_left_out(scope):
        text = smtp.text.text(scope)
    if smtp.html and not smtp.html.is_left_out(scope):
        is_raw = kind.is_first_language and smtp.html.only and smtp.html.only.path
        page = "".join(
            piece if by is None or by.is_html or is_raw else html.escape(piece)
            for piece, by in smtp.html.pieces(scope)
        )
    if text is not None or not page:
        message.set_content(text or "")
    if page:  # An empty page would hide the text from most readers.
        (message.set_content if text is None else message.add_alternative)(page, subtype="html")
