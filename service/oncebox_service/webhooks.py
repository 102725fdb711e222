"""Receive a provider's webhook: check its signature, and find the report in it."""

import base64
import hmac
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime

from msgspec import Struct
from prometheus_client import Counter
from pydantic import AwareDatetime, TypeAdapter, ValidationError
from starlette.datastructures import Headers

from oncebox.errors import InvalidPayload, NotFound, Unauthenticated, Unavailable
from oncebox.shared.jsontext import parse_input
from oncebox.shared.limits import storable
from oncebox.shared.outcomes import Hold
from oncebox.shared.recording import MAX_REASON_CHARACTERS, ProviderReport
from oncebox.shared.replies import cut, plain, without_client_secrets
from oncebox.shared.schemas import Shape
from oncebox.shared.secrets import label_of
from oncebox.shared.transactions import Transaction
from oncebox_core import catalog
from oncebox_core.catalog import ExpressionError, Scope
from oncebox_dispatcher.outbound import Resources, signature
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources import Connections, plain_reader
from oncebox_dispatcher.sources.base import NoAnswer
from oncebox_dispatcher.telemetry import log_outage

_IGNORED = Counter("oncebox_webhooks_ignored", "Signed events that no rule fits.", ["webhook"])


class Receiver:
    def __init__(
        self, name: str, webhook: catalog.StoredWebhook, resources: Resources, plain: list[str]
    ) -> None:
        self._name, self._webhook, self._plain = name, webhook, plain
        self._connections = None
        for own, section in webhook.connections.items():
            asker = plain_reader(f"webhook {name}", section, resources)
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
        if (stamp := catalog.newest_stamp(tx)) != self._stamp:
            try:
                plain = (document := catalog.newest_document(tx)).get("plain", [])
                self._by_name = {
                    own: Receiver(
                        own,
                        catalog.StoredWebhook.model_validate(definition),
                        self._resources,
                        plain,
                    )
                    for own, definition in catalog.webhook_definitions(document).items()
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


_TOLERANCE_SECONDS = 300


class Signed(Struct, frozen=True):
    """What a request's headers claim. Reading it needs neither the body nor a secret."""

    message_id: str
    timestamp: str
    signatures: list[str]

    @classmethod
    def read(cls, verify: catalog.Verification, headers: Headers) -> "Signed":
        if verify.hmac:
            if not (given := headers.get(verify.hmac.header, "").strip()):
                raise Unauthenticated(
                    f"The webhook is not signed. It needs the header {verify.hmac.header}."
                )
            return cls("", "", [re.sub(r"^(sha\d+|v\d)=", "", given)])
        if verify.stripe:
            parts = [part.strip() for part in headers.get("stripe-signature", "").split(",")]
            timestamp = next((part[2:] for part in parts if part.startswith("t=")), "")
            signed = cls("-", timestamp, [part for part in parts if part.startswith("v1=")])
            needed = "a Stripe-Signature header with t and v1"
        else:
            message_id, timestamp, listed = (
                headers.get(f"webhook-{name}") or headers.get(f"svix-{name}", "")
                for name in ("id", "timestamp", "signature")
            )
            signed = cls(message_id, timestamp, listed.split())
            needed = "the headers webhook-id, webhook-timestamp and webhook-signature"
        if not (signed.message_id and signed.signatures and re.fullmatch("[0-9]{1,12}", timestamp)):
            raise Unauthenticated(f"The webhook is not signed. It needs {needed}.")
        if abs(time.time() - int(timestamp)) > _TOLERANCE_SECONDS:
            raise Unauthenticated(
                "The signature's time is more than five minutes from now. Sign it afresh, and "
                "check both clocks."
            )
        return signed

    def require_genuine(self, verify: catalog.Verification, scope: Scope, body: bytes) -> None:
        right = [
            signature(each, scope, self.message_id, self.timestamp, body)
            for each in verify.standard_webhooks
        ]
        for each in verify.stripe:
            signed = f"{self.timestamp}.".encode() + body
            right.append("v1=" + hmac.digest(_key(each, scope), signed, "sha256").hex())
        if plain := verify.hmac:
            for digest in (
                hmac.digest(_key(each, scope), body, plain.algorithm) for each in plain.secret
            ):
                right += [digest.hex(), digest.hex().upper(), base64.b64encode(digest).decode()]
        if not any(
            hmac.compare_digest(a.encode(), b.encode()) for a in right for b in self.signatures
        ):
            raise NotGenuine()


def _key(secret: catalog.Template, scope: Scope) -> bytes:
    if not (key := secret.text(scope).encode()):
        raise Hold(f"{secret.source} is empty.")
    return key


class NotGenuine(Unauthenticated):
    def __init__(self) -> None:
        super().__init__(
            "The signature does not match. Check the secret and the address, and that no proxy "
            "changes the body."
        )


# Stripe, PayPal and Standard Webhooks say in these fields when an event happened.
_USUAL_TIME = catalog.Template(
    "{{ webhook.body.?created.or(webhook.body.?create_time).or(webhook.body.?timestamp).orValue('') }}"
)


def report_in(
    webhook: catalog.Webhook, body: bytes, tenant: str | None, secrets: Secrets
) -> ProviderReport | None:
    """The first rule that matches gives the report. With none, the event is of no interest."""
    parsed = plain(parse_input(body, "webhook's body"), storable)
    scope = Scope({"webhook": {"body": parsed}}, Shape({}, []), label_of)
    if (rule := next((each for each in webhook.rules if _fits(each, scope)), None)) is None:
        return None
    try:
        tenant = rule.tenant.text(scope) if rule.tenant else tenant
    except ExpressionError as error:
        raise InvalidPayload(
            secrets.scrub(f"The webhook's rules cannot read this body: {error}")
        ) from None

    def text(template: catalog.Template | None) -> str | None:
        with suppress(ExpressionError):  # A report that is left with no name at all is flagged.
            return secrets.scrub(template.text(scope)) if template else None
        return None

    result, reason = None, text(rule.reason)
    try:
        result = cut(
            without_client_secrets(plain(catalog.render(rule.result, scope), secrets.scrub))
        )[0]
    except ExpressionError as error:  # The outcome counts, even where its result cannot be made.
        reason = secrets.scrub(f"its result could not be made: {error}")
    reason = reason and reason[:MAX_REASON_CHARACTERS]
    at = _moment(text(rule.occurred_at or _USUAL_TIME))
    reference, key = text(rule.reference), text(rule.provider_key)
    return ProviderReport(rule.kind, reference, rule.then, result, key, reason, tenant, at)


def _fits(rule: catalog.WebhookRule, scope: Scope) -> bool:
    """A provider sends events of many shapes, and one that lacks what a rule reads is not that rule's."""
    try:
        return rule.when is None or rule.when.holds(scope)
    except ExpressionError:
        return False


def _moment(text: str | None) -> datetime | None:
    with suppress(ValidationError):
        return TypeAdapter(AwareDatetime).validate_python(text)
    return None
