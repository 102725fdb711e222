"""Check each expression against what is known where it stands."""

from collections.abc import Iterable, Iterator
from typing import Any

from oncebox._shapes import Shape
from oncebox_core.catalog.check.typecheck import expression_faults
from oncebox_core.catalog.expressions.language import Expression
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.kind import SENDERS, Kind
from oncebox_core.catalog.model.walking import walk
from oncebox_core.catalog.problems import Place, Problem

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
        "reply": record_of(_MCP_REPLY if kind.mcp else ("status", "headers", "body")),
        "effect": record_of(("id", "state", "reason", "revision", "url")),
    }


def record_of(names: Iterable[str]) -> Shape:
    schema: dict[str, Any] = {
        "properties": {name: {} for name in names},
        "additionalProperties": False,
    }
    return Shape(schema, [schema])
