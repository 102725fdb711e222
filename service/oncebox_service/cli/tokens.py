"""Commands for the API's tokens."""

from typing import Annotated

import typer

from oncebox_core.moments import moment
from oncebox_core.operations import credentials
from oncebox_core.operations.voiding import void_approvals
from oncebox_core.store.access import tokens
from oncebox_core.store.access.callers import Role
from oncebox_service.cli.options import AsJson, DatabaseUrl, Kinds, Tenants, actor, open_database
from oncebox_service.presenting.terminal import print_json, print_table, say
from oncebox_service.presenting.words import counted

commands = typer.Typer(no_args_is_help=True)


@commands.command()
def create(
    name: Annotated[str, typer.Argument(help="Who it is for. The history shows this name.")],
    role: Annotated[list[Role], typer.Option(help="What it may do. Repeatable.")],
    kind: Kinds = None,
    tenant: Tenants = None,
    expires: Annotated[str | None, typer.Option(help="When it ends: 90d, or a date.")] = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Print a new token, alone on standard output. It is not shown again."""
    expires_at = None if expires is None else moment("--expires", expires, direction=1)
    with open_database(database_url) as database:
        say(
            database.run(
                credentials.create_token, name, role, actor(), kind or (), expires_at, tenant or ()
            )
        )


@commands.command("list")
def list_tokens(as_json: AsJson = False, database_url: DatabaseUrl = None) -> None:
    """List tokens, without their secrets."""
    with open_database(database_url) as database:
        found = database.run(tokens.list_all)
    if as_json:
        print_json(found)
        return
    print_table(
        ("NAME", "ROLES", "STATUS", "EXPIRES (UTC)", "KINDS", "TENANTS"),
        (
            (
                t.name,
                ", ".join(t.roles),
                t.status,
                t.expires_at or "never",
                ", ".join(t.kinds or ["all"]),
                ", ".join(t.tenants or ["all"]),
            )
            for t in found
        ),
    )


@commands.command("revoke")
def revoke(
    name: str,
    void: Annotated[
        bool, typer.Option("--void-approvals", help="Take back its approvals of what is unsent.")
    ] = False,
    database_url: DatabaseUrl = None,
) -> None:
    """End a token at once."""
    with open_database(database_url) as database:
        database.run(credentials.revoke_token, name)
        say(f"The token {name} is revoked.")
        if void:
            voiding = void_approvals(database, name, actor())
            say(f"Voided its approval of {counted(len(voiding.voided), 'effect')}.")
            if voiding.too_late:
                say(
                    f"It approved these too, which were or may have been sent: "
                    f"{', '.join(map(str, voiding.too_late))}."
                )
