"""Commands that keep running. Their imports wait until then, so that the others start quickly."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from oncebox import AsyncOutbox
from oncebox.access import Role
from oncebox.source import DEFAULT_TOOL_WAIT_SECONDS
from oncebox.store import tokens
from oncebox.store.database import PRIVATE_FOLDER, PRIVATE_URL_FILE, find_url
from oncebox_service.cli.options import (
    DEFAULT_CATALOG,
    CatalogFile,
    DatabaseUrl,
    Kinds,
    actor,
    assignments,
    import_from,
    open_database,
)
from oncebox_service.cli.output import say
from oncebox_service.cli.setting_up import checked_catalog, publish
from oncebox_service.settings import load_settings

commands = typer.Typer()
_PANEL = "Run"

Lease = Annotated[
    str | None, typer.Option(help="How long a silent dispatcher keeps its effects. Default: 30s.")
]
Host = Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")]
Port = Annotated[int | None, typer.Option(help="The API's port. Default: 8477.")]
MetricsPort = Annotated[int | None, typer.Option(help="Serve /metrics, /healthz and /readyz.")]
LogLevel = Annotated[str | None, typer.Option(help="debug, info, warning or error.")]


@commands.command(rich_help_panel=_PANEL)
def demo(database_url: DatabaseUrl = None) -> None:
    """Run the worked examples against local stand-in providers."""
    from oncebox_service.demo import run_demo

    raise typer.Exit(not run_demo(load_settings(database_url=database_url).database_url))


@commands.command(rich_help_panel=_PANEL)
def up(
    file: CatalogFile = DEFAULT_CATALOG,
    port: Port = None,
    lease: Lease = None,
    host: Host = None,
    metrics_port: MetricsPort = None,
    log_level: LogLevel = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Migrate, apply, serve and dispatch. With no database URL, on a private one in .oncebox/."""
    from oncebox_dispatcher.executor import Dispatcher
    from oncebox_service import provision
    from oncebox_service.api.server import ApiServer
    from oncebox_service.cluster import Cluster
    from oncebox_service.process import exit_on_sigterm, run_parts

    settings = load_settings(
        port=port,
        lease=lease,
        host=host,
        metrics_port=metrics_port,
        log_level=log_level,
        database_url=database_url,
    )
    catalog = checked_catalog(file)
    import_from(Path.cwd(), file.parent)
    exit_on_sigterm()
    with ExitStack() as stack:
        url = settings.database_url
        if url is None:
            url = stack.enter_context(Cluster(PRIVATE_FOLDER)).url
            say(
                f"A private database is running. Its URL is in {PRIVATE_FOLDER / PRIVATE_URL_FILE},"
            )
            say("where `oncebox` commands and `oncebox.Outbox()` in this folder find it.")
        provision.migrate(url)
        publish(catalog, url)
        server = ApiServer(url, settings.host, settings.port)
        say(f"The API is at {server.url}, and its docs at {server.url}/docs.")
        _print_first_token(url)
        run_parts([server, Dispatcher(url, lease_seconds=settings.lease)], settings)


def _print_first_token(url: str) -> None:
    with open_database(url) as database, database.transaction() as db:
        secret = None if tokens.list_all(db) else tokens.create(db, "first", [Role.AGENT], actor())
    if secret:
        say(
            "A first token, for an agent. It is not shown again; `oncebox token create` makes more."
        )
        say(secret)


@commands.command(rich_help_panel=_PANEL)
def serve(
    port: Port = None,
    host: Host = None,
    metrics_port: MetricsPort = None,
    log_level: LogLevel = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Serve the HTTP API and MCP."""
    from oncebox_service.api.server import ApiServer
    from oncebox_service.process import run_parts

    settings = load_settings(
        port=port,
        host=host,
        metrics_port=metrics_port,
        log_level=log_level,
        database_url=database_url,
    )
    run_parts([ApiServer(find_url(settings.database_url), settings.host, settings.port)], settings)


@commands.command(rich_help_panel=_PANEL)
def mcp(
    key: Annotated[str | None, typer.Option(help="The input event's id.")] = None,
    bound: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=VALUE", help="A bound field. Repeatable.")
    ] = None,
    kind: Kinds = None,
    run: Annotated[str | None, typer.Option(help="The run's id.")] = None,
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds that a call waits for its result.")
    ] = DEFAULT_TOOL_WAIT_SECONDS,
    database_url: DatabaseUrl = None,
) -> None:
    """Serve MCP on standard input and output, for one event."""
    from oncebox_service.mcp_tools import Binding, serve_stdio

    binding = Binding(
        AsyncOutbox(database_url).bridged,
        kinds=kind or (),
        keys=[] if key is None else [key],
        bound=assignments("--bound", bound),
        run={"id": run} if run else None,
        wait=wait,
    )
    asyncio.run(serve_stdio(binding))


@commands.command(rich_help_panel=_PANEL)
def dispatch(
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Exit once nothing is due or under way.")
    ] = False,
    lease: Lease = None,
    host: Host = None,
    metrics_port: MetricsPort = None,
    log_level: LogLevel = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Carry out effects. Run as many of these as you like."""
    from oncebox_dispatcher.executor import Dispatcher
    from oncebox_service.process import run_parts

    settings = load_settings(
        lease=lease,
        host=host,
        metrics_port=metrics_port,
        log_level=log_level,
        database_url=database_url,
    )
    import_from(Path.cwd())
    url = find_url(settings.database_url)
    run_parts([Dispatcher(url, lease_seconds=settings.lease, until_idle=until_idle)], settings)
