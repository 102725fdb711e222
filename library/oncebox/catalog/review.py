"""What `check` and `apply` demand of a kind beyond the form of its values.

Dispatchers do not run these rules, so a stricter release still reads every stored catalog.
"""

import re
from collections.abc import Iterator
from typing import Any

from oncebox.catalog.expressions import VARIABLES, Expression
from oncebox.catalog.model import SENDERS, Http, Kind, Section, Smtp
from oncebox.catalog.problems import Place, Problem
from oncebox.catalog.schema import Shape
from oncebox.catalog.schema_keywords import unknown_keywords
from oncebox.catalog.templates import Template
from oncebox.catalog.typecheck import expression_faults, uses
from oncebox.errors import suggest

_CREDENTIAL_HEADER = re.compile(r"authorization|cookie|api-?key|token|secret", re.IGNORECASE)
_MESSAGE_HEADERS = re.compile(
    r"from|to|b?cc|reply-to|subject|date|message-id|mime-version|content-.*", re.IGNORECASE
)
_RUN_FIELDS = ("id", "step", "workflow", "tools_used", "recommendations", "cost", "traceparent")
_REPLY_FIELDS = ("status", "headers", "body")


def review(kind: Kind) -> Iterator[Problem]:
    yield from (problem.under("schema") for problem in unknown_keywords(kind.payload.document))
    yield from _field_lists(kind)
    yield from _sender(kind)
    yield from _repeat(kind)
    yield from _expressions(kind)
    if kind.retry.first > kind.retry.max:
        yield Problem(("retry", "first"), "This is longer than retry.max. Raise that too.")


def _field_lists(kind: Kind) -> Iterator[Problem]:
    shape = kind.payload.shape
    for key in ("bound", "may_differ", "one_per"):
        for index, name in enumerate(getattr(kind, key)):
            if name not in shape.fields and (shape.names_every_field or key == "bound"):
                fault = f"The schema has no field {name}. {suggest(name, shape.fields)}"
            elif key == "one_per" and name in kind.may_differ:
                fault = f"{name} is part of the key, so it cannot also be in may_differ."
            elif (
                key == "one_per"
                and name in shape.fields
                and (shape.fields[name].types & {"object", "array"})
            ):
                fault = (
                    f"{name} becomes part of the key, so it must be a string, number or boolean."
                )
            else:
                continue
            yield Problem((key, index), fault)


def _sender(kind: Kind) -> Iterator[Problem]:
    given = [name for name in SENDERS if getattr(kind, name) is not None]
    if len(given) != 1:
        yield Problem(tuple(given[1:2]), f"A kind needs exactly one of: {', '.join(SENDERS)}.")
    if kind.http:
        yield from (problem.under("http") for problem in http_problems(kind.http))
    if kind.smtp:
        yield from (problem.under("smtp") for problem in _smtp(kind.smtp))
    if kind.sql and kind.sql.key_column in kind.sql.columns:
        yield Problem(
            ("sql", "columns", kind.sql.key_column), "key_column gets the key. Remove it here."
        )


def http_problems(http: Http) -> Iterator[Problem]:
    yield from _url(http.url, ("http", "https"))
    if http.url.expressions:
        fixed = re.sub(r"\$\{[^{}]*\}", "$", http.url.source).partition("{{")[0]
        if not re.match(r"(\w+://[^/?#]+|\$(?!://)[^/?#]*)[/?]", fixed):
            yield Problem(("url",), "A payload never chooses a host. Put a / before the first {{.")
    if http.json_body is not None and http.form is not None:
        yield Problem(("form",), "A request has one body. Keep json or form.")
    for key, tree in (("form", http.form), ("query", http.query)):
        if not (tree is None or isinstance(tree, dict) or getattr(tree, "only", None)):
            yield Problem(
                (key,), 'This must be a mapping, or one expression such as "{{ payload }}".'
            )
    for name, value in http.headers.items():
        if name.lower() == "host" and value.expressions:
            yield Problem(("headers", name), "A payload never chooses a host. Remove the {{ }}.")
        if _CREDENTIAL_HEADER.search(name) and not (value.references or value.expressions):
            yield _stored_credential("headers", name)


