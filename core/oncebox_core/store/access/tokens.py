"""API tokens. Only their digests are stored."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from oncebox._limits import checked_name
from oncebox._postgres.transactions import Db
from oncebox.errors import InvalidInput, NotFound
from oncebox_core.store.access.callers import Caller, Role
from oncebox_core.store.kinds import require_kind

_IS_LIVE = "revoked_at IS NULL AND coalesce(expires_at > clock_timestamp(), true)"


@dataclass(frozen=True, slots=True)
class Token:
    name: str
    roles: list[Role]
    kinds: list[str] | None
    status: str
    created_at: datetime
    created_by: str
    expires_at: datetime | None


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create(
    db: Db,
    name: str,
    roles: Sequence[Role],
    actor: str,
    kinds: Sequence[str] = (),
    expires_at: datetime | None = None,
) -> str:
    """Returns the token, which cannot be had again."""
    if not re.fullmatch(r"[\w.@+-]{1,64}", name):
        raise InvalidInput("A token's name has up to 64 letters, digits or any of _ . @ + -")
    if expires_at and not (expires_at.year < 9999 and expires_at > datetime.now(UTC)):
        raise InvalidInput("A token must expire in the future, and before the year 9999.")
    secret = f"obx_{secrets.token_urlsafe(32)}"
    db.values(
        "UPDATE oncebox.token SET revoked_at = expires_at "
        "WHERE name = :name AND revoked_at IS NULL AND expires_at <= clock_timestamp()",
        name=name,
    )
    created = db.values(
        """INSERT INTO oncebox.token (digest, name, roles, kinds, created_by, expires_at)
           VALUES (:digest, :name, CAST(:roles AS text[]), CAST(:kinds AS text[]), :actor, :expires)
           ON CONFLICT DO NOTHING RETURNING name""",
        digest=digest(secret),
        name=name,
        roles=sorted({role.value for role in roles}),
        kinds=[require_kind(db, kind) for kind in kinds] or None,
        actor=actor,
        expires=expires_at,
    )
    if not created:
        raise InvalidInput(f"A token named {name} exists. Revoke it, or choose another name.")
    return secret


def revoke(db: Db, name: str) -> None:
    if not db.values(
        "UPDATE oncebox.token SET revoked_at = coalesce(revoked_at, clock_timestamp()) "
        "WHERE name = :name RETURNING name",
        name=checked_name("name", name),
    ):
        raise NotFound(f"There is no token named {name}. `oncebox token list` shows them.")


def list_all(db: Db) -> list[Token]:
    return db.objects(
        Token,
        f"""SELECT name, roles, kinds, created_at, created_by, expires_at,
                   CASE WHEN {_IS_LIVE} THEN 'active'
                        WHEN revoked_at < coalesce(expires_at, 'infinity') THEN 'revoked'
                        ELSE 'expired' END AS status
            FROM oncebox.token ORDER BY created_at""",
    )


def find_caller(db: Db, token_digest: str) -> Caller | None:
    return db.object(
        Caller,
        f"""SELECT 'token:' || name AS actor, roles, kinds FROM oncebox.token
            WHERE digest = :digest AND {_IS_LIVE}""",
        digest=token_digest,
    )
