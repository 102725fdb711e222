"""Tenants as callers name them. The SQL function `try_tenant` says who may use which."""

import re
from collections.abc import Sequence
from dataclasses import replace

from oncebox._limits import checked_name
from oncebox.errors import Forbidden, InvalidInput
from oncebox.models import Intent, Key

_TENANT = re.compile(r"(?!(undefined|null|None|NaN|\.+)\Z)[A-Za-z0-9._-]{1,64}")


def checked_tenant(given: Key | None) -> str | None:
    """None stands for no tenant, or for the one that the caller's token or grant fixes."""
    if given is None:
        return None
    if not _TENANT.fullmatch(tenant := checked_name("tenant", given)):
        raise InvalidInput(
            f"{tenant[:80]!a} is no tenant. Give the customer's own id, "
            "as 1 to 64 letters, digits or any of . _ -",
            {"tenant": "is not valid"},
        )
    return tenant


def tenants_key(tenant: str | None, key: str) -> str:
    """A key as `idempotency_key` holds it."""
    return f"{tenant}:{key}" if tenant else key


def without_tenant(intent: Intent) -> Intent:
    """A tenant's call of a kind that has no tenants. Its key becomes `@tenant:key`, which no other has."""
    if intent.tenant is None:
        return intent
    tenant, run = f"@{intent.tenant}", dict(intent.run or {})
    if conversation := run.get("conversation"):
        run["conversation"] = tenants_key(tenant, conversation)
    return replace(intent, key=tenants_key(tenant, str(intent.key)), run=run or None, tenant=None)


def plain_key(tenant: str | None, idempotency_key: str) -> str:
    return idempotency_key.removeprefix(tenants_key(tenant, ""))


def forbidden_tenant(tenant: str, allowed: Sequence[str]) -> Forbidden:
    """It reads the same whether or not there is such a tenant."""
    listed = ", ".join(allowed[:10])
    return Forbidden(
        f"This token or grant is not for the tenant {tenant}. It is for {listed}. Case counts."
    )
