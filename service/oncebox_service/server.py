"""The API and the console, or a gateway, as a part of a process."""

import asyncio
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from oncebox.errors import OnceboxError, Unavailable
from oncebox.shared.database import DATABASE_ERRORS
from oncebox_core.effects.follow_ups import public_url
from oncebox_dispatcher.telemetry import log, log_outage
from oncebox_service.api import create_app, mcp_app
from oncebox_service.api.gateway import GatewayEndpoint
from oncebox_service.backend import Backend
from oncebox_service.console import add_console
from oncebox_service.mcp import Fixed
from oncebox_service.mcp.gateway import NamedTools, Reach
from oncebox_service.mcp.relay import Connect
from oncebox_service.mcp.writes import Front
from oncebox_service.metrics import cannot_listen
from oncebox_service.settings import Settings

_PROBE_SECONDS = 2


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process handles signals, for all its parts."""
        yield


class _WebServer:
    def __init__(self, backend: Backend, app: FastAPI, settings: Settings) -> None:
        self._backend = backend
        host, port = settings.host, settings.port
        self._reaches_database = False
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=2048)
        except OSError as error:
            raise cannot_listen(host, port, "--port", error) from None
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{self._socket.getsockname()[1]}"
        # There is no access log, since a URL may hold a key or a bound field.
        config = uvicorn.Config(
            app,
            access_log=False,
            log_config=None,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=10,
        )
        self._server = _Uvicorn(config)

    @property
    def is_ready(self) -> bool:
        return self._server.started and self._reaches_database and not self._server.should_exit

    def stop(self) -> None:
        self._server.should_exit = True

    async def run(self) -> None:
        try:
            await self._probe()  # An outdated schema ends the process here, with the fix.
            log.info("serving", url=self.url)
            watching = asyncio.create_task(self._watch_database())
            await self._server.serve([self._socket])
            watching.cancel()
        finally:
            self._socket.close()
            await self._backend.close()

    async def _watch_database(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            with suppress(OnceboxError):
                await self._probe()

    async def _ask_database(self) -> None:
        await self._backend.run(lambda tx: tx.value("SELECT 1"))

    async def _probe(self) -> None:
        try:
            await self._ask_database()
            self._reaches_database = True
        except (Unavailable, *DATABASE_ERRORS) as error:
            self._reaches_database = False
            log_outage("serve", error)


def _gateway(
    backend: Backend,
    front: Front,
    database_url: str,
    settings: Settings,
    fixed: Fixed,
    connect: Connect | None = None,
) -> GatewayEndpoint:
    reach = Reach(front, database_url)
    named = NamedTools(reach, backend.outbox_for(None))
    return GatewayEndpoint(named, reach, settings.allowed_origins(), fixed, connect)


class ApiServer(_WebServer):
    """Only `oncebox up` gives it `gateways`, since those need the servers' credentials."""

    def __init__(
        self,
        database_url: str,
        settings: Settings,
        gateways: Collection[str] = (),
        fixed: Fixed | None = None,
    ) -> None:
        backend = Backend(database_url)
        fronts = [
            Front(name, lambda: database_url, lambda: public_url() or self.url) for name in gateways
        ]
        endpoints = {
            each.name: _gateway(backend, each, database_url, settings, fixed or Fixed())
            for each in fronts
        }
        app = create_app(backend, settings, endpoints)
        add_console(app, settings)
        super().__init__(backend, app, settings)


class GatewayServer(_WebServer):
    """Without `connect`, the catalog says where the server is."""

    def __init__(
        self,
        database_url: str,
        settings: Settings,
        front: Front,
        fixed: Fixed,
        connect: Connect | None = None,
    ) -> None:
        backend, self._front, self._needs_entry = Backend(database_url), front, connect is None
        endpoint = _gateway(backend, front, database_url, settings, fixed, connect)
        super().__init__(backend, mcp_app(backend, {"/mcp": endpoint}), settings)

    async def _ask_database(self) -> None:
        await super()._ask_database()
        if self._needs_entry and self._front.served is None:
            await self._front.load()
            self._front.require_entry()
