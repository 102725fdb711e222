"""Load and call a function that the catalog names as `module:function`."""

import asyncio
import inspect
import pkgutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.telemetry.logs import where_raised

_IMPORT_AGAIN_SECONDS = 5


class UserFunction:
    def __init__(self, target: str, parameters: tuple[str, ...]) -> None:
        self.target = target
        self.is_async = False
        self._parameters = parameters
        self._function: Callable[..., Any] | None = None
        self._failure = "it is not imported yet"
        self._failed_at = -float("inf")

    async def warm_up(self) -> None:
        """Import it in a thread, since an SDK may take seconds."""
        if self._function is None and time.monotonic() - self._failed_at > _IMPORT_AGAIN_SECONDS:
            self._failure = await _in_thread(self._import, ())
            self._failed_at = time.monotonic()

    def load(self) -> Callable[..., Any]:
        """Raises `Hold` while the function is not imported."""
        if self._function is None:
            raise Hold(f"The dispatcher cannot use {self.target}: {self._failure}.")
        return self._function

    def _import(self) -> str:
        """Returns why the import failed, or an empty string."""
        try:
            function = pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError) as error:
            return f"{error}. Install it, or start the dispatcher in its folder"
        except (Exception, SystemExit) as error:
            return f"importing it raised {where_raised(error)}"
        # Calling either of these wrongly would look like a call that reached the provider.
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            return "it is a generator. Use return, not yield"
        try:
            inspect.signature(function).bind(*self._parameters)
        except (TypeError, ValueError):
            return f"it must be a function that takes ({', '.join(self._parameters)})"
        self._function, self.is_async = function, inspect.iscoroutinefunction(function)
        return ""

    async def __call__(self, *arguments: Any) -> Any:
        function = self.load()
        returned = function(*arguments) if self.is_async else await _in_thread(function, arguments)
        return await returned if inspect.isawaitable(returned) else returned


async def _in_thread(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Each call gets a thread, since a pool would queue it past its lease, and hold up the exit."""
    ending: Future[tuple[Any, BaseException | None]] = Future()
    ending.set_running_or_notify_cancel()

    def run() -> None:
        try:
            ending.set_result((function(*arguments), None))
        except BaseException as error:
            ending.set_result((None, error))

    threading.Thread(target=run, daemon=True).start()
    returned, error = await asyncio.wrap_future(ending)
    if error is not None:
        raise error
    return returned
