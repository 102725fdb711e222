"""Commands that keep running. Their imports wait until then, so that the others start quickly."""

import asyncio
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from oncebox import AsyncOutbox, InvalidInput
from oncebox._base import DEFAULT_TOOL_WAIT_SECONDS
from oncebox._postgres.database import PRIVATE_FOLDER, PRIVATE_URL_FILE, find_url
from oncebox_core.store.access import tokens
from oncebox_core.store.access.callers import Role
from oncebox_service.cli.options import (
    DEFAULT_CATALOG,
    CatalogFile,
    DatabaseUrl,
    ExceptKinds,
    Kinds,
    RedisUrl,
    actor,
    assignments,
    import_from,
    open_database,
    options_of,
)
from oncebox_service.cli.setting_up import checked_catalog, publish
from oncebox_service.presenting.terminal import say
from oncebox_service.runtime.settings import Settings, load_settings

commands = typer.Typer()
_PANEL = "Run"

_EVERY_PROCESS = ("host", "metrics_port", "log_level", "database_url")


def _flag(meaning: str) -> Any:
    return typer.Option(help=meaning)


def _settings(
    port: Annotated[int | None, _flag("The API's port. Default: 8477.")] = None,
    lease: Annotated[
        str | None, _flag("How long a silent dispatcher keeps its effects. Default: 30s.")
    ] = None,
    host: Annotated[str | None, _flag("The address to listen on. Default: 127.0.0.1.")] = None,
    metrics_port: Annotated[int | None, _flag("Serve /metrics, /healthz and /readyz.")] = None,
    log_level: Annotated[str | None, _flag("debug, info, warning or error.")] = None,
    database_url: DatabaseUrl = None,
    redis_url: RedisUrl = None,
) -> Settings:
    return load_settings(**locals())


@commands.command(rich_help_panel=_PANEL)
@options_of(_settings, "port", "host", "database_url")
def demo(
    settings: Settings,
    serve: Annotated[
        bool, typer.Option("--serve", help="Then serve the console, with work to settle in it.")
    ] = False,
) -> None:
    """Run the worked examples against local stand-in providers."""
    from oncebox_service.demo import run_demo

    raise typer.Exit(not run_demo(settings, serve=serve))


@commands.command(rich_help_panel=_PANEL)
@options_of(_settings, "port", "lease", *_EVERY_PROCESS)
def up(settings: Settings, file: CatalogFile = DEFAULT_CATALOG) -> None:
    """Migrate, apply, serve and dispatch. With no database URL, on a private one in .oncebox/."""
    from oncebox_dispatcher.dispatcher import Dispatcher
    from oncebox_service.postgres import provision
    from oncebox_service.postgres.cluster import Cluster
    from oncebox_service.runtime.process import exit_on_sigterm, run_parts
    from oncebox_service.server import ApiServer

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
        server = ApiServer(url, settings)
        say(
            f"The console and the API are at {server.url}, and the API's docs at {server.url}/docs."
        )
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
@options_of(_settings, "port", *_EVERY_PROCESS)
def serve(settings: Settings) -> None:
    """Serve the HTTP API, MCP and the console."""
    from oncebox_service.runtime.process import run_parts
    from oncebox_service.server import ApiServer

    run_parts([ApiServer(find_url(settings.database_url), settings)], settings)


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
    from oncebox_service.mcp.tools import Binding, serve_stdio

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
@options_of(_settings, "lease", "redis_url", *_EVERY_PROCESS)
def dispatch(
    settings: Settings,
    kind: Kinds = None,
    except_kind: ExceptKinds = None,
    processes: Annotated[int, typer.Option(min=1, max=256, help="How many to run.")] = 1,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Exit once nothing is due or under way.")
    ] = False,
) -> None:
    """Carry out effects. Run as many of these as you like. With Redis, they are Dramatiq workers."""
    from oncebox_dispatcher.dispatcher import Dispatcher
    from oncebox_service.runtime.process import run_parts
    from oncebox_service.runtime.supervisor import Pool

    import_from(Path.cwd())
    make = partial(
        Dispatcher,
        find_url(settings.database_url),
        lease_seconds=settings.lease,
        until_idle=until_idle,
        redis_url=settings.redis_url,
        kinds=kind or (),
        except_kinds=except_kind or (),
    )
    dispatcher = make()  # In a pool too, so that a bad URL is refused once.
    if processes == 1:
        run_parts([dispatcher], settings)
    else:
        pool = Pool(make, processes, settings)
        run_parts([pool], settings, pool.collector)


@commands.command(rich_help_panel=_PANEL)
@options_of(_settings, "redis_url", *_EVERY_PROCESS)
def relay(settings: Settings) -> None:
    """Tell dispatchers, through Redis, which kinds have due work. Two relays are harmless."""
    from oncebox_dispatcher.wakeup.relay import Relay
    from oncebox_service.runtime.process import run_parts

    if settings.redis_url is None:
        raise InvalidInput(
            "A relay needs Redis. Set ONCEBOX_REDIS_URL, here and for the dispatchers. "
            "Without Redis, dispatchers need no relay."
        )
    run_parts([Relay(find_url(settings.database_url), settings.redis_url)], settings)
