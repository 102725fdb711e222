"""Commands that keep running. Their imports wait until then, so that the others start quickly."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from oncebox.store.database import PRIVATE_FOLDER, PRIVATE_URL_FILE, find_url
from oncebox_service.cli.options import DEFAULT_CATALOG, CatalogFile, DatabaseUrl
from oncebox_service.cli.output import say
from oncebox_service.cli.setting_up import checked_catalog, publish
from oncebox_service.settings import load_settings

commands = typer.Typer()
_PANEL = "Run"

Lease = Annotated[
    str | None, typer.Option(help="How long a silent dispatcher keeps its effects. Default: 30s.")
]
Host = Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")]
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
    lease: Lease = None,
    host: Host = None,
    metrics_port: MetricsPort = None,
    log_level: LogLevel = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Migrate, apply and dispatch. With no database URL, on a private one under .oncebox/."""
    from oncebox_dispatcher.executor import Dispatcher
    from oncebox_service import provision
    from oncebox_service.cluster import Cluster
    from oncebox_service.process import exit_on_sigterm, run_parts

    settings = load_settings(
        lease=lease,
        host=host,
        metrics_port=metrics_port,
        log_level=log_level,
        database_url=database_url,
    )
    catalog = checked_catalog(file)
    _import_from(Path.cwd(), file.parent)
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
        run_parts([Dispatcher(url, lease_seconds=settings.lease)], settings)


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
    _import_from(Path.cwd())
    url = find_url(settings.database_url)
    run_parts([Dispatcher(url, lease_seconds=settings.lease, until_idle=until_idle)], settings)


def _import_from(*folders: Path) -> None:
    """Let `python: module:function` name a module here. Installed packages come first."""
    sys.path += [str(folder.absolute()) for folder in folders]
