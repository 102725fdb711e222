"""Settings, from flags or else from ONCEBOX_ variables."""

from typing import Any, Literal

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from oncebox.durations import Seconds
from oncebox.errors import InvalidInput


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


def load_settings(**flags: Any) -> Settings:
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        detail = error.errors()[0]
        name = str(detail["loc"][0])
        raise InvalidInput(
            f"--{name.replace('_', '-')} or ONCEBOX_{name.upper()} is not valid. "
            f"{detail['msg'].removeprefix('Value error, ').rstrip('.')}."
        ) from None
