"""Render a mail. Every attempt at one effect gives the same bytes."""

import base64
import hashlib
import html
import re
from contextlib import suppress
from email import policy
from email.errors import MessageError
from email.header import Header
from email.headerregistry import Address
from email.message import EmailMessage
from typing import Any

import idna
from msgspec import Struct

from oncebox.shared.outcomes import Hold
from oncebox_core.catalog import Kind, Scope, Smtp, Template, UnfitValue
from oncebox_dispatcher.outbound.requests import header_value, key_header_value, one_line
from oncebox_dispatcher.senders.base import Attempt


class Mail(Struct, frozen=True):
    """`recipients` gives each address as this form spells it, by its spelling in ASCII."""

    sender: str
    recipients: dict[str, str]
    content: bytes
    message_id: str
    needs_utf8: bool
    addressed_to: frozenset[str]


class Forms(Struct, frozen=True):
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
        is_raw = kind.renders_as_0_2 and smtp.html.only and smtp.html.only.path
        page = "".join(
            piece if by is None or by.is_html or is_raw else html.escape(piece)
            for piece, by in smtp.html.pieces(scope)
        )
    if text is not None or not page:
        message.set_content(text or "")
    if page:  # An empty page would hide the text from most readers.
        (message.set_content if text is None else message.add_alternative)(page, subtype="html")


MAX_RECIPIENTS = 100  # RFC 5321 obliges a server to take this many.
_MAX_ADDRESS_CHARACTERS = 998
_MAX_ENCODED_BYTES = 600  # In base64, this still fits a line of 998.
# People leave out the quotes that a name with a comma, brackets, a nickname or an @ needs.
_UNQUOTED_NAME = re.compile(r'([^"<>][^<>]*?)\s*(<[^<>]*>)')
_LISTS_AN_ADDRESS = re.compile(r"@.*[,;]|[,;].*@")


def read_addresses(name: str, tree: Any, scope: Scope) -> list[Address]:
    if isinstance(tree, list):
        return [address for item in tree for address in read_addresses(name, item, scope)]
    if tree is None:
        return []
    if not (isinstance(tree, Template) and tree.given):
        fixed = _parse(header_value(name, tree, scope)) if isinstance(tree, Template) else []
        if not fixed:
            raise Hold(f"The catalog's {name} is not a mail address. Mend it, or its variable.")
        return fixed
    given = _given(tree, scope)
    listed = given[: MAX_RECIPIENTS + 1] if isinstance(given, list) else [given]
    return [_one_address(name, each) for each in listed if each not in (None, "")]


def _given(template: Template, scope: Scope) -> Any:
    """A field that is absent, null or empty names nobody."""
    match template.only and template.only.path:
        case ["payload", field] if field not in scope.values["payload"]:
            return None
    is_optional = template.only is not None and template.only.is_optional
    return template.value(scope.without_nulls() if is_optional else scope)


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
    if (named := _UNQUOTED_NAME.fullmatch(text.strip())) and not _LISTS_AN_ADDRESS.search(named[1]):
        name = " ".join(named[1].split())
        return [Address(name, each.username, each.domain) for each in _parse(named[2])]
    return _parse_strictly(text)


def _parse_strictly(text: str) -> list[Address]:
    try:
        header = policy.SMTPUTF8.header_factory("To", text.strip())
        flaws = {type(defect).__name__ for defect in header.defects}
        if flaws - {"NonASCIILocalPartDefect", "ObsoleteHeaderDefect"}:
            return []
        found = list(header.addresses)
    except (MessageError, ValueError, IndexError, AttributeError, TypeError, RecursionError):
        return []  # The standard parser raises all of these on malformed addresses.
    return found if all(each.username and each.domain for each in found) else []


def in_ascii(address: Address) -> Address:
    """A domain has an ASCII form, which any server takes. A mailbox's own name has none."""
    if not address.domain.isascii():
        with suppress(idna.IDNAError):
            domain = idna.encode(address.domain, uts46=True).decode()
            return Address(address.display_name, address.username, domain)
    return address


def address_header(
    name: str, addresses: list[Address], mail_policy: "policy.EmailPolicy[Any]"
) -> str:
    """The header's folded value.

    The standard library garbles some lists as it folds them, so its work is read back. Where that
    is right it is kept, since a repeat under a provider's key must have the bytes of 0.1.0.
    """
    with suppress(MessageError, ValueError, IndexError):
        folded: str = mail_policy.header_factory(name, addresses).fold(policy=mail_policy)
        value = folded.removeprefix(f"{name}:").removeprefix(" ").removesuffix("\r\n")
        read_back = _parse_strictly(value.replace("\r\n", ""))
        is_sendable = mail_policy.utf8 or value.isascii()
        if read_back == addresses and is_sendable and not value.startswith("\r"):
            return value
    return ",\r\n ".join(_written(each, is_utf8=mail_policy.utf8) for each in addresses)


def _written(address: Address, *, is_utf8: bool) -> str:
    """A name is one encoded word, since readers disagree on the spaces between several."""
    if is_utf8 or address.display_name.isascii():
        return str(address)
    if len(name := address.display_name.encode()) > _MAX_ENCODED_BYTES:
        raise UnfitValue(f"The name beside {address.addr_spec[:80]} is too long for a mail.")
    return f"=?utf-8?b?{base64.b64encode(name).decode()}?=\r\n <{address.addr_spec}>"
