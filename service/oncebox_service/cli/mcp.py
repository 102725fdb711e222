"""The commands that serve MCP: the outbox's own tools, a gateway to another server's, and `wrap`."""

import asyncio
import os
import re
import socket
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oncebox import AsyncOutbox
from oncebox.errors import InvalidInput
from oncebox.shared.database import (
    CONSOLE_URL_FILE,
    PRIVATE_FOLDER,
    PRIVATE_URL_FILE,
    find_url,
    parse_url,
)
from oncebox.shared.limits import checked_name
from oncebox.shared.models import fresh_id
from oncebox.shared.tenants import checked_tenant
from oncebox_service import host_environment
from oncebox_service.cli import options
from oncebox_service.mcp import Binding, Fixed, OwnTools, serve_stdio, wrapping
from oncebox_service.terminal import say

if TYPE_CHECKING:
    from oncebox_service.__main__ import EarlyServer
    from oncebox_service.mcp.relay import Connect
    from oncebox_service.mcp.writes import Front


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


UrlFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="A file that holds the database's URL, such as .oncebox/url."
    ),
]
Observe = Annotated[bool, typer.Option("--observe", help="Let every call run, and only record it.")]


@options.options_of(_fixed)
def gateway(
    fixed: Fixed,
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="What to call the server. Its kinds are NAME_TOOL.")],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]", help="Its program. Default: as the catalog says."
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(envvar=wrapping.URL_VARIABLE, help="Or its Streamable HTTP endpoint."),
    ] = None,
    header: options.Headers = None,
    observe: Observe = False,
    repeat_window: options.RepeatWindow = None,
    caller: Annotated[
        str | None, typer.Option(help="Who calls, on stdio. Default: USER@MACHINE.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="Serve Streamable HTTP, at /mcp. Default: stdio.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")
    ] = None,
    database_url: options.DatabaseUrl = None,
    database_url_file: UrlFile = None,
) -> None:
    import uvloop

    from oncebox_service.mcp.writes import Front

    if not re.fullmatch(r"(?!oncebox(_|$))[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise InvalidInput(
            "NAME has a letter, then letters, digits, _ or -, as in `oncebox gateway git -- COMMAND`."
        )
    window = options.duration("--repeat-window", repeat_window) if repeat_window else None
    fixed = replace(
        fixed, repeat_window=window, caller="" if caller is None else checked_name("caller", caller)
    )
    early: EarlyServer | None = context.obj
    connect, address = _given_way(command, url, header or [], early)
    if connect:
        fixed.require_transparent()
    front = Front(
        name,
        partial(find_url, database_url, database_url_file),
        partial(_console_url, database_url_file),
        address=repr(address),
        observes=observe,
    )
    if port is None:
        serving = _serve_stdio(front, fixed, connect, early)
        return early.runner.run(serving) if early else uvloop.run(serving)
    from oncebox_service.processes import run_parts
    from oncebox_service.server import GatewayServer
    from oncebox_service.settings import load_settings

    settings = load_settings(port=port, host=host, database_url=database_url)
    return run_parts([GatewayServer(front.find_url(), settings, front, fixed, connect)], settings)


def _given_way(
    command: list[str] | None, url: str | None, headers: list[str], early: "EarlyServer | None"
) -> tuple["Connect | None", object]:
    """The way to the server, and what tells it from another of its name, such as one for staging."""
    from oncebox_service.mcp import relay

    if (command and url) or (headers and not url):
        raise InvalidInput("Give either --url URL with any --header, or -- COMMAND.")
    if command:
        address = [command, Path.cwd(), relay.lasting_environment()]
        started = early.streams() if early else None
        return partial(relay.to_command, command, host_environment(), started=started), address
    if not url:
        return None, None
    if not url.startswith(("http://", "https://")):
        raise InvalidInput(
            "--url must start with http:// or https://. For a program, write -- COMMAND."
        )
    prefix = wrapping.HEADER_PREFIX
    given = {
        name.removeprefix(prefix): value
        for name, value in os.environ.items()
        if name.startswith(prefix)
    }
    given |= dict(map(options.header, headers))
    return partial(relay.to_url, url, given), [url, sorted(given.items())]


def _console_url(url_file: Path | None) -> str:
    if public := os.environ.get("ONCEBOX_PUBLIC_URL", "").strip().rstrip("/"):
        return public
    with suppress(OSError):
        return (
            ((url_file.parent if url_file else PRIVATE_FOLDER) / CONSOLE_URL_FILE)
            .read_text()
            .strip()
        )
    return "http://127.0.0.1:8477"


async def _serve_stdio(
    front: "Front", fixed: Fixed, connect: "Connect | None", early: "EarlyServer | None"
) -> None:
    from oncebox_service.mcp.relay import relay_stdio
    from oncebox_service.mcp.writes import Host

    following = await front.follow()
    if connect is None and front.served is None:
        # A wrong name, or a database that is away, ends the process here with the fix.
        await front.load()
    if connect is None or not front.offers_all:
        # These are imported only for a server of the catalog, since they are slow to load.
        from oncebox_service.mcp.gateway import NamedTools, Reach

        reach = Reach(front, front.find_url())
        if not front.offers_all:
            if early:
                await early.stop()
            binding = _of_this_process(fixed, front.find_url())
            await (named := NamedTools(reach, binding.outbox)).load()
            return await serve_stdio(named, binding)
        reach.server()
        connect = partial(reach.connect, fixed.tenant, is_hosts_own=True)
    fixed.require_transparent()
    caller = fixed.caller or f"{options.actor().removeprefix('user:')}@{socket.gethostname()}"
    with ExitStack() as stack:
        stack.callback(following.cancel)
        await relay_stdio(front, Host(caller, tenant=fixed.tenant), fixed, connect)


def wrap(
    file: Annotated[Path, typer.Argument(help="A host's MCP configuration, such as mcp.json.")],
    undo: Annotated[bool, typer.Option("--undo", help="Take the gateways out.")] = False,
    observe: Observe = False,
    database_url_file: UrlFile = None,
) -> None:
    script = Path(sys.executable).with_name("oncebox")
    program = [str(script)] if script.exists() else [sys.executable, "-m", "oncebox_service"]
    flags = (
        [] if undo else [*_database_flags(database_url_file), *(["--observe"] if observe else [])]
    )
    done = wrapping.rewrite(file, None if undo else program, flags)
    for name, reason in done.left_alone:
        say(f"Left {name} alone: {reason}.")
    if done.changed:
        what = "Took the gateway out of" if undo else "Put a gateway in front of"
        say(f"{what} {', '.join(done.changed)}. Restart the host.")
    if done.backup:
        say(f"The file as it was is {done.backup}. It has the same secrets, so do not commit it.")


def _database_flags(url_file: Path | None) -> list[str]:
    """A host starts its servers in any folder, and without the shell's variables."""
    if url_file is None and (url := os.environ.get("ONCEBOX_DATABASE_URL")):
        if not any("password" in name for name in parse_url(url)):
            return ["--database-url", url]
        raise InvalidInput(
            "ONCEBOX_DATABASE_URL has a password, which must not go into the host's file. Put the URL in a "
            "file that only you can read, and pass --database-url-file FILE."
        )
    find_url(None, url_file)
    return ["--database-url-file", str((url_file or PRIVATE_FOLDER / PRIVATE_URL_FILE).absolute())]
