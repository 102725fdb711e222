"""Read names and addresses as people write them, and write them so that they arrive intact."""

import base64
import re
from contextlib import suppress
from email import policy
from email.errors import MessageError
from email.headerregistry import Address
from typing import Any

import idna

from oncebox_core.catalog.expressions.errors import UnfitValue
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template
from oncebox_dispatcher.outbound.headers import header_value, one_line
from oncebox_dispatcher.outcomes import Hold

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
