"""Who may do what through the API, MCP and the console."""

from dataclasses import dataclass
from enum import StrEnum

from oncebox.errors import Forbidden


class Role(StrEnum):
    """Every role may read."""

    AGENT = "agent"
    APPROVER = "approver"
    OPERATOR = "operator"
    VIEWER = "viewer"


RIGHTS = {
    **dict.fromkeys(("approve", "reject"), Role.APPROVER),
    **dict.fromkeys(("retry", "cancel", "resolve", "undo", "pause", "resume"), Role.OPERATOR),
}


@dataclass(frozen=True, slots=True)
class Caller:
    """`kinds` is None for a caller who may use every kind."""

    actor: str
    roles: frozenset[Role]
    kinds: tuple[str, ...] | None = None

    def sees(self, kind: str) -> bool:
        return self.kinds is None or kind in self.kinds

    def may(self, verb: str) -> bool:
        return RIGHTS[verb] in self.roles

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

    def narrow(self, kinds: list[str] | None) -> tuple[str, ...] | None:
        """The kinds to search: those asked for, else all that the caller sees."""
        for kind in kinds or ():
            self.require_kind(kind)
        return tuple(kinds) if kinds else self.kinds
