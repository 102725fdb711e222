"""Settings, from flags or else from ONCEBOX_ variables."""

import re
from typing import Annotated, Any, Literal

from pydantic import AnyHttpUrl, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from oncebox.errors import InvalidInput
from oncebox_core.durations import Seconds
from oncebox_core.store.access.callers import Role


def _group_roles(text: str) -> list[tuple[str, str]]:
    pairs = [pair.rpartition("=") for pair in text.split(",") if pair.strip()]
    if not all(group.strip() and role.strip() in list(Role) for group, _, role in pairs):
        raise ValueError(f"Write GROUP=ROLE,GROUP=ROLE, with roles among {', '.join(Role)}.")
    return [(group.strip(), role.strip()) for group, _, role in pairs]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="ONCEBOX_", env_ignore_empty=True, validate_default=False
    )

    database_url: str | None = Field(None, repr=False)
    redis_url: str | None = Field(None, repr=False)
    lease: Seconds = Field(30.0, ge=0.5, le=3600)
    host: str = "127.0.0.1"
    port: int = Field(8477, ge=0, le=65535)
    metrics_port: int | None = Field(None, ge=1, le=65535)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    public_url: AnyHttpUrl | None = None
    mcp_origins: str = ""
    session: Seconds = 8 * 3600.0
    oidc_issuer: AnyHttpUrl | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: str | None = Field(None, repr=False)
    oidc_roles: Annotated[list[tuple[str, Role]], NoDecode, BeforeValidator(_group_roles)] = []
    oidc_scope: str = "openid email profile"
    oidc_groups_claim: str = "groups"
    oidc_name_claim: str = "email"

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
