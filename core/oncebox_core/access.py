"""Who may do what: roles, tokens, console sessions and database grants."""

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from itertools import product
from typing import Any

from msgspec import Struct

from oncebox.errors import Forbidden, InvalidInput, NotFound
from oncebox.shared.jsontext import dumps
from oncebox.shared.limits import checked_name
from oncebox.shared.tenants import checked_tenant, forbidden_tenant
from oncebox.shared.transactions import Transaction, guard_order
from oncebox_core.catalog import require_limits


class Role(StrEnum):
    """Every role may read. An agent reads only its own effects, and no facts."""

    AGENT = "agent"
    APPROVER = "approver"
    OPERATOR = "operator"
    VIEWER = "viewer"
    REPORTER = "reporter"
    DELEGATE = "delegate"


RIGHTS = {
    **dict.fromkeys(("approve", "reject"), Role.APPROVER),
    **dict.fromkeys(
        ("retry", "cancel", "dismiss", "resolve", "undo", "pause", "resume"), Role.OPERATOR
    ),
    "settle": Role.REPORTER,
}


@dataclass(frozen=True, slots=True)
class Caller:
    """`kinds` is None for a caller who may use every kind.

    `limits` has, for each role that is held for some tenants only, those tenants.
    """

    actor: str
    roles: frozenset[Role]
    kinds: tuple[str, ...] | None = None
    limits: dict[Role, tuple[str, ...]] = field(default_factory=dict)
    # Oncebox records these after other effects, and this caller was not given them by name.
    follow_up_kinds: tuple[str, ...] = ()

    @property
    def only_actor(self) -> str | None:
        """An agent with no other role sees the effects that it has recorded or repeated, under its name."""
        return self.actor if self.roles == {Role.AGENT} else None

    def require_overview(self) -> None:
        if self.only_actor:
            self.require(Role.VIEWER)

    def require_recordable(self, kind: str, run: Mapping[str, Any] | None) -> None:
        """A follow-up kind may be recorded only by a block that lists it in `run.kinds`."""
        self.require_kind(kind)
        if kind in self.follow_up_kinds and kind not in ((run or {}).get("kinds") or ()):
            raise Forbidden(
                f"Oncebox itself records {kind}, after other effects. If {self.actor} may too, "
                f"make its token with --kind {kind}."
            )

    @property
    def tenants(self) -> tuple[str, ...] | None:
        """The tenants that this caller may read. None means all, and also effects that have no tenant."""
        if self.roles - self.limits.keys():
            return None
        return tuple(sorted({tenant for each in self.limits.values() for tenant in each}))

    def tenants_for(self, asked: str | None, verb: str | None = None) -> tuple[str, ...] | None:
        """The tenants that one request may reach, given the tenant that it names and the right that it uses."""
        allowed = self.limits.get(RIGHTS[verb]) if verb and self.may(verb) else self.tenants
        if (tenant := checked_tenant(asked)) is None:
            return allowed
        if allowed is not None and tenant not in allowed:
            raise forbidden_tenant(tenant, allowed)
        return (tenant,)

    def sees(self, kind: str) -> bool:
        return self.kinds is None or kind in self.kinds

    def may(self, verb: str, tenant: str | None = "") -> bool:
        """Whether the caller has this right for a tenant. None means no tenant, and "" means any tenant."""
        tenants = self.limits.get(RIGHTS[verb])
        return RIGHTS[verb] in self.roles and (tenant == "" or tenants is None or tenant in tenants)

    def require_right(self, verb: str) -> None:
        self.require(RIGHTS[verb])

    def require(self, role: Role) -> None:
        if role not in self.roles:
            raise Forbidden(
                f"This needs the {role} role, and {self.actor} has {', '.join(sorted(self.roles))}. "
                f"Make a token with `oncebox token create NAME --role {role}`."
            )

    def require_kind(self, kind: str) -> None:
        if not self.sees(kind):
            raise Forbidden(
                f"{self.actor} may use only {', '.join(self.kinds or ())}. "
                "Check the kind's name, or make a token that has it."
            )

    def require_every_kind(self) -> None:
        if self.kinds is not None:
            raise Forbidden(
                f"{self.actor} may use only {', '.join(self.kinds)}. Name one of those."
            )

    def narrow(self, kinds: list[str] | None) -> tuple[str, ...] | None:
        """The kinds to search: those asked for, else all that the caller sees."""
        for kind in kinds or ():
            self.require_kind(kind)
        return tuple(kinds) if kinds else self.kinds


_IS_LIVE = "revoked_at IS NULL AND coalesce(expires_at > clock_timestamp(), true)"


class Token(Struct, frozen=True):
    name: str
    roles: list[Role]
    kinds: list[str] | None
    tenants: list[str] | None
    status: str
    created_at: datetime
    created_by: str
    expires_at: datetime | None


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def list_tokens(tx: Transaction) -> list[Token]:
    return tx.objects(
        Token,
        f"""SELECT name, roles, kinds, tenants, created_at, created_by, expires_at,
                   CASE WHEN {_IS_LIVE} THEN 'active'
                        WHEN revoked_at < coalesce(expires_at, 'infinity') THEN 'revoked'
                        ELSE 'expired' END AS status
            FROM oncebox.token ORDER BY created_at""",
    )


def caller_of_token(tx: Transaction, token_digest: str) -> Caller | None:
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
    # A token that has expired gives its name up.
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
        digest=digest_of(secret),
        tenants=limited_to or None,
        name=name,
        roles=sorted({role.value for role in roles}),
        kinds=known or None,
        actor=actor,
        expires=expires_at,
    )
    if not created:
        raise InvalidInput(f"A token named {name} exists. Revoke it, or choose another name.")
    return secret


