"""The `oncebox` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from oncebox._postgres.database import DATABASE_ERRORS
from oncebox.errors import OnceboxError
from oncebox_service.cli import (
    auditing,
    deciding,
    effects,
    operating,
    running,
    setting_up,
    tokens,
    trying,
)
from oncebox_service.presenting.terminal import complain_of

# Rich tracebacks would print local variables, and with them the database's password.
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
for module in (running, setting_up, effects, deciding, trying, auditing, operating):
    app.add_typer(module.commands)
app.add_typer(auditing.audit, rich_help_panel="Audit")
app.add_typer(tokens.commands, rich_help_panel="Set up")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("oncebox"))
        raise typer.Exit


@app.callback()
def _oncebox(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Agents record what they intend. Oncebox carries it out, once."""


def main() -> None:
    try:
        app(prog_name="oncebox")
    except (OnceboxError, *DATABASE_ERRORS) as error:
        complain_of(error)
        sys.exit(1)
