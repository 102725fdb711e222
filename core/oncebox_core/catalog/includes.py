"""Add the kinds that decorated functions declare to a catalog's document."""

import ast
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oncebox.errors import CatalogError, InvalidFunction
from oncebox.shared.declarations import Declaration, declared, shown
from oncebox.shared.jsontext import dumps
from oncebox.shared.secrets import Scrubber
from oncebox_core.catalog.document import Document, Place, Problem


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
    yield from (Problem(("kinds", name), fault) for fault in declaration.promises.faults())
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


# For each module, what was declared while it was imported. That includes the modules that it imports.
_brought_by: dict[str, list[Declaration]] = {}


def functions_of(module_name: str) -> list[Declaration]:
    """Imports the module. Its functions are found by their declarations, whatever wraps them now."""
    before = set(declared())
    module = importlib.import_module(module_name)
    brought = _brought_by.setdefault(module_name, [])
    brought += [each for each in declared() if each not in before]
    named = [
        vars(each).get("declaration") for each in vars(module).values() if inspect.isfunction(each)
    ]
    return [each for each in declared() if each.module == module_name or each in (*brought, *named)]


def importable(file: Path) -> str:
    """The name under which `import` now finds this file. A file in a package keeps its dotted name."""
    if not file.is_file():
        raise CatalogError(f"Cannot read {file}: there is no such file. Check its path.")
    top = file = file.resolve()
    while (top.parent / "__init__.py").exists():
        top = top.parent
    name = ".".join(file.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
    if "." in top.stem or ":" in name:
        raise CatalogError(f"Python cannot import {file.name}. Give it a name such as tools.py.")
    rival = _home_of(top.stem)
    if top.stem in sys.stdlib_module_names or (
        rival not in (None, top) and "site-packages" in str(rival)
    ):
        raise CatalogError(f"Another module is called {top.stem} already. Rename {top.name}.")
    if rival != top:
        sys.path.insert(0, str(top.parent))
        for stale in [each for each in sys.modules if each.partition(".")[0] == top.stem]:
            del sys.modules[stale]
        importlib.invalidate_caches()
    return name


def _home_of(name: str) -> Path | None:
    """The file or the package's folder that `import` would give."""
    spec = importlib.util.find_spec(name) if name not in sys.modules else sys.modules[name].__spec__
    if spec is None or spec.origin is None:
        return None
    origin = Path(spec.origin).resolve()
    return origin.parent if spec.submodule_search_locations else origin


def import_failure(module_name: str, error: BaseException) -> str | None:
    """Where in the user's code the import failed, and why. None if there is no such module."""
    if isinstance(error, InvalidFunction):
        return str(error)
    if isinstance(error, SyntaxError):
        if "utf-8" in error.msg.lower() or "null bytes" in error.msg:
            file = error.filename or f"{module_name}.py"
            return f"{shown(Path(file))} is not plain UTF-8 text. Save it as UTF-8."
        return f"{shown(Path(error.filename or ''))}:{error.lineno}: Not valid Python: {error.msg}. Mend it."
    package = module_name.partition(".")[0]
    own = [
        f"{shown(Path(frame.f_code.co_filename))}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == package
    ]
    if not own:
        return None
    advice = "Install what it needs." if isinstance(error, ImportError) else _DO_NOTHING_AT_IMPORT
    if "relative import" in str(error):
        advice = "Put an __init__.py beside it."
    return f"{own[-1]}: Importing this raised {type(error).__name__}: {_scrubbed(error)}. {advice}"


_DO_NOTHING_AT_IMPORT = (
    "`check`, `apply` and dispatchers all import it, so leave what needs a secret or a server to the "
    'function\'s body, and run an agent only under `if __name__ == "__main__":`.'
)


def _scrubbed(error: BaseException) -> str:
    secrets = Scrubber()
    secrets.hide_environment()
    return secrets.scrub(str(error).partition("\n")[0].rstrip("."))[:300]
