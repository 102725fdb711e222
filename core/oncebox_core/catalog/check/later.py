"""What `check` demands of kinds whose provider answers later, and of webhooks."""

from collections.abc import Iterator, Mapping

from oncebox.errors import suggest
from oncebox_core.catalog.check.expressions import record_of
from oncebox_core.catalog.check.senders import stored_credential
from oncebox_core.catalog.check.typecheck import expression_faults
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.kind import Kind, Outline
from oncebox_core.catalog.model.later import Webhook, WebhookRule
from oncebox_core.catalog.model.walking import walk
from oncebox_core.catalog.problems import Problem


def acceptance_problems(kind: Kind) -> Iterator[Problem]:
    sender = ("http",) if kind.http else ("mcp",) if kind.mcp else ()
    for place, rule in enumerate(() if kind.accepted else (kind.http or kind.mcp or kind).replies):
        if rule.then == "accepted":
            fault = (
                "The kind lacks `accepted`. Add it, with the provider's reference and a deadline."
            )
            yield Problem((*sender, "replies", place, "then"), fault)
    if kind.accepted and (kind.smtp or kind.sql):
        yield Problem(("accepted",), "A mail server or a table answers at once. Remove this.")
    if kind.lookup and kind.lookup.found is None and (kind.accepted or kind.lookup.failed):
        fault = "A request that is still pending would count as done. Add `found`, for one that has ended well."
        yield Problem(("lookup",), fault)


def webhook_problems(
    webhook: Webhook, kinds: Mapping[str, Kind], outline: Outline
) -> Iterator[Problem]:
    verify = webhook.verify
    if sum(map(bool, (verify.standard_webhooks, verify.stripe, verify.hmac))) != 1:
        yield Problem(("verify",), "This needs exactly one of: standard_webhooks, stripe, hmac.")
    if not all(secret.references or secret.expressions for secret in webhook.verify.secrets):
        yield stored_credential("verify")
    for place, found in walk(webhook):
        is_secret = place[0] == "verify"
        if isinstance(found, Template) and found.references and not is_secret:
            yield Problem(place, "This value is stored, so it cannot hold a ${...} reference.")
        available = frozenset({"connection"} if is_secret else {"webhook"})
        for each in found.expressions if isinstance(found, Template) else [found]:
            faults = expression_faults(each, _SHAPES, available, condition=each is found)
            yield from (Problem(place[:2] if is_secret else place, fault) for fault in faults)
    yield from _connection(webhook, kinds, outline)
    for at, rule in enumerate(webhook.rules):
        earlier = [each.when and each.when.source for each in webhook.rules[:at]]
        if None in earlier or (rule.when and rule.when.source in earlier):
            fault = (
                "An earlier rule takes every event that this one would. Tell them apart in `when`."
            )
            yield Problem(("rules", at), fault)
        if rule.kind not in outline.kinds:
            fault = f"There is no kind {rule.kind}. {suggest(rule.kind, outline.kinds)}"
            yield Problem(("rules", at, "kind"), fault)
        elif rule.kind in kinds:
            yield from (each.under("rules", at) for each in _rule(webhook, rule, kinds[rule.kind]))


_SHAPES = {"webhook": record_of(["body"])}


def _connection(webhook: Webhook, kinds: Mapping[str, Kind], outline: Outline) -> Iterator[Problem]:
    if not webhook.is_tenants_own:
        if webhook.connection:
            yield Problem(("connection",), "`verify` reads nothing from it. Remove this.")
        return
    names = {kinds[rule.kind].connection for rule in webhook.rules if rule.kind in kinds}
    name = webhook.connection or (names.pop() if len(names) == 1 else None)
    if name not in outline.connections:
        advice = suggest(name or "", outline.connections)
        yield Problem(
            ("connection",), f"Name the connection that has each tenant's secret. {advice}"
        )
        return
    read = {
        f for each in webhook.verify.secrets for e in each.expressions for f in e.connection_fields
    }
    for field in sorted(read & {*outline.connections[name].plain}):
        yield Problem(("verify",), f"{field} is a secret. Take it out of the `plain` of {name}.")


def _rule(webhook: Webhook, rule: WebhookRule, kind: Kind) -> Iterator[Problem]:
    if kind.accepted is None:
        yield Problem(("kind",), f"{rule.kind} takes no reports. Give it `accepted`.")
    if not (rule.reference or rule.provider_key):
        yield Problem((), "Say which effect it is about, with reference or provider_key.")
    if not kind.per_tenant:
        if rule.tenant or webhook.is_tenants_own:
            yield Problem(
                ("kind",), f"{rule.kind} is not per_tenant, so no tenant can report on it."
            )
    elif rule.tenant and webhook.is_tenants_own:
        fault = "With its own secret, one tenant could then settle another's effects. Remove this."
        yield Problem(("tenant",), fault)
    elif not (rule.tenant or webhook.is_tenants_own):
        fault = (
            f"{rule.kind} is per_tenant. Verify with each tenant's own {{{{ connection.FIELD }}}}, or "
            "add `tenant` if only you hold the secret."
        )
        yield Problem((), fault)
