"""What `check` and `apply` demand of a kind, beyond the form of its values.

Dispatchers do not run these rules, so a stricter release still reads every stored catalog.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from oncebox.errors import suggest
from oncebox_core.catalog import check_expressions, check_senders, sections
from oncebox_core.catalog.document import (
    ONE_SCHEMA,
    SCHEMA_LIST,
    SCHEMA_MAP,
    Place,
    Problem,
    subschemas,
    under,
)
from oncebox_core.catalog.expressions import Template
from oncebox_core.catalog.kind import Kind, Outline
from oncebox_core.catalog.sections import Asking, Connection, Source, Webhook, WebhookRule


def review(kind: Kind) -> Iterator[Problem]:
    yield from under(unknown_keywords(kind.payload.document), "schema")
    yield from _field_lists(kind)
    yield from check_senders.sender_problems(kind)
    yield from gate_problems(kind)
    yield from acceptance_problems(kind)
    yield from _repeat(kind)
    yield from _similar(kind)
    yield from check_expressions.expression_problems(kind)
    yield from check_expressions.unexpanded(kind)
    if kind.replies and kind.sender:
        yield Problem(("replies",), "This is for a function. Put it under the kind's http or mcp.")
    if kind.retry.first > kind.retry.max:
        yield Problem(("retry", "first"), "This is longer than retry.max. Raise that too.")


def _field_lists(kind: Kind) -> Iterator[Problem]:
    shape = kind.payload.shape
    nested = {name for name, field in shape.fields.items() if field.types & {"object", "array"}}
    for key in ("bound", "may_differ", "one_per"):
        for index, name in enumerate(getattr(kind, key)):
            if name not in shape.fields and (shape.names_every_field or key == "bound"):
                fault = f"The schema has no field {name}. {suggest(name, shape.fields)}"
            elif key == "one_per" and name in kind.may_differ:
                fault = f"{name} is part of the key, so it cannot also be in may_differ."
            elif key == "one_per" and name in nested:
                fault = (
                    f"{name} becomes part of the key, so it must be a string, number or boolean."
                )
            else:
                continue
            yield Problem((key, index), fault)


def _similar(kind: Kind) -> Iterator[Problem]:
    if kind.similar is None:
        return
    shape = kind.payload.shape
    for index, name in enumerate(kind.similar.same):
        if name not in shape.fields and shape.names_every_field:
            fault = f"The schema has no field {name}. {suggest(name, shape.fields)}"
            yield Problem(("similar", "same", index), fault)
    if kind.keep_for and kind.keep_for < kind.similar.within:
        fault = "This is shorter than similar.within, so a twin would be erased too soon. Raise it."
        yield Problem(("keep_for",), fault)


def _repeat(kind: Kind) -> Iterator[Problem]:
    keyed = kind.keyed
    if keyed is None:
        if kind.smtp and not kind.at_most_once:
            yield Problem(
                ("repeat",), "A mail that is sent twice arrives twice. Write at_most_once."
            )
        return
    carriers = [key for key in ("key_header", "key_field") if getattr(keyed, key)]
    if kind.sql:
        yield Problem(("repeat",), "A sql effect needs no provider key. Write upsert.")
    elif (kind.python or kind.function) and carriers:
        yield Problem(("repeat", carriers[0]), "The function is handed the key. Remove this.")
    elif kind.smtp and carriers != ["key_header"]:
        yield Problem(("repeat",), "Name the mail header that carries the key, in key_header.")
    elif kind.http and len(carriers) != 1:
        yield Problem(("repeat",), "Say where the key goes, with key_header or key_field.")
    if sender := kind.http or kind.smtp:
        for name in sender.headers:
            if name.lower() == (keyed.key_header or "").lower():
                place = ("http" if kind.http else "smtp", "headers", name)
                yield Problem(place, "repeat sets this header. Remove it, or set repeat.key_value.")
    if keyed.remembered_for <= kind.timeout:
        message = (
            "This is no longer than the timeout, so no repeat would ever start. Write at_most_once."
        )
        yield Problem(("repeat", "remembered_for"), message)
    if keyed.key_value:
        yield from under(_key_value(keyed.key_value, kind), "repeat", "key_value")


def _key_value(template: Template, kind: Kind) -> Iterator[Problem]:
    used = {name for expression in template.expressions for name in expression.roots}
    if "key" not in used:
        yield Problem(
            (), "Two effects could share a provider key, and one be lost. Include {{ key }}."
        )
    if "generation" not in used and kind.may_correct:
        message = "With may_correct, a correction would get the stored refusal again. Include {{ generation }}."
        yield Problem((), message)


SQL_PARAMETER = re.compile(r"""'[^']*'|"[^"]*"|--.*|(?<![:\w]):([A-Za-z_]\w*)""")
_ONLY_FOR_REVIEW = {"approvals", "approvers", "approvers_from", "ask", "delegates"}
DEFAULT_NOTIFICATION_FIELDS = ("effect_id", "kind", "key", "state", "reason", "result")


