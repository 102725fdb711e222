"""Build the command line from its table, and run it."""

from collections.abc import Container
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated

from oncebox._version import VERSION
from oncebox_service.cli.commands import PANELS

if TYPE_CHECKING:
    import typer


def build(loaded: Container[str]) -> "typer.Typer":
    """Commands that are not in `loaded` are only listed, and their modules are not imported."""
    import typer

    def print_version(asked: bool) -> None:
        if asked:
            print(VERSION)
            raise typer.Exit

    def oncebox(
        _: Annotated[
            bool, typer.Option("--version", callback=print_version, help="Print the version.")
        ] = False,
    ) -> None:
        """Agents record what they intend. Oncebox carries it out, once."""

    # Rich tracebacks would print local variables, and with them the database's password.
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
    app.callback()(oncebox)
    for panel, commands in PANELS.items():
        for name, command in commands.items():
            found = resolve_name(f"{__package__}.{command.target}") if name in loaded else _listed
            if isinstance(found, typer.Typer):
                app.add_typer(found, name=name, help=command.summary, rich_help_panel=panel)
            else:
                app.command(name, help=command.summary, rich_help_panel=panel)(found)
    return app


def _listed() -> None:
    """This stands in for a command that was not asked for, so it is never called."""
