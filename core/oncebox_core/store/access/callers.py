"""Who may do what through the API, MCP and the console."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from oncebox._tenants import checked_tenant, forbidden_tenant
from oncebox.errors import Forbidden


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
        """A block that was given the kind by name lists it in its run."""
        self.require_kind(kind)
        if kind in self.follow_up_kinds and kind not in ((run or {}).get("kinds") or ()):
            raise Forbidden(
                f"Oncebox itself records {kind}, after other effects. If {self.actor} may too, "
                f"make its token with --kind {kind}."
            )

    @property
    def tenants(self) -> tuple[str, ...] | None:
        """Whom it may read of. None is everyone, and what has no tenant."""
        if self.roles - self.limits.keys():
            return None
        return tuple(sorted({tenant for each in self.limits.values() for tenant in each}))

    def tenants_for(self, asked: str | None, verb: str | None = None) -> tuple[str, ...] | None:
        """What one request is confined to. It may name a tenant, and may exercise a right."""
        allowed = self.limits.get(RIGHTS[verb]) if verb and self.may(verb) else self.tenants
        if (tenant := checked_tenant(asked)) is None:
            return allowed
        if allowed is not None and tenant not in allowed:
            raise forbidden_tenant(tenant, allowed)
        return (tenant,)

    def sees(self, kind: str) -> bool:
        return self.kinds is None or kind in self.kinds

    def may(self, verb: str, tenant: str | None = "") -> bool:
        """None asks about what has no tenant, and an empty tenant about any at all."""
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
