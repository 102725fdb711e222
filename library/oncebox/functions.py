"""`@oncebox.effect`, which makes an existing function a kind."""

import inspect
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, Protocol, cast, overload

from oncebox._base import BaseOutbox
from oncebox._functions.calls import Caller
from oncebox._functions.declarations import Declaration, Errors, declare
from oncebox._postgres import handles
from oncebox._postgres.bridge import run_bridged
from oncebox._recorder import Recorder
from oncebox.async_outbox import AsyncOutbox
from oncebox.models import Intent, Key


class EffectFunction(Protocol):
    """Calling it records. Only a dispatcher runs `body`."""

    __name__: str
    body: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def at(self, run_at: datetime, /, *args: Any, **kwargs: Any) -> Any:
        """As calling it, for an effect that is not sent before `run_at`."""

    def record(self, session: Any, key: Key | None = None, /, **fields: Any) -> Any:
        """Record it with no block and no model. The receipt is awaited if the session is async."""


@overload
def effect(function: Callable[..., Any], /, **keys: Any) -> EffectFunction: ...
@overload
def effect(
    *, name: str | None = None, refused: Errors = (), not_sent: Errors = (), **keys: Any
) -> Callable[[Callable[..., Any]], EffectFunction]: ...
def effect(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    refused: Errors = (),
    not_sent: Errors = (),
    **keys: Any,
) -> Any:
    """Make a function a kind. Any key of the catalog can be given, and `repeat` must be.

    Listing an exception in `refused` or `not_sent` promises that the whole function did nothing.
    """
    if function is None:
        return partial(effect, name=name, refused=refused, not_sent=not_sent, **keys)
    return _stand_in(declare(function, name, refused, not_sent, keys))


def _stand_in(declaration: Declaration) -> EffectFunction:
    """Frameworks need a real function. It has no `__wrapped__`, by which some would find the body."""
    caller, body = Caller(declaration), declaration.body

    def sync_tool(*args: Any, **kwargs: Any) -> Any:
        return caller.call(None, *args, **kwargs)

    async def async_tool(*args: Any, **kwargs: Any) -> Any:
        return await caller.acall(None, *args, **kwargs)

    is_async = inspect.iscoroutinefunction(body)
    tool: Any = async_tool if is_async else sync_tool
    tool.__name__ = tool.__qualname__ = declaration.name
    tool.__module__ = body.__module__
    tool.__doc__ = (
        declaration.docstring
        or declaration.keys.get("description")
        or f"{declaration.name.replace('_', ' ').capitalize()}."
    )
    tool.__signature__ = caller.signature
    annotations = {name: each.annotation for name, each in caller.signature.parameters.items()}
    tool.__annotations__ = annotations | {"return": Any}
    tool.declaration, tool.body = declaration, body
    tool.at = caller.acall if is_async else caller.call
    tool.record = partial(_record, declaration, Recorder(validates=False))
    return cast(EffectFunction, tool)


def _record(
    declaration: Declaration, recorder: Recorder, session: Any, key: Any = None, /, **fields: Any
) -> Any:
    """With an outbox or a client in place of the session, it commits by itself."""
    parameters = declaration.parameters
    # These are options of the record, unless the function has a parameter of the same name.
    options = ("key", "run", "run_at", "tenant")
    given = {n: fields.pop(n, None) for n in options if n not in parameters.fields}
    key = given.get("key") if key is None else key
    payload = parameters.payload(fields)
    intent = Intent(declaration.name, payload, key, *map(given.get, options[1:]))
    if isinstance(session, BaseOutbox):
        return session.commit(intent)
    if isinstance(session, AsyncOutbox):
        return run_bridged(session.bridged.commit, intent)
    if handles.is_async(session):
        return run_bridged(lambda: recorder.record(handles.adapt_async(session), intent))
    return recorder.record(handles.adapt(session), intent)
