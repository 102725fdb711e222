"""API tokens. Only their digests are stored."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from oncebox._postgres.transactions import Transaction
from oncebox_core.store.access.callers import Caller, Role

_IS_LIVE = "revoked_at IS NULL AND coalesce(expires_at > clock_timestamp(), true)"


@dataclass(frozen=True, slots=True)
class Token:
    name: str
    roles: list[Role]
    kinds: list[str] | None
    tenants: list[str] | None
    status: str
    created_at: datetime
    created_by: str
    expires_at: datetime | None


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def list_all(tx: Transaction) -> list[Token]:
    return tx.objects(
        Token,
        f"""SELECT name, roles, kinds, tenants, created_at, created_by, expires_at,
                   CASE WHEN {_IS_LIVE} THEN 'active'
                        WHEN revoked_at < coalesce(expires_at, 'infinity') THEN 'revoked'
                        ELSE 'expired' END AS status
            FROM oncebox.token ORDER BY created_at""",
    )


def find_caller(tx: Transaction, token_digest: str) -> Caller | None:
    return tx.object(
        Caller,
        f"""SELECT 'token:' || name AS actor, roles, kinds, (
                       SELECT coalesce(json_object_agg(role, tenants), '{{}}') FROM unnest(roles) role
                       WHERE tenants IS NOT NULL) AS limits,
                   ARRAY(SELECT k.name FROM oncebox.kind k
                         WHERE k.is_follow_up AND kinds IS NULL) AS follow_up_kinds
            FROM oncebox.token WHERE digest = :digest AND {_IS_LIVE}""",
        digest=token_digest,
    )


def add(
    tx: Transaction,
    token_digest: str,
    name: str,
    roles: Sequence[Role],
    kinds: list[str] | None,
    tenants: list[str] | None,
    actor: str,
    expires_at: datetime | None,
) -> bool:
    """Returns False if a live token has that name. One that has expired gives its name up."""
    tx.values(
        "UPDATE oncebox.token SET revoked_at = expires_at "
        "WHERE name = :name AND revoked_at IS NULL AND expires_at <= clock_timestamp()",
        name=name,
    )
    created = tx.values(
        """INSERT INTO oncebox.token (digest, name, roles, kinds, tenants, created_by, expires_at)
           VALUES (:digest, :name, CAST(:roles AS text[]), CAST(:kinds AS text[]),
                   CAST(:tenants AS text[]), :actor, :expires)
           ON CONFLICT DO NOTHING RETURNING name""",
        digest=token_digest,
        tenants=tenants,
        name=name,
        roles=sorted({role.value for role in roles}),
        kinds=kinds,
        actor=actor,
        expires=expires_at,
    )
    return bool(created)


def mark_revoked(tx: Transaction, name: str) -> bool:
    """Returns False if no token ever had that name."""
    sql = """UPDATE oncebox.token SET revoked_at = coalesce(revoked_at, clock_timestamp())
             WHERE name = :name RETURNING name"""
    return bool(tx.values(sql, name=name))
