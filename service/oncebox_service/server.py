"""The API and the console, or a gateway, as a part of a process."""

import asyncio
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from oncebox.errors import OnceboxError
from oncebox.shared.database import DATABASE_ERRORS
from oncebox_dispatcher.telemetry import log, log_outage
from oncebox_service.api import create_app, mcp_app
from oncebox_service.api.mcp import McpEndpoint
from oncebox_service.backend import Backend
from oncebox_service.console import add_console
from oncebox_service.mcp import Fixed
from oncebox_service.mcp.gateway import Gateway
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
        except DATABASE_ERRORS as error:
            self._reaches_database = False
            log_outage("serve", error)


class ApiServer(_WebServer):
    """Only `oncebox up` gives it `gateways`, since those need the servers' credentials."""

    def __init__(
        self,
        database_url: str,
        settings: Settings,
        gateways: Collection[str] = (),
        fixed: Fixed | None = None,
    ) -> None:
        backend, origins = Backend(database_url), settings.allowed_origins()
        endpoints = {
            n: McpEndpoint(Gateway(n, backend.outbox_for(None)), origins, fixed) for n in gateways
        }
        app = create_app(backend, settings, endpoints)
        add_console(app, settings)
        super().__init__(backend, app, settings)


class GatewayServer(_WebServer):
    def __init__(self, database_url: str, settings: Settings, name: str, fixed: Fixed) -> None:
        backend = Backend(database_url)
        self._gateway = Gateway(name, backend.outbox_for(None))
        endpoint = McpEndpoint(self._gateway, settings.allowed_origins(), fixed)
        super().__init__(backend, mcp_app(backend, {"/mcp": endpoint}), settings)

    async def _ask_database(self) -> None:
        await self._gateway.load()
