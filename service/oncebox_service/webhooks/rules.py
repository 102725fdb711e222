"""What a webhook's rules make of its body."""

from contextlib import suppress

from oncebox._jsontext import parse_input
from oncebox._limits import storable
from oncebox._postgres.settling import MAX_REASON_CHARACTERS, ProviderReport
from oncebox._shapes import Shape
from oncebox.errors import InvalidPayload
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template, render
from oncebox_core.catalog.model.later import Webhook
from oncebox_core.operations.scopes import unexpanded
from oncebox_dispatcher.outbound.replies import cut, plain
from oncebox_dispatcher.secrets import Secrets


def report_in(
    webhook: Webhook, body: bytes, tenant: str | None, secrets: Secrets
) -> ProviderReport | None:
    """The first rule that matches gives the report. With none, the event is of no interest."""
    parsed = plain(parse_input(body, "webhook's body"), storable)
    scope = Scope({"webhook": {"body": parsed}}, Shape({}, []), unexpanded)
    try:
        rule = next(
            (each for each in webhook.rules if each.when is None or each.when.holds(scope)), None
        )
        if rule is None:
            return None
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
        result = cut(plain(render(rule.result, scope), secrets.scrub))[0]
    except ExpressionError as error:  # The outcome counts, even where its result cannot be made.
        reason = secrets.scrub(f"its result could not be made: {error}")
    reason = reason and reason[:MAX_REASON_CHARACTERS]
    return ProviderReport(
        rule.kind, text(rule.reference), rule.then, result, text(rule.provider_key), reason, tenant
    )
