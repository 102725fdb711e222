"""The commands that serve MCP: the outbox's own tools, and a gateway to another server's."""

import asyncio
from dataclasses import replace
from typing import Annotated

import typer

from oncebox import AsyncOutbox
from oncebox.errors import InvalidInput
from oncebox.shared.database import find_url
from oncebox.shared.limits import checked_name
from oncebox.shared.models import fresh_id
from oncebox.shared.tenants import checked_tenant
from oncebox_service.cli import options
from oncebox_service.mcp import Binding, Fixed, OwnTools, serve_stdio


def _fixed(
    key: Annotated[str | None, typer.Option(help="The input event's id.")] = None,
    bound: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=VALUE", help="A bound field. Repeatable.")
    ] = None,
    kind: options.Kinds = None,
    run: Annotated[str | None, typer.Option(help="The run's id.")] = None,
    conversation: Annotated[str | None, typer.Option(help="The event's conversation.")] = None,
    tenant: options.Tenant = None,
    wait: Annotated[
        float | None,
        typer.Option(
            min=0, help="Seconds that a call waits for its result. Default: 5, or while it runs."
        ),
    ] = None,
) -> Fixed:
    return Fixed(
        kinds=kind or (),
        keys=[] if key is None else [key],
        bound=options.assignments("--bound", bound),
        run={name: value for name, value in (("id", run), ("conversation", conversation)) if value},
        wait=wait,
        tenant=checked_tenant(tenant),
    )


def _of_this_process(fixed: Fixed, database_url: str | None) -> Binding:
    return replace(fixed, execution=fresh_id()).on(AsyncOutbox(database_url).bridged)


@options.options_of(_fixed)
def mcp(fixed: Fixed, database_url: options.DatabaseUrl = None) -> None:
    asyncio.run(serve_stdio(OwnTools(), _of_this_process(fixed, database_url)))


@options.options_of(_fixed)
def gateway(
    fixed: Fixed,
    name: Annotated[str, typer.Argument(help="One of the catalog's mcp_servers.")],
    repeat_window: options.RepeatWindow = None,
    caller: Annotated[
        str | None, typer.Option(help="Whose calls the repeat window compares.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="Serve Streamable HTTP, at /mcp. Default: stdio.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")
    ] = None,
    database_url: options.DatabaseUrl = None,
) -> None:
    import uvloop

    from oncebox_service.mcp.gateway import Gateway

    if repeat_window and port is None and caller is None:
        raise InvalidInput(
            "On stdio, --repeat-window needs --caller NAME, so that two people's calls are never merged."
        )
    window = options.duration("--repeat-window", repeat_window) if repeat_window else None
    fixed = replace(
        fixed, repeat_window=window, caller="" if caller is None else checked_name("caller", caller)
    )
    if port is not None:
        from oncebox_service.processes import run_parts
        from oncebox_service.server import GatewayServer
        from oncebox_service.settings import load_settings

        settings = load_settings(port=port, host=host, database_url=database_url)
        return run_parts(
            [GatewayServer(find_url(settings.database_url), settings, name, fixed)], settings
        )
    binding = _of_this_process(fixed, database_url)

    async def serve() -> None:
        offer = Gateway(name, binding.outbox)
        await offer.load()  # A wrong name or flag ends the process here, with the fix.
        await serve_stdio(offer, binding)

    return uvloop.run(serve())
