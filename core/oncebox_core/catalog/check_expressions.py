"""What `check` demands of a catalog's expressions: their variables, their types and their places."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from cel_expr_python import cel

from oncebox.errors import suggest
from oncebox.shared.schemas import PayloadSchema, Shape
from oncebox_core.catalog.cel import CEL_STRING, OPTIONAL_ADVICE, compile_errors, environment
from oncebox_core.catalog.document import Place, Problem, under
from oncebox_core.catalog.expressions import Expression, Template
from oncebox_core.catalog.kind import SENDERS, Kind
from oncebox_core.catalog.sections import leaves, walk

# A string (to pass over), or a variable with its fields. A name before "(" is a method.
_USE = re.compile(
    rf"{CEL_STRING}|(?P<has>\bhas\(\s*)?(?<![\w.])(?P<root>[a-z_]+)\b"
    rf"(?P<fields>(?:\.\??[A-Za-z_]\w*\b(?!\s*\()|\[{CEL_STRING}\])*)"
)
_FIELD = re.compile(rf"\.\??(\w+)|\[({CEL_STRING})\]")
_UNORDERED = re.compile(r"\.(filter|map)\((?!(\w+), *\2\)\.sort\()")
_CONVERSIONS = {"integer": "int", "number": "double", "string": "string", "boolean": "bool"}
# The type checker rejects these comparisons, but they work at run time, where fields are dynamic.
_HARMLESS = re.compile(
    r"'(_[<>]=?_|_[!=]=_|@in)' applied to '\((int|double), (list\()?(int|double)\)+'"
    r"|'_[!=]=_' applied to '\(\w+, null"
)


def expression_faults(
    expression: Expression, shapes: dict[str, Shape], available: frozenset[str], *, condition: bool
) -> Iterator[str]:
    """`shapes` describes the variables whose fields are known."""
    faults = [
        f"{name} is not known at this point. {suggest('', sorted(available))}"
        for name in sorted(expression.roots - available)
    ]

    def with_type(use: re.Match[str]) -> str:
        """Wrap a field in the conversion to its own type, which shows that type to the checker."""
        shape = shapes.get(use["root"])
        if shape is None:
            return use[0]
        for dotted, quoted in _FIELD.findall(use["fields"]):
            name = dotted or quoted[1:-1]
            if name not in shape.fields and shape.names_every_field:
                faults.append(f"{use['root']} has no field {name}. {suggest(name, shape.fields)}")
            shape = shape.fields.get(name) or shape.other_fields
        types = list(shape.types - {"null"})
        if types == ["object"] and _UNORDERED.match(use.string, use.end()):
            faults.append(
                "A map's keys come in no fixed order, and a repeat must send the same bytes. "
                "Start with .map(k, k).sort()."
            )
        if use["has"] or "?" in use["fields"] or len(types) != 1 or types[0] not in _CONVERSIONS:
            return use[0]
        return f"{_CONVERSIONS[types[0]]}({use[0]})"

    typed = _USE.sub(with_type, expression.source)
    try:
        gives = environment().compile(typed).return_type()
        if "optional" in gives.name():
            faults.append(OPTIONAL_ADVICE)
        elif condition and gives not in (cel.Type.BOOL, cel.Type.DYN):
            faults.append(f"This must give true or false, not {gives.name().lower()}.")
    except RuntimeError as error:
        faults += [_with_advice(e) for e in compile_errors(error) if not _HARMLESS.search(e)][:1]
    for fault in faults:
        yield f"In `{expression.source}`: {fault}"


def _with_advice(error: str) -> str:
    if re.search(r"\((int, double|double, int)\)", error):
        return f"{error}. Convert the int with double(x), or write 2.0 for 2."
    if re.search(r"'_\+_' applied to '\((string, \w+|\w+, string)\)", error):
        return f"{error}. Convert the other value with string(x)."
    return f"{error}."


_RUN_FIELDS = (
    "id",
    "step",
    "workflow",
    "tools_used",
    "recommendations",
    "cost",
    "traceparent",
    "conversation",
    "execution",
    "agent",
    "caller",
)
_MCP_REPLY = ("is_error", "text", "structured", "code", "body")
_ALWAYS = frozenset({"key", "event_key", "kind", "generation", "payload", "run"})
_GATED = frozenset({"facts", "results"})
# These are the further variables that expressions under each of a kind's keys can use.
_ALSO = {
    **dict.fromkeys(SENDERS, _GATED | {"provider_key"}),
    "result": _GATED | {"provider_key", "reply"},
    "replies": _GATED | {"provider_key", "reply"},
    "accepted": _GATED | {"provider_key", "reply"},
    "notify": _GATED | {"effect", "result"},
    "undo": _GATED | {"effect", "result"},
    "lookup": _GATED | {"provider_key", "reference"},
    "subject": frozenset({"results"}),
}
_READS_SECRETS = (*SENDERS, "facts", "lookup")
# Nothing that an agent says may bear on these, or it could raise its budget or choose its approver.
_BEYOND_THE_AGENT = (("budgets", "limit"), ("policy", "approvers_from"))


def expression_problems(kind: Kind) -> Iterator[Problem]:
    for place, found in walk(kind):
        reads_answer = place[:2] in [
            ("lookup", key) for key in ("found", "failed", "complete", "result")
        ]
        is_stored = reads_answer or place[0] not in _READS_SECRETS
        if isinstance(found, Template) and found.references and is_stored:
            yield Problem(place, "This value is stored, so it cannot hold a ${...} reference.")
        available = _ALWAYS | _ALSO.get(str(place[0]), _GATED)
        if place[:2] in (("http", "replies"), ("mcp", "replies")):
            available |= {"reply"}
        if reads_answer:
            available |= {"answer"}
        if place[0] == "policy" and place[2] == "ask":
            available |= {"effect", "approver", "link"}
        if is_fixed := (place[0], place[-1]) in _BEYOND_THE_AGENT:
            available = frozenset({"facts"})
        if kind.in_place and not is_fixed:
            available |= {"tool", "caller"}
        if kind.per_tenant:
            available |= {"tenant"}
        if kind.connection and not is_stored:
            available |= {"connection"}
        is_condition = isinstance(found, Expression) and place[0] != "budgets" and not is_fixed
        for expression in found.expressions if isinstance(found, Template) else [found]:
            faults = expression_faults(
                expression, _shapes(kind, place), available, condition=is_condition
            )
            yield from (Problem(place, fault) for fault in faults)


def _shapes(kind: Kind, place: Place) -> dict[str, Shape]:
    facts = list(kind.facts)
    if place[0] == "facts":  # A fact sees only those before it.
        facts = facts[: facts.index(str(place[1]))]
    return {
        "payload": kind.payload.shape,
        "facts": record_of(facts),
        "results": record_of(kind.after),
        "run": record_of(_RUN_FIELDS),
        "tool": record_of(("server", "name", "annotations")),
        "reply": record_of(_MCP_REPLY if kind.mcp else ("status", "headers", "body")),
        "effect": record_of(("id", "state", "reason", "revision", "url")),
    }


def record_of(names: Iterable[str]) -> Shape:
    schema: dict[str, Any] = {
        "properties": {name: {} for name in names},
        "additionalProperties": False,
    }
    return Shape(schema, [schema])


_PLACEHOLDER = re.compile(r"\$\{[^{}]+\}|\{\{.+?\}\}")
# These keys are only documentation, so a placeholder in them is harmless.
_ONLY_READ = {
    "description",
    "title",
    "example",
    "examples",
    "pattern",
    "$comment",
    "reason",
    "components",
}


def unexpanded(value: Any) -> Iterator[Problem]:
    """`value` is a section of a catalog, or a part of one."""
    places: dict[Place, str] = {}
    for place, leaf in leaves(value):
        if isinstance(leaf, PayloadSchema):
            yield from under(unexpanded(leaf.document), *place)
        places |= {place[: at + 1]: step for at, step in enumerate(place) if isinstance(step, str)}
        places[place] = f"{places.get(place, '')} {_literal_text(leaf)}"
    for place, text in places.items():
        if (found := _PLACEHOLDER.search(text)) and not _ONLY_READ & {*place}:
            advice = "Write the value itself, or fill it in before `apply`."
            message = f"{found[0]} is not expanded here, and is taken as it is written. {advice}"
            yield Problem(place, message)


def _literal_text(leaf: Any) -> str:
    if isinstance(leaf, Template):
        return " ".join(map(_literal_text, leaf.expressions))
    if isinstance(leaf, Expression):
        return leaf.source
    return leaf if isinstance(leaf, str) else ""
