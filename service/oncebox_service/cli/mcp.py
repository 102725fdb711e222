"""The command that serves MCP on standard input and output."""

import asyncio
from typing import Annotated

import typer

from oncebox import AsyncOutbox
from oncebox._base import DEFAULT_TOOL_WAIT_SECONDS, new_execution
from oncebox_service.cli.options import DatabaseUrl, Kinds, assignments
from oncebox_service.mcp.tools import Binding, serve_stdio


def mcp(
    key: Annotated[str | None, typer.Option(help="The input event's id.")] = None,
    bound: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=VALUE", help="A bound field. Repeatable.")
    ] = None,
    kind: Kinds = None,
    run: Annotated[str | None, typer.Option(help="The run's id.")] = None,
    conversation: Annotated[str | None, typer.Option(help="The event's conversation.")] = None,
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds that a call waits for its result.")
    ] = DEFAULT_TOOL_WAIT_SECONDS,
    database_url: DatabaseUrl = None,
) -> None:

    binding = Binding(
        AsyncOutbox(database_url).bridged,
        kinds=kind or (),
        keys=[] if key is None else [key],
        bound=assignments("--bound", bound),
        run={name: value for name, value in (("id", run), ("conversation", conversation)) if value},
        wait=wait,
        execution=new_execution(),
    )
    asyncio.run(serve_stdio(binding))
