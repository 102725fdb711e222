"""The newest catalog's webhooks, each with the way to its secrets."""

from collections.abc import Awaitable, Callable

from prometheus_client import Counter
from pydantic import ValidationError
from starlette.datastructures import Headers

from oncebox._postgres.settling import ProviderReport
from oncebox._postgres.transactions import Transaction
from oncebox._shapes import Shape
from oncebox.errors import NotFound, Unavailable
from oncebox_core.catalog.definitions import webhook_definitions
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.later import StoredWebhook
from oncebox_core.store import catalogs
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources import plain_asker
from oncebox_dispatcher.sources.base import NoAnswer
from oncebox_dispatcher.sources.connections import Connections
from oncebox_dispatcher.telemetry.logs import log_outage
from oncebox_service.webhooks.rules import report_in
from oncebox_service.webhooks.signatures import NotGenuine, Signed

_IGNORED = Counter("oncebox_webhooks_ignored", "Signed events that no rule fits.", ["webhook"])


class Receiver:
    def __init__(
        self, name: str, webhook: StoredWebhook, resources: Resources, plain: list[str]
    ) -> None:
        self._name, self._webhook, self._plain = name, webhook, plain
        self._connections = None
        for own, section in webhook.connections.items():
            asker = plain_asker(f"webhook {name}", section, resources)
            self._connections = Connections(own, section, asker, _secrets_for_a_connection)

    async def read(
        self, headers: Headers, body: Callable[[], Awaitable[bytes]], tenant: str | None
    ) -> ProviderReport | None:
        """Nothing of the body is parsed until its signature has been checked."""
        verify, address = self._webhook.verify, f"/v1/webhooks/{self._name}"
        if (tenant is None) == (self._connections is not None):
            raise NotFound(f"This webhook's address is {address}{'' if tenant else '/TENANT'}.")
        signed, content, secrets = Signed.read(verify, headers), await body(), Secrets(self._plain)
        if self._connections and tenant:
            if isinstance(account := await self._connections.get(tenant), NoAnswer):
                # A stranger must not learn which tenants there are. Providers repeat after any refusal.
                log_outage("webhook", Exception(account.reason), "connection")
                raise NotGenuine()
            secrets = secrets.for_tenant(tenant, account)
        try:
            signed.require_genuine(
                verify, Scope(secrets.variables, Shape({}, []), secrets.reveal), content
            )
        except (Hold, ExpressionError) as error:
            log_outage("webhook", Exception(secrets.scrub(str(error))), "secret")
            raise Unavailable(
                f"The secret of the webhook {self._name} is not set, or not valid. Give it to `oncebox serve`."
            ) from None
        secrets.hide_environment()
        if (report := report_in(self._webhook, content, tenant, secrets)) is None:
            _IGNORED.labels(self._name).inc()
        return report


def _secrets_for_a_connection() -> Secrets:
    secrets = Secrets()
    secrets.hide_environment()
    return secrets


class Receivers:
    def __init__(self, database_url: str) -> None:
        self._resources = Resources(database_url)
        self._stamp: str | None = None
        self._by_name: dict[str, Receiver] = {}

    def named(self, tx: Transaction, name: str) -> Receiver:
        if (stamp := catalogs.newest_stamp(tx)) != self._stamp:
            try:
                plain = (document := catalogs.newest_document(tx)).get("plain", [])
                self._by_name = {
                    own: Receiver(
                        own, StoredWebhook.model_validate(definition), self._resources, plain
                    )
                    for own, definition in webhook_definitions(document).items()
                }
            except ValidationError:
                raise Unavailable(
                    "The catalog's webhooks need a newer Oncebox. Upgrade it."
                ) from None
            self._stamp = stamp
        if name not in self._by_name:
            raise NotFound(
                "The catalog has no webhook of that name. Check the address, and `oncebox apply`."
            )
        return self._by_name[name]

    async def close(self) -> None:
        await self._resources.close()
