"""The outbox for asyncio: `Outbox`'s own code, run through SQLAlchemy's greenlet bridge."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from functools import cache, cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from oncebox._blocks import opening
from oncebox.outbox import Outbox
from oncebox.shared import transactions
from oncebox.shared.database import connect_async, find_url
from oncebox.shared.models import Decision
from oncebox.tools import Plan, Tools

P = ParamSpec("P")
T = TypeVar("T")
_is_awaited = ContextVar("oncebox_is_awaited", default=False)


class BridgedOutbox(Outbox):
    """An `Outbox` on an async engine. Its methods are called through `run_bridged`."""

    _loop: asyncio.AbstractEventLoop | None = None

    def _sleep(self, seconds: float) -> None:
        transactions.await_from_bridge(asyncio.sleep(seconds))

    def tools(self, *args: Any, **kwargs: Any) -> Tools:
        self._loop = asyncio.get_running_loop()
        return super().tools(*args, **kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Plan[Decision]:
        self._loop = asyncio.get_running_loop()
        return super().plan(*args, **kwargs)

    async def _run_async(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Some frameworks run an async tool on a loop of its own, where our connections cannot go."""
        if self._loop not in (None, asyncio.get_running_loop()):
            return await super()._run_async(call, *arguments)
        token = _is_awaited.set(True)
        try:
            return await transactions.run_bridged(call, *arguments)
        finally:
            _is_awaited.reset(token)

    def for_a_call(self) -> Outbox:
        return self if self._loop is None or _is_awaited.get() else self._blocking

    @cached_property
    def _blocking(self) -> Outbox:
        blocking = _BlockingOutbox(self.engine)
        blocking.own_url = self.own_url
        return blocking


class _BlockingOutbox(Outbox):
    """For a call that cannot await, and may be blocking the very loop that its outbox's connections need.

    It has a pool like that of the user's engine, with the same way of connecting, on a loop of its own.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(
            Engine(engine.pool.recreate(), engine.dialect, engine.url, hide_parameters=True)
        )

    def _run(self, work: Callable[[transactions.Transaction], T]) -> T:
        running: Coroutine[Any, Any, T] = transactions.run_bridged(super()._run, work)
        return asyncio.run_coroutine_threadsafe(running, _private_loop(os.getpid())).result()


@cache
def _private_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """A forked process lacks its parent's threads, so each has a loop of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="oncebox", daemon=True).start()
    return loop


def _awaited(
    method: Callable[Concatenate[Outbox, P], T],
) -> Callable[Concatenate["AsyncOutbox", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def awaited(self: "AsyncOutbox", /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound: Callable[P, T] = getattr(self.bridged, method.__name__)
        return await transactions.run_bridged(lambda: bound(*args, **kwargs))

    return awaited


def _in_session(
    method: Callable[Concatenate[Outbox, Any, P], T],
) -> Callable[Concatenate["AsyncOutbox", transactions.AsyncHandle, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def awaited(self: "AsyncOutbox", /, session: Any, *args: P.args, **kwargs: P.kwargs) -> T:
        return await transactions.run_bridged(
            lambda: method(self.bridged, transactions.adapt_async(session), *args, **kwargs)
        )

    return awaited  # type: ignore[return-value]  # Concatenate cannot say that `session` has a name.


def _planning(
    method: Callable[Concatenate[Outbox, P], Plan[Decision]],
) -> Callable[Concatenate["AsyncOutbox", P], Coroutine[Any, Any, Plan[Awaitable[Decision]]]]:
    """The plan's `record` is awaited too."""

    def decide_async(
        decide: Callable[..., Decision], session: Any, *rest: Any
    ) -> Awaitable[Decision]:
        return transactions.run_bridged(
            lambda: decide(None if session is None else transactions.adapt_async(session), *rest)
        )

    @wraps(method)
    async def plan(self: "AsyncOutbox", /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return (await _awaited(method)(self, *args, **kwargs)).recording_with(decide_async)

    return plan


class AsyncOutbox:
    """As `Outbox`, for an `AsyncEngine`, `AsyncSession` or async psycopg connection."""

    def __init__(self, engine: AsyncEngine | str | None = None) -> None:
        if not isinstance(engine, AsyncEngine | str | None):
            raise TypeError(
                f"AsyncOutbox takes an AsyncEngine or a URL, not {type(engine).__name__}."
            )
        url = None if isinstance(engine, AsyncEngine) else find_url(engine)
        self.engine = engine if isinstance(engine, AsyncEngine) else connect_async(url or "")
        self.bridged = BridgedOutbox(self.engine.sync_engine)
        self.bridged.own_url = url

    @property
    def for_guards(self) -> Outbox:
        """An outbox on the same database that any thread can use."""
        return self.bridged._blocking  # noqa: SLF001

    record = _in_session(Outbox.record)
    record_many = _in_session(Outbox.record_many)
    decide = _in_session(Outbox.decide)
    cancel = _in_session(Outbox.cancel)
    reschedule = _in_session(Outbox.reschedule)
    settle = _in_session(Outbox.settle)
    decision = _awaited(Outbox.decision)
    get = _awaited(Outbox.get)
    effects = _awaited(Outbox.effects)
    wait = _awaited(Outbox.wait)
    kinds = _awaited(Outbox.kinds)
    note = _awaited(Outbox.note)
    # Await these two, or enter them with `async with`. Use `acall`, or a framework's async way.
    tools = opening(_awaited(Outbox.tools))
    plan = opening(_planning(Outbox.plan))
