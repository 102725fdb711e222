"""The command that writes a catalog's entry for an MCP server."""

import asyncio
import sys
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from oncebox.errors import InvalidInput
from oncebox_core.catalog import Outline, validation_problems
from oncebox_dispatcher.secrets import Secrets
from oncebox_service.cli import options
from oncebox_service.mcp.importing import INHERITED, ServerSection, list_once, write_catalog
from oncebox_service.terminal import complain

import_commands = typer.Typer(no_args_is_help=True)


@import_commands.command("mcp")
def import_mcp(
    name: Annotated[str, typer.Argument(help="What the catalog is to call the server.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Its program.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Its Streamable HTTP endpoint.")] = None,
    header: options.Headers = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="For its program. Repeatable.")
    ] = None,
    errors: Annotated[
        Literal["unknown", "refused"], typer.Option(help="What a tool's error says of its write.")
    ] = "unknown",
) -> None:
    """Print a catalog that says how to reach an MCP server, once that has answered."""
    section = ServerSection(name)
    if url and not (command or env):
        section.reach_by_url(url, list(map(options.header, header or [])))
    elif command and not (url or header):
        section.reach_by_command(command, env or [])
    else:
        raise InvalidInput(
            "Give either --url URL with any --header, or any --env and then -- COMMAND."
        )
    try:
        outline = Outline.model_validate({"mcp_servers": {name: section.keys}, "kinds": {}})
    except ValidationError as error:
        raise InvalidInput(next(validation_problems(error)).message) from None
    secrets = Secrets(INHERITED)
    for variable, value in section.variables.items():
        secrets.define(variable, value)
    asyncio.run(list_once(name, outline.mcp_servers[name], secrets))
    sys.stdout.buffer.write(write_catalog(name, section, errors).encode())
    if section.variables:
        complain(f"Where dispatchers and gateways run, set {', '.join(section.variables)}.")
