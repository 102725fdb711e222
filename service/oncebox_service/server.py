"""The API and the console as a part of a process."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from oncebox._postgres.database import DATABASE_ERRORS
from oncebox.errors import OnceboxError
from oncebox_dispatcher.telemetry.logs import log, log_outage
from oncebox_service.api.app import create_app
from oncebox_service.console import add_console
from oncebox_service.runtime.backend import Backend
from oncebox_service.runtime.probes import cannot_listen
from oncebox_service.runtime.settings import Settings

_PROBE_SECONDS = 2


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process handles signals, for all its parts."""
        yield


class ApiServer:
    def __init__(self, database_url: str, settings: Settings) -> None:
        self._backend = Backend(database_url)
        app, host, port = create_app(self._backend, settings), settings.host, settings.port
        add_console(app, settings)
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

    async def _probe(self) -> None:
        try:
            await self._backend.run(lambda tx: tx.value("SELECT 1"))
            self._reaches_database = True
        except DATABASE_ERRORS as error:
            self._reaches_database = False
            log_outage("serve", error)
