"""Import the user's modules, and find the functions that they declare."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from pathlib import Path

from oncebox._functions.declarations import Declaration, declared
from oncebox._functions.source import shown
from oncebox._secrets import Scrubber
from oncebox.errors import CatalogError, InvalidFunction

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
