"""Where a server is, with its variables read. This module does not need the SDK."""

import asyncio
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module

from oncebox.shared.schemas import Shape
from oncebox_core.catalog import McpServer, Scope, Template, walk
from oncebox_dispatcher.outbound.http import Route, route_for
from oncebox_dispatcher.outbound.oauth import Grant
from oncebox_dispatcher.outbound.requests import build_request
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets

_Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Program:
    command: tuple[str, ...] = field(repr=False)
    env: _Pairs = field(repr=False)
    cwd: str | None

    def executable(self) -> str:
        """It is looked for on the PATH that the catalog gives, or else on this process's."""
        name = self.command[0]
        if "/" in name:
            return name
        if found := shutil.which(name, path=dict(self.env).get("PATH")):
            return found
        raise Hold(f"There is no program {name} on the PATH. Install it, or give its whole path.")


@dataclass(frozen=True, slots=True)
class Site:
    url: str = field(repr=False)
    headers: _Pairs = field(repr=False)
    route: Route = field(repr=False)
    grant: Grant | None


def address_of(server: McpServer, secrets: Secrets) -> Program | Site:
    """Calls share a session only if this is equal, so a rotated secret starts a new one."""
    scope = Scope(secrets.variables, Shape({}, []), secrets.reveal)
    templates = (found for _, found in walk(server) if isinstance(found, Template))
    scope = secrets.connect(scope, (one for each in templates for one in each.expressions))
    if (endpoint := server.endpoint) is None:
        return Program(
            tuple(word.text(scope) for word in server.command or ()),
            tuple((name, value.text(scope)) for name, value in server.env.items()),
            server.cwd.text(scope) if server.cwd else None,
        )
    request = build_request(endpoint, scope, secrets)
    has_tls = request.url.startswith("https:") or endpoint.oauth2 is not None
    return Site(
        request.url,
        tuple(request.headers.items()),
        route_for(endpoint.tls, endpoint.proxy, scope, has_tls=has_tls),
        Grant.of(endpoint.oauth2, scope) if endpoint.oauth2 else None,
    )


@cache
def _load() -> None:
    with suppress(ModuleNotFoundError):  # Asking for a server then says what to install.
        import_module("oncebox_dispatcher.outbound.mcp_sessions")


async def load_sdk() -> None:
    if not _load.cache_info().currsize:
        await asyncio.to_thread(_load)
