"""Files of decorated functions, written as a user would write them."""

import secrets
import textwrap
from importlib import import_module

from oncebox_core import publishing
from oncebox_core.catalog.loading import load_catalog


def write_tools(folder, source):
    """Each file has a name of its own, since Python imports a module only once."""
    path = folder / f"tools_{secrets.token_hex(4)}.py"
    path.write_text("import oncebox\n" + textwrap.dedent(source).lstrip("\n"))
    return path


def apply_tools(box, source):
    """Returns the module. Its list `sent`, if it has one, is the ledger of what its bodies did."""
    path = write_tools(box.folder, source)
    box.outbox.database.run(publishing.apply, load_catalog(path), "test")
    return import_module(path.stem)