def revoke_token(tx: Transaction, name: str) -> None:
    guard_order(tx)
    sql = """UPDATE oncebox.token SET revoked_at = coalesce(revoked_at, clock_timestamp())
             WHERE name = :name RETURNING name"""
    if not tx.values(sql, name=checked_name("name", name)):
        raise NotFound(f"There is no token named {name}. `oncebox token list` shows them.")


_LIVE = "FROM oncebox.session WHERE digest = :digest AND expires_at > clock_timestamp()"


def begin_session(tx: Transaction, digest: str, who: str | Caller, seconds: float) -> None:
    """`who` is a token's digest, or a person."""
    person = who if isinstance(who, Caller) else None
    tx.values(
        """WITH expired AS (DELETE FROM oncebox.session WHERE expires_at < now())
           INSERT INTO oncebox.session VALUES (
               :digest, now() + make_interval(secs => :seconds), :token, :actor,
               CAST(:roles AS text[]), CAST(:limits AS jsonb))""",
        digest=digest,
        limits=person and dumps(person.limits),
        seconds=seconds,
        token=None if person else who,
        actor=person and person.actor,
        roles=person and sorted(role.value for role in person.roles),
    )


def end_session(tx: Transaction, digest: str) -> None:
    tx.values("DELETE FROM oncebox.session WHERE digest = :digest", digest=digest)


def caller_of_session(tx: Transaction, digest: str) -> Caller | None:
    if token_digest := tx.value(f"SELECT token_digest {_LIVE}", digest=digest):
        return caller_of_token(tx, token_digest)
    return tx.object(
        Caller, f"SELECT actor, roles, coalesce(limits, '{{}}') AS limits {_LIVE}", digest=digest
    )


class Grant(Struct, frozen=True):
    """None stands for every kind, or for every tenant and none."""

    kind: str | None
    tenant: str | None
    settles: bool


def grant(
    tx: Transaction,
    role: str,
    kinds: Sequence[str] = (),
    tenants: Sequence[str] = (),
    *,
    settles: bool = False,
) -> None:
    """With no kinds, the grant covers every kind, now and later. Likewise with no tenants."""
    tx.values("SELECT oncebox.admit(CAST(:role AS regrole))::text", role=_quoted_role(tx, role))
    known, limited_to = require_limits(tx, kinds, tenants)
    for kind, tenant in product(known or (None,), limited_to or (None,)):
        tx.values(
            """INSERT INTO oncebox.role_grant AS given VALUES (:role, :kind, :tenant, :settles)
               ON CONFLICT (role, coalesce(kind, ''), coalesce(tenant, ''))
               DO UPDATE SET settles = given.settles OR excluded.settles""",
            settles=settles,
            role=role,
            kind=kind,
            tenant=tenant,
        )


def revoke(
    tx: Transaction,
    role: str,
    kinds: Sequence[str] = (),
    tenants: Sequence[str] = (),
    *,
    only_settling: bool = False,
) -> None:
    """With no kinds and no tenants, every grant of the role goes."""
    if not grants_of(tx, role):  # A role that has been dropped may still have grants.
        _quoted_role(tx, role)
    known, limited_to = require_limits(tx, kinds, tenants)
    change = (
        "UPDATE oncebox.role_grant SET settles = false"
        if only_settling
        else "DELETE FROM oncebox.role_grant"
    )
    tx.values(
        f"""{change} WHERE role = :role
            AND (CAST(:kinds AS text[]) = '{{}}' OR kind = ANY (CAST(:kinds AS text[])))
            AND (CAST(:tenants AS text[]) = '{{}}' OR tenant = ANY (CAST(:tenants AS text[])))""",
        role=role,
        kinds=known,
        tenants=limited_to,
    )


def grants_of(tx: Transaction, role: str) -> list[Grant]:
    sql = "SELECT * FROM oncebox.role_grant WHERE role = :role ORDER BY tenant NULLS FIRST, kind"
    return tx.objects(Grant, sql, role=checked_name("role", role))


def roles_of_tenant(tx: Transaction, tenant: str) -> list[str]:
    sql = "SELECT DISTINCT role::text FROM oncebox.role_grant WHERE tenant = :tenant ORDER BY 1"
    return tx.values(sql, tenant=tenant)


def can_bypass(tx: Transaction, role: str) -> bool:
    """Whether the role can write to the outbox's tables by some other right."""
    return bool(
        tx.value(
            """SELECT bool_or(has_table_privilege(:role, oid, 'INSERT, UPDATE, DELETE'))
               FROM pg_class WHERE relnamespace = 'oncebox'::regnamespace AND relkind = 'r'""",
            role=role,
        )
    )


def _quoted_role(tx: Transaction, role: str) -> str:
    quoted: str | None = tx.value(
        "SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = :role",
        role=checked_name("role", role),
    )
    if quoted is None:
        raise NotFound(f"The database has no role {role}. Create it first, with CREATE ROLE.")
    return quoted


def lock_oauth_tokens(tx: Transaction, name: str, seconds: float) -> str | None:
    """Waits for any other process that is refreshing them, and returns them as it left them."""
    tx.allow(seconds)
    tx.values(
        "SELECT set_config('idle_in_transaction_session_timeout', :limit, true)",
        limit=f"{seconds:.0f}s",
    )
    return tx.maybe(str, "SELECT oncebox.keep_oauth_tokens(:name, NULL)", name=name)


def store_oauth_tokens(tx: Transaction, name: str, sealed: str) -> None:
    tx.values("SELECT oncebox.keep_oauth_tokens(:name, :sealed)", name=name, sealed=sealed)