def gate_problems(kind: Kind) -> Iterator[Problem]:
    for name, source in kind.facts.items():
        yield from under(source_problems(source), "facts", name)
    if kind.lookup:
        yield from under(source_problems(kind.lookup), "lookup")
    if kind.lookup and kind.lookup.http and kind.lookup.found is None:
        message = "Without `found`, any answer that is not empty counts as the effect. Add it."
        yield Problem(("lookup",), message)
    for key in ("policy", "budgets"):
        names = [entry.name for entry in getattr(kind, key) or []]
        for place, name in enumerate(names):
            if name in names[:place]:
                yield Problem((key, place, "name"), f"{name} is used twice. Rename one.")
    for place, rule in enumerate(kind.policy or []):
        if rule.when is None and rule is not (kind.policy or [])[-1]:
            yield Problem(("policy", place), "Without `when` it always matches, so put it last.")
        if rule.then != "review" and rule.model_fields_set & _ONLY_FOR_REVIEW:
            yield Problem(("policy", place, "then"), "Only a review has approvers. Write review.")
        if rule.approvers and rule.approvers_from:
            yield Problem(("policy", place, "approvers_from"), "Keep this or approvers, not both.")
        for key in ("ask", "delegates"):
            if getattr(rule, key) and not (rule.approvers or rule.approvers_from):
                fault = "This is only for approvers whom the rule names. Add approvers."
                yield Problem(("policy", place, key), fault)
        if rule.approvers and len(set(map(sections.person, rule.approvers))) < rule.approvals:
            yield Problem(("policy", place, "approvers"), "Name as many as must approve, or more.")


def source_problems(source: Source) -> Iterator[Problem]:
    if sum(way is not None for way in (source.sql, source.http, source.mcp, source.python)) != 1:
        yield Problem((), "This needs exactly one of: sql, http, mcp, python.")
    for key in source.model_fields_set & {"database", "many"} if source.sql is None else ():
        yield Problem((key,), "This goes with sql. Remove it.")
    if source.http:
        yield from under(check_senders.endpoint_problems(source.http), "http")
        if source.params:
            yield Problem(("params",), "An http request takes its values in url and query.")
    if source.mcp and source.params:
        yield Problem(("params",), "A tool takes its values in mcp.arguments.")
    if source.database:
        yield from check_senders.host_problems(("database",), source.database)
    if source.sql is not None:
        params = source.params or {}
        if "{{" in source.sql or "${" in source.sql:
            yield Problem(("sql",), "SQL is never a template. Write :name, and give it in params.")
        for name in sorted(set(filter(None, SQL_PARAMETER.findall(source.sql))) - params.keys()):
            yield Problem(("sql",), f"params has no {name}. {suggest(name, params)}")


def catalog_problems(kinds: Mapping[str, Kind], names: Iterable[str]) -> Iterator[Problem]:
    """What only the kinds together can get wrong. `names` includes kinds that did not parse."""
    budgets: dict[str, tuple[str, Any]] = {}
    for name, kind in kinds.items():
        for place, budget in enumerate(kind.budgets):
            limit = budget.limit if isinstance(budget.limit, float) else budget.limit.source
            terms = (limit, budget.period, budget.per is None, budget.amount is None)
            first, first_terms = budgets.setdefault(budget.name, (name, terms))
            if terms != first_terms:
                fault = f"{first} shares this budget, on other terms. Make them the same."
                yield Problem((name, "budgets", place), fault)
        for place, notification in enumerate(kind.notify):
            found = record_problems(notification.kind, notification.payload, kinds, names)
            yield from under(found, name, "notify", place)
        for place, asking in kind.askings.items():
            found = _asking_problems(asking, kinds, names)
            yield from under(found, name, "policy", place, "ask")
        if kind.undo:
            found = record_problems(kind.undo.kind, kind.undo.payload, kinds, names)
            yield from under(found, name, "undo")
        for place, earlier in enumerate(kind.after):
            if earlier not in names:
                yield Problem(
                    (name, "after", place), f"There is no kind {earlier}. {suggest(earlier, names)}"
                )
    yield from _shared_provider_keys(kinds)
    yield from cycles("after", {name: kind.after for name, kind in kinds.items()})
    notified = {
        name: [each.kind for each in kind.notify] + [each.kind for each in kind.askings.values()]
        for name, kind in kinds.items()
    }
    yield from cycles("notify", notified)


