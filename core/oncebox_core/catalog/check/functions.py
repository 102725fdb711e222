"""Refuse a `python:` function that expects the payload's fields, as an existing tool would.

Its source is read and not imported, since `check` must run without the function's secrets.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from oncebox_core.catalog.model.gate import Source
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.problems import Place, Problem


def function_problems(kind: Kind, folder: Path) -> Iterator[Problem]:
    fields = set(kind.payload.shape.fields)
    if kind.python:
        given = ("payload", "provider_key")
        yield from _mistaken(("python",), kind.python, given, fields, folder)
    sources: dict[Place, Source | None] = {("facts", n): each for n, each in kind.facts.items()}
    for place, source in (sources | {("lookup",): kind.lookup}).items():
        if source and source.python:
            names = fields if source.params is None else set(source.params)
            yield from _mistaken((*place, "python"), source.python, ("params",), names, folder)


def _mistaken(
    place: Place, target: str, given: tuple[str, ...], fields: set[str], folder: Path
) -> Iterator[Problem]:
    taken = [name for name in _parameters(target, folder) if name in fields - {*given}]
    if taken:
        message = (
            f"{target} takes {', '.join(taken)}, but it is called with ({', '.join(given)}), where "
            f"{given[0]} is a dict of the fields. Wrap it in a function that takes those."
        )
        yield Problem(place, message)


def _parameters(target: str, folder: Path) -> list[str]:
    """Returns none if the function's source cannot be found."""
    module, _, name = target.partition(":")
    stem = module.replace(".", "/")
    for root in (*map(Path, sys.path), Path.cwd(), folder):
        for path in (root / f"{stem}.py", root / stem / "__init__.py"):
            try:
                nodes = ast.walk(ast.parse(path.read_bytes()))
            except (OSError, SyntaxError, ValueError):
                continue
            for node in nodes:
                if (
                    isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                    and node.name == name.rpartition(".")[2]
                ):
                    return [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
            return []
    return []
