"""The keys for providers that answer later."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.gate import Connection
from oncebox_core.catalog.model.sections import Condition, HeaderName, KindName, Section, Text, Tree
from oncebox_core.durations import Seconds

DEFAULT_DEADLINE_SECONDS = 3 * 86400.0


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


SigningSecrets = Annotated[list[Text], BeforeValidator(_as_list)]


class Acceptance(Section):
    reference: Text | None = None
    deadline: Seconds = DEFAULT_DEADLINE_SECONDS


class Hmac(Section):
    """A header holds an HMAC of the body, in hex or base64, perhaps after `sha256=` or the like."""

    secret: SigningSecrets = Field(min_length=1)
    header: HeaderName
    algorithm: Literal["sha1", "sha256", "sha512"] = "sha256"


class Verification(Section):
    """While a secret is being rotated, both are listed."""

    standard_webhooks: SigningSecrets = []
    stripe: SigningSecrets = []
    hmac: Hmac | None = None

    @property
    def secrets(self) -> list[Template]:
        return self.standard_webhooks + self.stripe + (self.hmac.secret if self.hmac else [])


class WebhookRule(Section):
    when: Condition | None = None
    kind: KindName
    reference: Text | None = None
    provider_key: Text | None = None
    tenant: Text | None = None
    then: Literal["done", "failed"]
    result: Tree = None
    reason: Text | None = None
    occurred_at: Text | None = None


class Webhook(Section):
    verify: Verification
    connection: str | None = None
    rules: list[WebhookRule] = Field(min_length=1)

    @property
    def is_tenants_own(self) -> bool:
        """Whether each tenant has a secret of its own, and so an address of its own."""
        return any(secret.expressions for secret in self.verify.secrets)


class StoredWebhook(Webhook):
    """A webhook with what it takes from the rest of its catalog."""

    connections: dict[str, Connection] = {}