def _shared_provider_keys(kinds: Mapping[str, Kind]) -> Iterator[Problem]:
    first: dict[tuple[str, str], str] = {}
    for name, kind in kinds.items():
        key = kind.keyed and kind.keyed.key_value
        if key and not any("kind" in each.roots for each in key.expressions):
            provider = re.split(r"(?<![:/])/", kind.http.url.source)[0] if kind.http else ""
            if (other := first.setdefault((provider, key.source), name)) != name:
                fault = f"{other} would send the same provider key. Include {{{{ kind }}}}."
                yield Problem((name, "repeat", "key_value"), fault)


def _asking_problems(
    asking: Asking, kinds: Mapping[str, Kind], names: Iterable[str]
) -> Iterator[Problem]:
    yield from record_problems(asking.kind, asking.payload, kinds, names)
    if asking.payload is None:
        yield Problem(("payload",), "This must be a mapping.")
    if asking.kind in kinds and kinds[asking.kind].sql:
        yield Problem(("kind",), f"{asking.kind} would store each link in a table. Use another.")
    for place, found in sections.walk(asking.payload):
        expressions = found.expressions if isinstance(found, Template) else []
        if any("link" in each.roots and each.source != "link" for each in expressions):
            fault = "The link is filled in only when sending. Write {{ link }} alone, with text around it."
            yield Problem(("payload", *place), fault)


def record_problems(
    target: str, payload: Any, kinds: Mapping[str, Kind], names: Iterable[str]
) -> Iterator[Problem]:
    """Checks a section that records an effect of another kind."""
    if target not in names:
        yield Problem(("kind",), f"There is no kind {target}. {suggest(target, names)}")
    if target in kinds and kinds[target].in_place:
        yield Problem(("kind",), f"{target} has no sender, so nobody would run this. Give it one.")
    if target in kinds and kinds[target].after:
        fault = f"{target} has `after`, and would wait for ever: this records it as an event of its own."
        yield Problem(("kind",), fault)
    if not (payload is None or isinstance(payload, dict) or getattr(payload, "only", None)):
        yield Problem(("payload",), "This must be a mapping.")
    elif target in kinds and (payload is None or isinstance(payload, dict)):
        shape = kinds[target].payload.shape
        given = set(DEFAULT_NOTIFICATION_FIELDS if payload is None else payload)
        for field in sorted(shape.required - given):
            yield Problem(("payload",), f"{target} requires {field}. Give it in payload.")
        if shape.names_every_field:
            for field in sorted(given - shape.fields.keys() - shape.required):
                fault = f"{target} has no field {field}. {suggest(field, shape.fields)}"
                yield Problem(("payload", field), fault)


def cycles(key: str, leads_to: Mapping[str, list[str]]) -> Iterator[Problem]:
    try:
        TopologicalSorter(leads_to).prepare()
    except CycleError as error:
        loop = error.args[1][::-1]
        yield Problem((loop[0], key), f"This goes in a circle: {' -> '.join(loop)}. Break it.")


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
        yield check_senders.stored_credential("verify")
    for place, found in sections.walk(webhook):
        is_secret = place[0] == "verify"
        if isinstance(found, Template) and found.references and not is_secret:
            yield Problem(place, "This value is stored, so it cannot hold a ${...} reference.")
        available = frozenset({"connection"} if is_secret else {"webhook"})
        for each in found.expressions if isinstance(found, Template) else [found]:
            faults = check_expressions.expression_faults(
                each, _SHAPES, available, condition=each is found
            )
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
            yield from under(_rule(webhook, rule, kinds[rule.kind]), "rules", at)


_SHAPES = {"webhook": check_expressions.record_of(["body"])}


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


