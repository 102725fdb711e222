"""Render a mail. Every attempt at one effect gives the same bytes."""

import hashlib
import html
from dataclasses import dataclass
from email import policy
from email.errors import MessageError
from email.header import Header
from email.headerregistry import Address
from email.message import EmailMessage
from typing import Any

from oncebox_core.catalog.expressions.language import Scope, UnfitValue
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.senders import Smtp
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outbound.headers import header_value, key_header_value, one_line
from oncebox_dispatcher.outcomes import Hold

MAX_RECIPIENTS = 100  # RFC 5321 obliges a server to take this many.
_MAX_ADDRESS_CHARACTERS = 998


@dataclass(frozen=True, slots=True)
class Mail:
    sender: str
    recipients: list[str]
    content: bytes
    message_id: str
    needs_utf8: bool


def build_mail(smtp: Smtp, attempt: Attempt) -> Mail:
    scope, job = attempt.scope, attempt.job
    fields = {"From": smtp.sender, "To": smtp.to, "Cc": smtp.cc, "Bcc": smtp.bcc}
    people = {name: _addresses(name, tree, scope) for name, tree in fields.items()}
    people["Reply-To"] = _addresses("Reply-To", smtp.reply_to, scope)
    recipients = list(
        dict.fromkeys(each.addr_spec for name in ("To", "Cc", "Bcc") for each in people[name])
    )
    if not 1 <= len(recipients) <= MAX_RECIPIENTS or len(people["From"]) != 1:
        raise UnfitValue(f"A mail needs one sender and 1 to {MAX_RECIPIENTS} recipients.")
    (sender,) = people["From"]
    needs_utf8 = not all(each.addr_spec.isascii() for group in people.values() for each in group)
    base = policy.SMTPUTF8 if needs_utf8 else policy.SMTP
    message = EmailMessage(base.clone(cte_type="7bit", refold_source="none"))
    for name, addresses in people.items():
        if addresses and name != "Bcc":
            message[name] = addresses
    token = message_token(job.kind, job.key, attempt.provider_key)
    message_id = f"<{token}@{sender.domain}>"
    message["Date"] = job.created_at
    message.set_raw("Message-ID", message_id)
    for name, template in {"Subject": smtp.subject, **smtp.headers}.items():
        message.set_raw(name, _encoded(name, header_value(name, template, scope)))
    if (keyed := attempt.kind.keyed) and (name := keyed.key_header or ""):
        message.set_raw(name, key_header_value(name, attempt.provider_key))
    _write_body(message, smtp, scope)
    if message.is_multipart():
        message.set_boundary(f"=_{token}")
    return Mail(sender.addr_spec, recipients, message.as_bytes(), message_id, needs_utf8)


def message_token(kind: str, key: str, provider_key: str) -> str:
    """The part of the Message-ID before its @."""
    return hashlib.sha256(f"{kind}\0{key}\0{provider_key}".encode()).hexdigest()[:32]


def _encoded(name: str, value: str) -> str:
    """Text that only looks like an encoded word is encoded too, or readers would decode it."""
    is_plain = value.isascii() and "=?" not in value and len(value) < 900
    return value if is_plain else Header(value, "utf-8", header_name=name).encode()


def _write_body(message: EmailMessage, smtp: Smtp, scope: Scope) -> None:
    if smtp.text:
        message.set_content(smtp.text.text(scope))
    if smtp.html:
        # A template that is one field and nothing else says that the field is the page.
        is_a_page = smtp.html.only is not None and smtp.html.only.path is not None
        page = smtp.html.text(scope, str if is_a_page else html.escape)
        (message.add_alternative if smtp.text else message.set_content)(page, subtype="html")


def _addresses(name: str, tree: Any, scope: Scope) -> list[Address]:
    if isinstance(tree, list):
        return [address for item in tree for address in _addresses(name, item, scope)]
    if tree is None:
        return []
    if not (isinstance(tree, Template) and tree.expressions):
        fixed = _parse(header_value(name, tree, scope)) if isinstance(tree, Template) else []
        if not fixed:
            raise Hold(f"The catalog's {name} is not a mail address. Mend it, or its variable.")
        return fixed
    given = tree.value(scope)
    listed = given if isinstance(given, list) else [given]
    return [_one_address(name, each) for each in listed[: MAX_RECIPIENTS + 1] if each is not None]


def _one_address(name: str, given: Any) -> Address:
    """Payload text never grows into more recipients than the one that it stands for."""
    found = _parse(one_line(name, given)) if isinstance(given, str) else []
    if len(found) != 1:
        raise UnfitValue(
            f"{str(given)[:80]!r} in {name} is not one mail address. Give several as a list."
        )
    return found[0]


def _parse(text: str) -> list[Address]:
    """Returns no addresses at all unless every one in the text is whole."""
    if len(text) > _MAX_ADDRESS_CHARACTERS or "=?" in text:
        return []
    try:
        header = policy.SMTPUTF8.header_factory("To", text.strip())
        flaws = {type(defect).__name__ for defect in header.defects}
        if flaws - {"NonASCIILocalPartDefect", "ObsoleteHeaderDefect"}:
            return []
        found = list(header.addresses)
    except (MessageError, ValueError, IndexError, AttributeError, TypeError, RecursionError):
        return []  # The standard parser raises all of these on malformed addresses.
    return found if all(each.username and each.domain for each in found) else []
