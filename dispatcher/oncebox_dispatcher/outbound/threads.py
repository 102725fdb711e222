"""Threads for synchronous functions. They are reused, since each may hold a database connection."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any

from oncebox.errors import Accepted, NotSent, Refused

_Ending = Future[tuple[Any, BaseException | None]]
_Inbox = SimpleQueue[tuple[Callable[[], Any], _Ending] | None]


class Threads:
    """A call gets an idle thread or a new one, so its callers must bound how many run at once.

    The standard pool would queue a call past its lease, and a hanging one would hold up the exit.
    """

    def __init__(self) -> None:
        self._all: list[_Inbox] = []
        self._idle: list[_Inbox] = []

    @property
    def busy(self) -> int:
        return len(self._all) - len(self._idle)

    async def run(self, call: Callable[[], Any]) -> Any:
        ending: _Ending = Future()
        ending.set_running_or_notify_cancel()
        (self._idle.pop() if self._idle else self._start()).put((call, ending))
        returned, error = await asyncio.wrap_future(ending)
        if error is not None:
            raise error
        return returned

    def close(self) -> None:
        for inbox in self._all:
            inbox.put(None)

    def _start(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        threading.Thread(target=self._serve, args=[inbox], daemon=True).start()
        self._all.append(inbox)
        return inbox

    def _serve(self, inbox: _Inbox) -> None:
        while work := inbox.get():
            call, ending = work
            outcome = _outcome(call)
            self._idle.append(inbox)
            ending.set_result(outcome)
        _close_djangos_connections()


def _outcome(call: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return call(), None
    except BaseException as error:
        if not isinstance(error, NotSent | Refused | Accepted):
            _close_djangos_connections()
        return None, error


def _close_djangos_connections() -> None:
    """Django reconnects only between requests, so a lost connection would fail every later call."""
    if database := sys.modules.get("django.db"):
        with suppress(Exception):
            database.connections.close_all()


_handed_off: ContextVar[list[Future[Any]] | None] = ContextVar("oncebox_handed_off", default=None)


class WatchedExecutor(ThreadPoolExecutor):
    """The event loop's own pool. Cancelling a task does not stop the work that it has put here."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        if (watched := _handed_off.get()) is not None:
            watched.append(future)
        return future


@asynccontextmanager
async def outlasting_its_threads() -> AsyncIterator[None]:
    """The block ends only once the work that it gave to `asyncio.to_thread` and the like has ended."""
    watched: list[Future[Any]] = []
    _handed_off.set(watched)
    try:
        yield
    finally:
        while not all(future.done() for future in watched):
            await asyncio.sleep(0.05)
