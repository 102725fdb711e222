"""Settings, from flags or else from ONCEBOX_ variables."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AnyHttpUrl, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from oncebox.errors import InvalidInput
from oncebox.shared.tenants import checked_tenant
from oncebox_core.access import Role
from oncebox_core.approvals import SHORTEST_SECRET
from oncebox_core.times import Seconds

# Only a token can be a delegate or a reporter.
_PEOPLES_ROLES = [role for role in Role if role not in (Role.DELEGATE, Role.REPORTER)]


class GroupRole(NamedTuple):
    """With the tenant `*`, the group has a `*` too, and what stands there names the tenant."""

    group: str
    role: Role
    tenant: str | None

    def given_to(self, group: object) -> tuple[Role, str | None] | None:
        if self.tenant != "*":
            return (self.role, self.tenant) if group == self.group else None
        if named := re.fullmatch("(.+)".join(map(re.escape, self.group.split("*"))), str(group)):
            with suppress(InvalidInput):
                return self.role, checked_tenant(named[1])
        return None


def _group_roles(text: str) -> list[GroupRole]:
    found = []
    for pair in filter(str.strip, text.split(",")):
        group, _, given = map(str.strip, pair.rpartition("="))
        role, colon, tenant = map(str.strip, given.partition(":"))
        if not group or role not in _PEOPLES_ROLES or (tenant == "*" and group.count("*") != 1):
            raise ValueError(
                f"Write GROUP=ROLE,GROUP=ROLE, with roles among {', '.join(_PEOPLES_ROLES)}. "
                "For one tenant write GROUP=ROLE:TENANT, and for each its own customer-*=ROLE:*."
            )
        if colon and tenant != "*":
            checked_tenant(tenant)
        found.append(GroupRole(group, Role(role), tenant or None))
    return found


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="ONCEBOX_", env_ignore_empty=True, validate_default=False
    )

    database_url: str | None = Field(None, repr=False)
    redis_url: str | None = Field(None, repr=False)
    lease: Seconds = Field(30.0, ge=0.5, le=3600)
    on_rewind: Literal["hold", "continue"] = "hold"
    state_dir: Path | None = None
    host: str = "127.0.0.1"
    port: int = Field(8477, ge=0, le=65535)
    metrics_port: int | None = Field(None, ge=1, le=65535)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    public_url: AnyHttpUrl | None = None
    link_secret: str | None = Field(None, repr=False, min_length=SHORTEST_SECRET)
    mcp_origins: str = ""
    session: Seconds = 8 * 3600.0
    oidc_issuer: AnyHttpUrl | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: str | None = Field(None, repr=False)
    oidc_roles: Annotated[list[GroupRole], NoDecode, BeforeValidator(_group_roles)] = []
    oidc_scope: str = "openid email profile"
    oidc_groups_claim: str = "groups"
    oidc_name_claim: str = "email"

    @property
    def root(self) -> str:
        """The path under which a proxy serves us, or an empty string."""
        return (self.public_url.path or "").rstrip("/") if self.public_url else ""

    @property
    def state_folder(self) -> Path:
        usual = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        return self.state_dir or Path(usual, "oncebox")

    def allowed_origins(self) -> list[str]:
        own = re.findall(r"^\w+://[^/]+", str(self.public_url or ""))
        return [*own, *self.mcp_origins.replace(",", " ").split()]

    def require_whole_oidc(self) -> None:
        needed = ("oidc_issuer", "oidc_client_id", "oidc_client_secret", "oidc_roles", "public_url")
        missing = [f"ONCEBOX_{name.upper()}" for name in needed if not getattr(self, name)]
        if missing and any(getattr(self, name) for name in needed[:-1]):
            raise InvalidInput(
                f"OpenID Connect is only partly set up. Set {', '.join(missing)} too."
            )


def load_settings(**flags: Any) -> Settings:
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        detail = error.errors()[0]
        name = str(detail["loc"][0])
        flag = f"--{name.replace('_', '-')} or " if name in flags else ""
        raise InvalidInput(
            f"{flag}ONCEBOX_{name.upper()} is not valid. "
            f"{detail['msg'].removeprefix('Value error, ').rstrip('.')}."
        ) from None
