"""What `check` and `apply` demand of a kind beyond the form of its values.

Dispatchers do not run these rules, so a stricter release still reads every stored catalog.
"""

from collections.abc import Iterator

from oncebox.errors import suggest
from oncebox_core.catalog.check.expressions import expression_problems
from oncebox_core.catalog.check.gate import gate_problems
from oncebox_core.catalog.check.later import acceptance_problems
from oncebox_core.catalog.check.literals import unexpanded
from oncebox_core.catalog.check.schema_keywords import unknown_keywords
from oncebox_core.catalog.check.senders import sender_problems
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.problems import Problem


def review(kind: Kind) -> Iterator[Problem]:
    yield from (problem.under("schema") for problem in unknown_keywords(kind.payload.document))
    yield from _field_lists(kind)
    yield from sender_problems(kind)
    yield from gate_problems(kind)
    yield from acceptance_problems(kind)
    yield from _repeat(kind)
    yield from _similar(kind)
    yield from expression_problems(kind)
    yield from unexpanded(kind)
    if kind.replies and not (kind.python or kind.function):
        yield Problem(("replies",), "This is for a function. Put it under the kind's http or mcp.")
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
        yield from (p.under("repeat", "key_value") for p in _key_value(keyed.key_value, kind))


def _key_value(template: Template, kind: Kind) -> Iterator[Problem]:
    used = {name for expression in template.expressions for name in expression.roots}
    if "key" not in used:
        yield Problem(
            (), "Two effects could share a provider key, and one be lost. Include {{ key }}."
        )
    if "generation" not in used and kind.may_correct:
        message = "With may_correct, a correction would get the stored refusal again. Include {{ generation }}."
        yield Problem((), message)
