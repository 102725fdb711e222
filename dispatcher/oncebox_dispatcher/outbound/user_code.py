"""Load and call a function that the catalog names as `module:function`."""

import asyncio
import inspect
import pkgutil
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from msgspec import Struct

from oncebox.errors import Accepted, NotSent, Refused
from oncebox.shared.declarations import Declaration
from oncebox.shared.outcomes import Hold, said_by
from oncebox.shared.secrets import without_credential_shapes
from oncebox_dispatcher.telemetry import log, where_raised

_LONGEST_TRACEBACK = 8000
_IMPORT_AGAIN_SECONDS = 5
_IMPORT_PATIENCE_SECONDS = 20
_STILL_IMPORTING = f"importing it has taken over {_IMPORT_PATIENCE_SECONDS}s"


class Explained(Struct, frozen=True):
    """An exception's `message`, and a `sentence` that also says where the user's own code raised it."""

    message: str
    sentence: str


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


class UserFunction:
    def __init__(
        self,
        target: str,
        parameters: tuple[str, ...],
        threads: Threads,
        offered: tuple[str, ...] = (),
    ) -> None:
        self.keywords: list[str] = []  # These are the optional keywords that the function accepts.
        self._offered = offered
        self.threads = threads
        self.target = target
        self.is_async = False
        self._parameters = parameters
        self._function: Callable[..., Any] | None = None
        self._failure = "it is not imported yet"
        self._failed_at = -float("inf")
        self._importing: asyncio.Task[None] | None = None

    async def warm_up(self) -> None:
        """Import it in a thread, since an SDK may take seconds."""
        if self._function is not None:
            return
        if self._importing is None and time.monotonic() - self._failed_at > _IMPORT_AGAIN_SECONDS:
            self._importing = asyncio.create_task(self._await_import())
        if self._importing and self._failure != _STILL_IMPORTING:
            await asyncio.wait([self._importing], timeout=_IMPORT_PATIENCE_SECONDS)
            self._failure = _STILL_IMPORTING if self._importing else self._failure

    async def _await_import(self) -> None:
        self._failure = await self.threads.run(self._import)
        self._importing, self._failed_at = None, time.monotonic()

    def load(self) -> Callable[..., Any]:
        """Raises `Hold` while the function is not imported."""
        if self._function is None:
            raise Hold(f"The dispatcher cannot use {self.target}: {self._failure}.")
        return self._function

    def explain(self, error: BaseException, scrub: Callable[[str], str]) -> Explained:
        """Describe an exception that the function raised, and log its traceback, both without secrets."""
        text = without_credential_shapes(scrub("".join(traceback.format_exception(error))))
        log.error("a function raised", function=self.target, traceback=text[-_LONGEST_TRACEBACK:])
        module = getattr(self._function, "__module__", None) or self.target.partition(":")[0]
        own = [
            f" at {Path(frame.f_code.co_filename).name}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] == module.partition(".")[0]
        ]
        name, said = type(error).__name__, said_by(error, scrub)
        return Explained(name + said, f"{self.target} raised {name}{''.join(own[-1:])}{said}.")

    def _import(self) -> str:
        """Returns why the import failed, or an empty string."""
        try:
            function = self._find()
        except Hold as hold:
            return str(hold)
        except (ImportError, AttributeError) as error:
            return f"{error}. Install it, or start the dispatcher in its folder"
        except (Exception, SystemExit) as error:
            return f"importing it raised {where_raised(error)}"
        self._function, self.is_async = function, inspect.iscoroutinefunction(function)
        return ""

    def _find(self) -> Callable[..., Any]:
        """Import the function and check its signature, since a TypeError later would put an effect in doubt."""
        function: Callable[..., Any] = pkgutil.resolve_name(self.target)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise Hold("it is a generator. Use return, not yield")
        if isinstance(getattr(function, "declaration", None), Declaration):
            raise Hold("it has @oncebox.effect, so list its module under `include` instead")
        try:
            signature = inspect.signature(function)
            further = list(signature.parameters)[len(self._parameters) :]
            self.keywords = [name for name in self._offered if name in further]
            signature.bind(*self._parameters, **dict.fromkeys(self.keywords))
        except (TypeError, ValueError):
            raise Hold(
                f"it must be a function that takes ({', '.join(self._parameters)})"
            ) from None
        return function

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.load()
        returned = (
            function(*args, **kwargs)
            if self.is_async
            else await self.threads.run(partial(function, *args, **kwargs))
        )
        return await returned if inspect.isawaitable(returned) else returned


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
async def awaiting_its_threads() -> AsyncIterator[None]:
    """The block ends only once the work that it gave to `asyncio.to_thread` and the like has ended."""
    watched: list[Future[Any]] = []
    _handed_off.set(watched)
    try:
        yield
    finally:
        while not all(future.done() for future in watched):
            await asyncio.sleep(0.05)