def _smtp(smtp: Smtp) -> Iterator[Problem]:
    yield from _url(smtp.url, ("smtp", "smtp+starttls", "smtps"))
    if smtp.url.expressions:
        yield Problem(("url",), "A payload never chooses a host. Remove the {{ }}.")
    if smtp.text is None and smtp.html is None:
        yield Problem((), "A message needs text, html or both.")
    if not smtp.to:
        yield Problem(("to",), "Give an address or a list of them.")
    for name in filter(_MESSAGE_HEADERS.fullmatch, smtp.headers):
        yield Problem(("headers", name), "The sender writes this header. Remove it.")


def _url(url: Template, schemes: tuple[str, ...]) -> Iterator[Problem]:
    starts = tuple(f"{scheme}://" for scheme in schemes)
    if not url.source.startswith((*starts, "${")):
        yield Problem(("url",), f"Start with {' or '.join(starts)}, or with ${{NAME}}.")
    if re.match(r"[\w+]+://[^/@]*:[^/@$]+@", url.source):
        yield _stored_credential("url")


def _stored_credential(*place: str) -> Problem:
    message = "This looks like a credential, and `apply` stores the catalog. Write ${NAME}."
    return Problem(place, message, warning=True)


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
    elif kind.python and carriers:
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
        message = "This is no longer than the timeout, so no repeat would ever start."
        yield Problem(("repeat", "remembered_for"), message, warning=True)
    if keyed.key_value:
        yield from (p.under("repeat", "key_value") for p in _key_value(keyed.key_value))


def _key_value(template: Template) -> Iterator[Problem]:
    used = {name for expression in template.expressions for name in uses(expression)}
    if not used & {"key", "event_key", "payload"}:
        yield Problem((), "Every effect would get the same provider key. Include {{ key }}.")
    elif "key" not in used:
        yield Problem((), "Without {{ key }}, two effects may share a provider key.", warning=True)
    if "kind" not in used:
        yield Problem(
            (), "Without {{ kind }}, two kinds at one provider share a key.", warning=True
        )
    if "generation" not in used:
        message = "Without {{ generation }}, a `retry` gets the provider's stored error again."
        yield Problem((), message, warning=True)


def _expressions(kind: Kind) -> Iterator[Problem]:
    shapes = {
        "payload": kind.payload.shape,
        "run": _record_of(_RUN_FIELDS),
        "reply": _record_of(_REPLY_FIELDS),
    }
    for place, found in walk(kind):
        is_stored = place[0] in ("result", "repeat")
        available = frozenset(VARIABLES)
        if place[0] != "result" and "replies" not in place[:2]:
            available -= {"reply"}
        if place[0] == "repeat":
            available -= {"provider_key"}
        if isinstance(found, Template) and found.references and is_stored:
            yield Problem(place, "This value is stored, so it cannot hold a ${...} reference.")
        for expression in found.expressions if isinstance(found, Template) else [found]:
            for fault in expression_faults(
                expression, shapes, available, condition=isinstance(found, Expression)
            ):
                yield Problem(place, fault)


def _record_of(names: tuple[str, ...]) -> Shape:
    schema: dict[str, Any] = {"properties": {name: {} for name in names}}
    return Shape(schema, [schema])


def walk(value: Any, place: Place = ()) -> Iterator[tuple[Place, Template | Expression]]:
    """Every template and bare expression in a section."""
    if isinstance(value, Template | Expression):
        yield place, value
    elif isinstance(value, Section):
        for name, field in type(value).model_fields.items():
            yield from walk(getattr(value, name), (*place, field.alias or name))
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*place, step))
