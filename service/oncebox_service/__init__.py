"""The command line, and all else that runs as a program."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Any dispatching command may use Redis, so a missing one of these always means the `redis` extra.
_REDIS_MODULES = ("dramatiq", "redis")


class MissingExtra(ImportError):
    """A library that oncebox-slim leaves to an extra is not installed."""


@contextmanager
def needing_extra(who: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        needed = "redis" if module in _REDIS_MODULES else extra
        raise MissingExtra(
            f"{who} needs {module}, which is not installed. Install oncebox-slim with its extra, "
            f"as oncebox-slim[{needed}], or install oncebox in its place, which brings everything."
        ) from None


def host_environment() -> dict[str, str]:
    """What an MCP host gave, less what was for the gateway alone."""
    given = {name: value for name, value in os.environ.items() if not name.startswith("ONCEBOX_")}
    if sys.flags.utf8_mode and "PYTHONUTF8" not in given:  # Python has added this itself.
        given.pop("LC_CTYPE", None)
    return given
