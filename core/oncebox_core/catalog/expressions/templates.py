"""Catalog values with `{{ expression }}` and `${VARIABLE}` in them.

A template is split once, when the catalog is read. What an expression or a variable gives is
never read again, so a payload cannot name a secret.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import as_text
from oncebox_core.catalog.expressions.arithmetic import CEL_STRING
from oncebox_core.catalog.expressions.errors import ExpressionError, UnfitValue
from oncebox_core.catalog.expressions.language import Expression
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.problems import Misplaced

_OPENING = re.compile(r"\$\$\{|\$\{|\{\{")
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*|file:[^{}]+)\}", re.ASCII)
_BRACE = re.compile(rf"{CEL_STRING}|[{{}}]")


@dataclass(frozen=True, slots=True)
class Reference:
    """`${NAME}` or `${file:PATH}`."""

    name: str


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        self.parts = list(_split(source))
        self.expressions = [part for part in self.parts if isinstance(part, Expression)]
        self.given = [each for each in self.expressions if not each.is_of_account]
        self.references = [part for part in self.parts if isinstance(part, Reference)]
        self.only = self.expressions[0] if self.expressions and len(self.parts) == 1 else None

    def value(self, scope: Scope) -> Any:
        """Exactly one expression keeps its type. Anything else is text."""
        return self.only.value(scope) if self.only else self.text(scope)

    def is_left_out(self, scope: Scope) -> bool:
        """Whether it is one optional field with no value, as in `payload.?note.orValue(null)`."""
        only = self.only
        return bool(only and only.is_optional and only.value(scope.without_nulls()) is None)

    def text(self, scope: Scope, escape: Callable[[str], str] = str) -> str:
        """`escape` applies to what expressions give, and to nothing else."""
        return "".join(_escaped(text, by, escape) for text, by in self.pieces(scope))

    def pieces(self, scope: Scope) -> Iterator[tuple[str, Expression | None]]:
        """Each piece of text, and the expression that gave it, if one did."""
        for part in self.parts:
            if isinstance(part, str):
                yield part, None
            elif isinstance(part, Reference):
                yield scope.reveal(part.name), None
            else:
                yield as_text(part.value(scope, needed=True)), part


def _escaped(text: str, by: Expression | None, escape: Callable[[str], str]) -> str:
    try:
        return escape(text) if by else text
    except UnfitValue as error:
        if by and by.is_of_account:  # The payload is not at fault, so the effect must only wait.
            raise ExpressionError(f"`{by.source}` cannot be used. {error}") from None
        raise


def _split(source: str) -> Iterator[str | Reference | Expression]:
    at = 0
    while opening := _OPENING.search(source, at):
        start = opening.start()
        if source.startswith("${{", start):  # This is a price, not a reference to a variable.
            yield source[at : start + 1]
            at = start + 1
            continue
        if start > at:
            yield source[at:start]
        if opening.group() == "$${":
            yield "${"
            at = opening.end()
        elif opening.group() == "{{":
            at = _closing(source, opening.end()) + 2
            yield Expression(source[opening.end() : at - 2])
        elif reference := _REFERENCE.match(source, start):
            yield Reference(reference.group(1))
            at = reference.end()
        else:
            raise ValueError("Write ${NAME} or ${file:PATH}, or $${ for those two characters.")
    if at < len(source):
        yield source[at:]


def _closing(source: str, start: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(source, start):
        if depth == 0 and source.startswith("}}", brace.start()):
            return brace.start()
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
    raise ValueError("This {{ has no matching }}.")


def compile_tree(value: Any) -> Any:
    """The same JSON, with a `Template` in place of each string."""
    if isinstance(value, str):
        return Template(value)
    if not isinstance(value, dict | list):
        return value
    compiled = {}
    for place, item in value.items() if isinstance(value, dict) else enumerate(value):
        try:
            if isinstance(place, str) and _OPENING.search(place):
                raise ValueError("A name cannot be a template; only values can.")
            compiled[place] = compile_tree(item)
        except ValueError as error:
            raise Misplaced.under(place, error) from None
    return compiled if isinstance(value, dict) else list(compiled.values())


def render(tree: Any, scope: Scope) -> Any:
    if isinstance(tree, Template):
        return tree.value(scope)
    if isinstance(tree, dict):
        return {name: render(item, scope) for name, item in tree.items()}
    if isinstance(tree, list):
        return [render(item, scope) for item in tree]
    return tree
