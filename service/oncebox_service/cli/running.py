"""Commands that keep running. Their imports wait until then, so that the others start quickly."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from oncebox import InvalidInput
from oncebox.shared.database import CONSOLE_URL_FILE, PRIVATE_FOLDER, PRIVATE_URL_FILE, find_url
from oncebox_core import access
from oncebox_core.access import Role
from oncebox_core.catalog import load_catalog
from oncebox_service.cli import options
from oncebox_service.cli.setup import publish
from oncebox_service.settings import Settings, load_settings
from oncebox_service.terminal import complain, say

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
    database_url: options.DatabaseUrl = None,
    redis_url: options.RedisUrl = None,
) -> Settings:
    return load_settings(**locals())


@options.options_of(_settings, "port", "host", "database_url")
def demo(
    settings: Settings,
    serve: Annotated[
        bool, typer.Option("--serve", help="Then serve the console, with work to settle in it.")
    ] = False,
) -> None:
    from oncebox_service.demo import run_demo

    raise typer.Exit(not run_demo(settings, serve=serve))


@options.options_of(_settings, "port", "lease", *_EVERY_PROCESS)
def up(
    settings: Settings,
    file: options.CatalogFile = options.DEFAULT_CATALOG,
    replace: options.Replace = False,
    repeat_window: options.RepeatWindow = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Apply and restart when a file changes.")
    ] = False,
) -> None:
    from oncebox_service import postgres
    from oncebox_service.mcp import Fixed
    from oncebox_service.processes import exit_on_sigterm, run_parts
    from oncebox_service.server import ApiServer

    fixed = Fixed(
        repeat_window=options.duration("--repeat-window", repeat_window) if repeat_window else None
    )
    # Guards register their own kinds, so they need no catalog.
    catalog = None if file == options.DEFAULT_CATALOG and not file.exists() else load_catalog(file)
    servers = [
        n for n, each in (catalog.servers if catalog else {}).items() if "server" in each["kind"]
    ]
    options.import_from(Path.cwd(), file.parent)
    exit_on_sigterm()
    with ExitStack() as stack:
        url = settings.database_url
        if url is None:
            url = stack.enter_context(postgres.Cluster(PRIVATE_FOLDER)).url
            say(
                f"A private database is running. Its URL is in {PRIVATE_FOLDER / PRIVATE_URL_FILE},"
            )
            say("where `oncebox` commands and `oncebox.Outbox()` in this folder find it.")
        # No other dispatcher uses a private database, but the last run's may have been killed just now.
        postgres.migrate(url, drain=settings.database_url is None)
        if reload:
            serving = [word for word in sys.argv[1:] if word != "--reload"]
            applying = ["apply", str(file), *(["--replace"] if replace else [])]
            with suppress(SystemExit, KeyboardInterrupt):
                run_reloading(serving, applying, file, url)
            return
        if catalog:
            publish(catalog, url, may_loosen=replace)
        else:
            say(f"There is no {file}, so no catalog is applied. `oncebox init` writes one.")
        server = ApiServer(url, settings, servers, fixed)
        say(
            f"The console and the API are at {server.url}, and the API's docs at {server.url}/docs."
        )
        if PRIVATE_FOLDER.is_dir():  # Gateways on stdio find the console by this.
            (PRIVATE_FOLDER / CONSOLE_URL_FILE).write_text(server.url)
        for name in servers:
            say(f"The gateway to {name} is at {server.url}/mcp/{name}.")
        _print_first_token(url)
        run_parts([server, _dispatcher(url, settings)()], settings)


def _dispatcher(url: str, settings: Settings) -> "partial[Any]":
    from oncebox_dispatcher.dispatcher import Dispatcher

    lease, on_rewind, folder = settings.lease, settings.on_rewind, settings.state_folder
    return partial(Dispatcher, url, lease_seconds=lease, on_rewind=on_rewind, state_folder=folder)


def _print_first_token(url: str) -> None:
    with options.open_database(url) as database, database.transaction() as tx:
        is_first = not access.list_tokens(tx)
        secret = is_first and access.create_token(tx, "first", [Role.AGENT], options.actor())
    if secret:
        say(
            "A first token, for an agent. It is not shown again; `oncebox token create` makes more."
        )
        say(secret)


@options.options_of(_settings, "port", *_EVERY_PROCESS)
def serve(settings: Settings) -> None:
    from oncebox_service.processes import run_parts
    from oncebox_service.server import ApiServer

    run_parts([ApiServer(find_url(settings.database_url), settings)], settings)


@options.options_of(_settings, "lease", "redis_url", *_EVERY_PROCESS)
def dispatch(
    settings: Settings,
    kind: options.Kinds = None,
    except_kind: options.ExceptKinds = None,
    processes: Annotated[int, typer.Option(min=1, max=256, help="How many to run.")] = 1,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Exit once nothing is due or under way.")
    ] = False,
) -> None:
    from oncebox_service.processes import Supervisor, run_parts

    options.import_from(Path.cwd())
    make = partial(
        _dispatcher(find_url(settings.database_url), settings),
        until_idle=until_idle,
        redis_url=settings.redis_url,
        kinds=kind or (),
        except_kinds=except_kind or (),
    )
    dispatcher = make()  # One is made even for a supervisor, so that a bad URL is refused once.
    if processes == 1:
        run_parts([dispatcher], settings)
    else:
        supervisor = Supervisor(make, processes, settings)
        run_parts([supervisor], settings, supervisor.collector)


@options.options_of(_settings, "redis_url", *_EVERY_PROCESS)
def relay(settings: Settings) -> None:
    from oncebox_dispatcher.relay import Relay
    from oncebox_service.processes import run_parts

    if settings.redis_url is None:
        raise InvalidInput(
            "A relay needs Redis. Set ONCEBOX_REDIS_URL, here and for the dispatchers. "
            "Without Redis, dispatchers need no relay."
        )
    run_parts([Relay(find_url(settings.database_url), settings.redis_url)], settings)


# With `--reload`, the command is started anew whenever a catalog or a Python file changes.
_COMMAND = (sys.executable, "-m", "oncebox_service")
_WATCHED, _LOOK_SECONDS = (".py", ".yaml", ".yml", ".json"), 0.3
_PASSED_OVER = ("__pycache__", "node_modules", "site-packages")


def run_reloading(serving: Sequence[str], applying: Sequence[str], file: Path, url: str) -> None:
    """A change that cannot be applied leaves the running process as it is. This returns only by a signal."""
    # Python would take a file's cached bytecode for a change of equal size within the same second.
    env = os.environ | {"ONCEBOX_DATABASE_URL": url, "PYTHONDONTWRITEBYTECODE": "1"}
    seen = _stamps(folder := file.parent)
    while True:
        # In a session of its own, it gets only our signal, and not the terminal's as well.
        with subprocess.Popen([*_COMMAND, *serving], env=env, start_new_session=True) as server:
            try:
                while True:
                    seen = _await_change(folder, seen, server)
                    if not file.exists() or subprocess.call([*_COMMAND, *applying], env=env) == 0:
                        break
                    complain("Nothing has changed. Mend the file, and it is tried again.")
                say("Restarting, once the calls under way have ended.")
            finally:
                server.terminate()
                server.wait()


def _await_change(
    folder: Path, seen: dict[Path, int], server: subprocess.Popen[bytes]
) -> dict[Path, int]:
    has_ended = server.returncode is not None
    while (now := _stamps(folder)) == seen:
        time.sleep(_LOOK_SECONDS)
        if server.poll() is not None and not has_ended:
            has_ended = True
            complain("The server has stopped. It starts again when a file changes.")
    return now


def _stamps(folder: Path) -> dict[Path, int]:
    stamps = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if each[0] != "." and each not in _PASSED_OVER]
        for path in (Path(parent, name) for name in names if name.endswith(_WATCHED)):
            with suppress(OSError):  # An editor may be replacing it just now.
                stamps[path] = path.stat().st_mtime_ns
    return stamps
