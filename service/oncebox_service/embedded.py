"""A dispatcher inside an application, on a thread and an event loop of its own."""

import asyncio
import logging
import os
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Self

import structlog

from oncebox.shared.database import Database, connect, find_url
from oncebox_core import publishing
from oncebox_core.catalog import load_catalog
from oncebox_dispatcher.dispatcher import Dispatcher
from oncebox_dispatcher.telemetry import log_to_standard_logging
from oncebox_service import postgres
from oncebox_service.settings import load_settings


class DispatcherThread:
    """Leaving its block waits for the calls under way, and raises what the dispatcher raised."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._loop = dispatcher, asyncio.new_event_loop()
        self._ended: Future[None] = Future()

    def __enter__(self) -> Self:
        threading.Thread(target=self._run, name="oncebox-dispatcher", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._dispatcher.stop)
        try:
            self._ended.result()
        finally:
            if self._ended.done():
                self._loop.close()

    def _run(self) -> None:
        try:
            self._ended.set_result(self._loop.run_until_complete(self._dispatcher.run()))
        except BaseException as error:
            logging.getLogger("oncebox").error(
                "The dispatcher has stopped: %s", type(error).__name__
            )
            self._ended.set_exception(error)


class Dispatching:
    def __init__(
        self, file: str | os.PathLike[str] | None, database_url: str | None, *, may_loosen: bool
    ) -> None:
        self._file = None if file is None else Path(file)
        self._url, self._may_loosen = database_url, may_loosen

    def __enter__(self) -> Self:
        settings, url = load_settings(), find_url(self._url)
        catalog = load_catalog(self._file) if self._file else None
        if self._file and (folder := str(self._file.absolute().parent)) not in sys.path:
            sys.path.append(folder)
        postgres.migrate(url)
        if catalog:
            try:
                database = Database(engine := connect(url, 1))
                database.run(
                    publishing.apply, catalog, "oncebox:dispatching", may_loosen=self._may_loosen
                )
            finally:
                engine.dispose()
        if not structlog.is_configured():
            log_to_standard_logging()
        dispatcher = Dispatcher(
            url,
            lease_seconds=settings.lease,
            on_rewind=settings.on_rewind,
            state_folder=settings.state_folder,
        )
        self._thread = DispatcherThread(dispatcher).__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.__exit__()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.__exit__)
