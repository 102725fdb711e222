"""Refuse a `${ }` or `{{ }}` that stands where nothing expands it."""

import re
from collections.abc import Iterator
from typing import Any

from oncebox._payload_schema import PayloadSchema
from oncebox_core.catalog.expressions.language import Expression
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.walking import leaves
from oncebox_core.catalog.problems import Place, Problem

_PLACEHOLDER = re.compile(r"\$\{[^{}]+\}|\{\{.+?\}\}")
# Nothing is sent or compared by these, and they may well quote a placeholder.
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
            yield from (problem.under(*place) for problem in unexpanded(leaf.document))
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
