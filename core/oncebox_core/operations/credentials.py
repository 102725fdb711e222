"""Make and revoke the tokens by which callers are known."""

import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime

from oncebox._limits import checked_name
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput, NotFound
from oncebox_core.store.access import tokens
from oncebox_core.store.access.callers import Role
from oncebox_core.store.guards import guard_order
from oncebox_core.store.kinds import require_limits


def create_token(
    tx: Transaction,
    name: str,
    roles: Sequence[Role],
    actor: str,
    kinds: Sequence[str] = (),
    expires_at: datetime | None = None,
    tenants: Sequence[str] = (),
) -> str:
    """Returns the token, which cannot be had again."""
    if not re.fullmatch(r"[\w.@+-]{1,64}", name):
        raise InvalidInput("A token's name has up to 64 letters, digits or any of _ . @ + -")
    for role in {Role.DELEGATE, Role.REPORTER} & {*roles} if Role.AGENT in roles else ():
        raise InvalidInput(f"An agent cannot also be a {role}. Make a token for each role.")
    if expires_at and not (expires_at.year < 9999 and expires_at > datetime.now(UTC)):
        raise InvalidInput("A token must expire in the future, and before the year 9999.")
    secret = f"obx_{secrets.token_urlsafe(32)}"
    known, limited_to = require_limits(tx, kinds, tenants)
    created = tokens.add(
        tx, tokens.digest(secret), name, roles, known or None, limited_to or None, actor, expires_at
    )
    if not created:
        raise InvalidInput(f"A token named {name} exists. Revoke it, or choose another name.")
    return secret


def revoke_token(tx: Transaction, name: str) -> None:
    guard_order(tx)
    if not tokens.mark_revoked(tx, checked_name("name", name)):
        raise NotFound(f"There is no token named {name}. `oncebox token list` shows them.")
