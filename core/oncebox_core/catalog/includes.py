"""Add the kinds that decorated functions declare to a catalog's document."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oncebox._functions.declarations import Declaration
from oncebox._jsontext import dumps
from oncebox.errors import CatalogError
from oncebox_core.catalog.document import Document
from oncebox_core.catalog.modules import functions_of, import_failure, importable
from oncebox_core.catalog.problems import Place, Problem


def python_document(file: Path) -> Document:
    """A Python file is a catalog that only includes it."""
    return Document(str(file), {"include": [importable(file)]})


def include_functions(document: Document, modules: list[str], folder: Path) -> list[Problem]:
    """Merges them into the document's `kinds`. A module that cannot be imported raises."""
    sys.path += [each for each in (str(Path.cwd()), str(folder.absolute())) if each not in sys.path]
    taken: dict[str, Declaration] = {}
    problems: list[Problem] = []
    for place, module in enumerate(modules):
        for declaration in _imported(document, ("include", place), module):
            if (first := taken.get(declaration.name)) is None:
                taken[declaration.name] = declaration
                problems += _merge(document, declaration, module)
            elif first is not declaration:
                where = f"{first.source.file}:{first.source.line}"
                raise declaration.source.fault(
                    f"The function at {where} has this name too. Rename one."
                )
    return problems


def _imported(document: Document, place: Place, module: str) -> list[Declaration]:
    try:
        found = functions_of(module)
    except (Exception, SystemExit) as error:
        missing = f"There is no module {module}. Install it, or run this in the folder that has it."
        failure = import_failure(module, error) or document.describe(Problem(place, missing))
        raise CatalogError(failure) from None
    if not found:
        fault = f'No function of {module} has the decorator. Add @oncebox.effect(repeat="at_most_once").'
        raise CatalogError(document.describe(Problem(() if not document.lines else place, fault)))
    return found


def _merge(document: Document, declaration: Declaration, module: str) -> Iterator[Problem]:
    name, source = declaration.name, declaration.source
    own = declaration.definition() | {"function": f"{module}:{name}"}
    entry = document.content["kinds"].get(name) or {}
    if not isinstance(entry, dict):
        yield Problem(("kinds", name), "This must be a mapping, of keys to add to the function's.")
        entry = {}
    for key in entry.keys() & {*own, "bound"}:
        fault = f"The function at {source.file}:{source.line} sets this too. Keep one."
        if key not in own:
            fault = "Give this to the decorator, which hides these parameters from the model."
        yield Problem(("kinds", name, key), fault)
    kind = document.content["kinds"][name] = own | entry
    if '"default":' in dumps(kind["schema"]):
        kind.setdefault("fill_defaults", True)
    _place_in_source(document, declaration, own.keys() - entry.keys())
    if "repeat" not in kind:
        kind["repeat"] = "at_most_once"
        fault = (
            'This key is required. Write repeat="at_most_once", or repeat={"remembered_for": "24h"} '
            "if the function sends call.provider_key to a provider that deduplicates."
        )
        yield Problem(("kinds", name, "repeat"), fault)
    for key in ("refused", "not_sent"):
        for error in getattr(declaration, key):
            if error.__module__ == "builtins" and error is not ConnectionRefusedError:
                fault = (
                    f"{error.__name__} can also be raised after the write, which would then be made "
                    f"again. In `{key}`, list only a class that means just that."
                )
                yield Problem(("kinds", name), fault)
    if isinstance(kind.get("repeat"), dict) and not declaration.parameters.call:
        fault = (
            "The function never sees the key. Add `call: oncebox.Call`, and send call.provider_key."
        )
        yield Problem(("kinds", name, "repeat"), fault)


def _place_in_source(document: Document, declaration: Declaration, keys: set[str]) -> None:
    source, kind = declaration.source, ("kinds", declaration.name)
    keywords = source.lines_of(ast.keyword)
    lines: dict[Place, Any] = {(*kind, key): keywords.get(key, source.line) for key in keys}
    lines |= {(*kind, "schema", "properties", n): at for n, at in source.lines_of(ast.arg).items()}
    document.lines |= lines | {kind: source.line}
    document.files |= dict.fromkeys([*lines, kind], source.file)
