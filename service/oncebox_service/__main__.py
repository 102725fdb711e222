"""The `oncebox` command's entry point, which keeps its imports quick."""

import gc
import sys
from contextlib import suppress
from importlib import import_module


def main() -> None:
    # Importing makes many objects and no garbage, and collecting meanwhile slows every command.
    gc.disable()
    from oncebox_service import cli

    if sys.argv[1:2] in (["gateway"], ["mcp"]):
        with suppress(ModuleNotFoundError):  # The command then says which extra it needs.
            _import_mcp()
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()
    cli.main()


def _import_mcp() -> None:
    """A host waits for these commands. They use few of the SDK's models, so each is built at its first use."""
    from pydantic import BaseModel

    BaseModel.model_config["defer_build"] = True
    try:
        import_module("mcp")
    finally:
        del BaseModel.model_config["defer_build"]


if __name__ == "__main__":
    main()
