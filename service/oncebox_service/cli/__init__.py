"""The `oncebox` command.

A command's own module is imported only when it is run, so that `--help` is quick, and works whichever
of oncebox-slim's extras are installed.
"""

import sys
from collections.abc import Container
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, NamedTuple

from oncebox.shared import VERSION
from oncebox_service import MissingExtra, needing_extra

if TYPE_CHECKING:
    import typer


def main(early_server: object = None) -> None:
    name = next((word for word in sys.argv[1:] if word in COMMANDS), None)
    try:
        if name is None:
            with needing_extra("The `oncebox` command", "dispatch"):
                _show_help_or_usage()
        else:
            with needing_extra(f"`oncebox {name}`", COMMANDS[name].extra):
                _run(name, early_server)
    except MissingExtra as error:
        sys.exit(str(error))


def _show_help_or_usage() -> None:
    build(loaded=())(prog_name="oncebox")


def _run(name: str, early_server: object) -> None:
    from oncebox.errors import OnceboxError
    from oncebox.shared.database import DATABASE_ERRORS
    from oncebox_service.terminal import complain_of

    try:
        build(loaded=[name])(prog_name="oncebox", obj=early_server)
    except (OnceboxError, *DATABASE_ERRORS) as error:
        complain_of(error)
        sys.exit(1)


class Command(NamedTuple):
    """`target` is a function or a Typer group in this package. `extra` is the one that it needs."""

    target: str
    summary: str
    extra: str = "dispatch"


PANELS = {
    "Run": {
        "demo": Command(
            "running:demo",
            "Run the worked examples against local stand-in providers.",
            extra="serve",
        ),
        "up": Command(
            "running:up",
            "Migrate, apply, serve and dispatch. With no database URL, on a private one in .oncebox/.",
            extra="serve",
        ),
        "serve": Command(
            "running:serve", "Serve the HTTP API, MCP and the console.", extra="serve"
        ),
        "mcp": Command(
            "mcp:mcp", "Serve MCP on standard input and output, for one event.", extra="mcp"
        ),
        "gateway": Command(
            "mcp:gateway",
            "Take an MCP server's place, so that each of its writes happens once.",
            extra="serve",
        ),
        "dispatch": Command(
            "running:dispatch",
            "Carry out effects. Run as many of these as you like.",
        ),
        "relay": Command(
            "running:relay",
            "Tell dispatchers, through Redis, which kinds have due work. Two relays are harmless.",
            extra="redis",
        ),
    },
    "Set up": {
        "init": Command("setup:init", "Write a starter catalog."),
        "import": Command(
            "setup:import_commands",
            "Write a catalog's entry for an MCP server.",
            extra="serve",
        ),
        "wrap": Command(
            "mcp:wrap",
            "Put a gateway in front of each server in an MCP host's configuration.",
            extra="serve",
        ),
        "check": Command("setup:check", "Validate a catalog. It needs no database and no secrets."),
        "migrate": Command(
            "setup:migrate",
            "Create or upgrade the outbox's schema. Safe to run at any time, also twice at once.",
        ),
        "apply": Command(
            "setup:apply", "Publish a catalog as a new version. Running processes pick it up."
        ),
        "grant": Command(
            "setup:grant", "Let a database role record and read effects, and nothing else."
        ),
        "revoke": Command("setup:revoke", "Take back a grant."),
        "token": Command("setup:token_commands", "Manage tokens for the API."),
    },
    "Effects": {
        "record": Command(
            "effects:record", "Record an effect. A repeat is harmless; a conflict exits with 1."
        ),
        "list": Command("effects:list_effects", "List effects, newest first."),
        "show": Command(
            "effects:show", "Show an effect, what it is waiting for, and its timeline."
        ),
    },
    "Decide": {
        "approve": Command(
            "deciding:approve",
            "Approve an effect. Its checks run again, on fresh facts, before it is sent.",
        ),
        "reject": Command(
            "deciding:reject", "Reject an effect that awaits approval. The rejection stands."
        ),
        "retry": Command("deciding:retry", "Try a failed effect again, under a new provider key."),
        "dismiss": Command(
            "deciding:dismiss",
            "Say that a failure needs nothing more, so that no bulk retry takes it.",
        ),
        "cancel": Command(
            "deciding:cancel",
            "Stop an effect that is waiting. If it may have been sent, it ends up in doubt.",
        ),
        "resolve": Command("deciding:resolve", "Say what really happened to an effect in doubt."),
        "pause": Command(
            "deciding:pause",
            "Stop sending a kind or a tenant. Calls under way finish, and recording goes on.",
        ),
        "resume": Command("deciding:resume", "Send a paused kind or tenant again."),
        "undo": Command(
            "deciding:undo",
            "Cancel an event's unsent effects, and record the reversals of those that are done.",
        ),
        "erase": Command(
            "deciding:erase",
            "Erase the payloads, facts and results under a key. A repeat is still recognised.",
        ),
    },
    "Try rules out": {
        "explain": Command(
            "setup:explain", "Show the facts, checks and rule for a payload, without recording it."
        ),
        "simulate": Command(
            "setup:simulate",
            "Replay a catalog's checks and policy over stored effects and their stored facts.",
        ),
    },
    "Audit": {
        "trace": Command(
            "effects:trace", "Show what a run intended, what ruled on it, and what came of it."
        ),
        "audit": Command("effects:audit_commands", "Check and export the sealed history."),
        "archive": Command(
            "operating:archive",
            "Move old effects and their history to files. A repeat is still recognised.",
        ),
    },
    "Operate": {
        "doctor": Command(
            "operating:doctor",
            "Check the database, the dispatchers and their secrets. Exits with 1 on a problem.",
        ),
        "recover": Command(
            "operating:recover",
            "After a failover or a restore, see what may be lost, and release the kinds.",
        ),
        "tenants": Command(
            "operating:list_tenants", "List tenants, with their backlog, doubts and breakers."
        ),
        "reports": Command(
            "effects:reports", "List providers' reports that are flagged, or fit no effect so far."
        ),
        "offboard": Command(
            "operating:offboard", "Pause a tenant, cancel what is unsent, and erase the rest."
        ),
        "report": Command("operating:report", "Print the six measures by which to judge an agent."),
    },
}
COMMANDS = {name: command for panel in PANELS.values() for name, command in panel.items()}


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
