"""What a webhook's rules make of its body."""

from contextlib import suppress
from datetime import datetime

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from oncebox._jsontext import parse_input
from oncebox._limits import storable
from oncebox._postgres.settling import MAX_REASON_CHARACTERS, ProviderReport
from oncebox._shapes import Shape
from oncebox.errors import InvalidPayload
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template, render
from oncebox_core.catalog.model.later import Webhook, WebhookRule
from oncebox_core.operations.scopes import unexpanded
from oncebox_dispatcher.outbound.replies import cut, plain, without_client_secrets
from oncebox_dispatcher.secrets import Secrets

# Stripe, PayPal and Standard Webhooks say in these fields when an event happened.
_USUAL_TIME = Template(
    "{{ webhook.body.?created.or(webhook.body.?create_time).or(webhook.body.?timestamp).orValue('') }}"
)


def report_in(
    webhook: Webhook, body: bytes, tenant: str | None, secrets: Secrets
) -> ProviderReport | None:
    """The first rule that matches gives the report. With none, the event is of no interest."""
    parsed = plain(parse_input(body, "webhook's body"), storable)
    scope = Scope({"webhook": {"body": parsed}}, Shape({}, []), unexpanded)
    if (rule := next((each for each in webhook.rules if _fits(each, scope)), None)) is None:
        return None
    try:
        tenant = rule.tenant.text(scope) if rule.tenant else tenant
    except ExpressionError as error:
        raise InvalidPayload(
            secrets.scrub(f"The webhook's rules cannot read this body: {error}")
        ) from None

    def text(template: Template | None) -> str | None:
        with suppress(ExpressionError):  # A report that is left with no name at all is flagged.
            return secrets.scrub(template.text(scope)) if template else None
        return None

    result, reason = None, text(rule.reason)
    try:
        result = cut(without_client_secrets(plain(render(rule.result, scope), secrets.scrub)))[0]
    except ExpressionError as error:  # The outcome counts, even where its result cannot be made.
        reason = secrets.scrub(f"its result could not be made: {error}")
    reason = reason and reason[:MAX_REASON_CHARACTERS]
    at = _moment(text(rule.occurred_at or _USUAL_TIME))
    reference, key = text(rule.reference), text(rule.provider_key)
    return ProviderReport(rule.kind, reference, rule.then, result, key, reason, tenant, at)


def _fits(rule: WebhookRule, scope: Scope) -> bool:
    """A provider sends events of many shapes, and one that lacks what a rule reads is not that rule's."""
    try:
        return rule.when is None or rule.when.holds(scope)
    except ExpressionError:
        return False


def _moment(text: str | None) -> datetime | None:
    with suppress(ValidationError):
        return TypeAdapter(AwareDatetime).validate_python(text)
    return None