_PLAIN = """$anchor $comment $dynamicAnchor $dynamicRef $id $ref $schema const contentEncoding
    contentMediaType default dependencies dependentRequired deprecated description discriminator
    enum example examples exclusiveMaximum exclusiveMinimum format maxContains maxItems maxLength
    maxProperties maximum minContains minItems minLength minProperties minimum multipleOf pattern
    readOnly required title type uniqueItems writeOnly""".split()  # noqa: SIM905
_KEYWORDS = ONE_SCHEMA + SCHEMA_LIST + SCHEMA_MAP + _PLAIN


def is_keyword(name: str) -> bool:
    return name in _KEYWORDS or name.startswith("x-")


def unknown_keywords(document: dict[str, Any]) -> Iterator[Problem]:
    for place, schema in subschemas(document):
        for keyword in schema:
            if not is_keyword(keyword):
                fault = f"Unknown schema keyword. {suggest(keyword, _KEYWORDS)}"
                yield Problem((*place, keyword), fault)
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            fields = schema.get("properties", {})
            for index, name in enumerate(schema.get("required", [])):
                if name not in fields:
                    fault = (
                        f"No payload could fit: {name} is not a property. {suggest(name, fields)}"
                    )
                    yield Problem((*place, "required", index), fault)


_URLS = ("url", "token_url", "database")


def connection_problems(connection: Connection) -> Iterator[Problem]:
    for key in connection.model_fields_set & {"mcp", "many"}:
        yield Problem((key,), "A connection is one row, read by sql, http or python. Remove this.")
    for field in sorted({*connection.plain} & {*connection.secret}):
        yield Problem(("plain",), f"{field} is in `secret` too. Keep one.")
    yield from source_problems(connection)
    asked = []
    for place, found in sections.walk(connection):
        assert isinstance(found, Template)
        available = frozenset({"tenant", "answer"} if place[0] == "result" else {"tenant"})
        asked += [] if place[0] == "result" else found.expressions
        for each in found.expressions:
            faults = check_expressions.expression_faults(each, {}, available, condition=False)
            yield from (Problem(place, fault) for fault in faults)
    is_told = connection.python and connection.params is None
    if not (is_told or any("tenant" in each.roots for each in asked)):
        yield Problem((), "Every tenant would get the same account. Ask by {{ tenant }}.")


def tenant_problems(kind: Kind, outline: Outline) -> Iterator[Problem]:
    servers = {
        (*at, "server"): outline.mcp_servers[call.server]
        for at, call in kind.mcp_calls.items()
        if call.server in outline.mcp_servers
    }
    for place, server in servers.items():
        if "connection" in server.roots and not kind.connection:
            yield Problem(place, "This server reads a connection. Give the kind one.")
        elif server.roots and not kind.per_tenant:
            yield Problem(place, "This server reads the tenant. Write `per_tenant: true`.")
    if kind.connection is None:
        return
    if not kind.per_tenant:
        yield Problem(("connection",), "A connection is a tenant's. Write `per_tenant: true`.")
    if kind.connection not in outline.connections:
        advice = suggest(kind.connection, outline.connections)
        yield Problem(
            ("connection",), f"The top-level `connections` has no {kind.connection}. {advice}"
        )
        return
    urls = [(at, found) for at, found in sections.walk(kind) if _is_a_url(at)]
    urls += [
        (at, found)
        for at, each in servers.items()
        for own, found in sections.walk(each)
        if _is_a_url(own)
    ]
    for place, url in () if outline.connections[kind.connection].hosts else urls:
        if isinstance(url, Template) and any(check_senders.choosers_of_host(url)):
            advice = "List those that it may choose, in its `hosts`."
            yield Problem(place, f"{kind.connection} chooses this host. {advice}")


def _is_a_url(place: Place) -> bool:
    users_own = {"json", "form", "query", "params", "arguments", "columns", "headers", "env"}
    return place[-1] in _URLS and not users_own & {*place}


def mixed_problems(kinds: Mapping[str, Kind]) -> Iterator[Problem]:
    """An effect hands its tenant on to what follows from it, so both must have one, or neither."""
    for name, kind in kinds.items():
        for place, other in kind.linked_kinds.items():
            if other in kinds and kinds[other].per_tenant != kind.per_tenant:
                has, lacks = (name, other) if kind.per_tenant else (other, name)
                fault = f"{has} is per_tenant, and {lacks} is not. Make both so, or neither."
                yield Problem((name, *place), fault)
