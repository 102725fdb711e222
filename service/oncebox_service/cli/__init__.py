"""The `oncebox` command."""

import sys

from oncebox_service.cli.commands import COMMANDS
from oncebox_service.extras import MissingExtra, needing_extra


def main() -> None:
    name = next((word for word in sys.argv[1:] if word in COMMANDS), None)
    try:
        if name is None:
            with needing_extra("The `oncebox` command", "dispatch"):
                _show_help_or_usage()
        else:
            with needing_extra(f"`oncebox {name}`", COMMANDS[name].extra):
                _run(name)
    except MissingExtra as error:
        sys.exit(str(error))


def _show_help_or_usage() -> None:
    from oncebox_service.cli.app import build

    build(loaded=())(prog_name="oncebox")


def _run(name: str) -> None:
    from oncebox._postgres.database import DATABASE_ERRORS
    from oncebox.errors import OnceboxError
    from oncebox_service.cli.app import build
    from oncebox_service.presenting.terminal import complain_of

    try:
        build(loaded=[name])(prog_name="oncebox")
    except (OnceboxError, *DATABASE_ERRORS) as error:
        complain_of(error)
        sys.exit(1)
