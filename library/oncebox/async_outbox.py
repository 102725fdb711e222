"""The outbox for asyncio: `Outbox`'s own code, run through SQLAlchemy's greenlet bridge."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import cache, cached_property
from typing import Any, TypeVar

from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from oncebox._base import DEFAULT_DECISION, EffectRef
from oncebox._blocks import opening
from oncebox._entries import IntentLike
from oncebox._postgres.bridge import await_from_bridge, run_bridged
from oncebox._postgres.database import connect_async, find_url
from oncebox._postgres.handles import AsyncHandle, adapt_async
from oncebox._postgres.settling import ProviderReport
from oncebox._postgres.transactions import Transaction
from oncebox.models import (
    Amendment,
    Decision,
    Effect,
    Key,
    KindInfo,
    Receipt,
    ReportedOutcome,
    Settled,
)
from oncebox.outbox import Outbox
from oncebox.tools import Plan, Tools

T = TypeVar("T")
_is_awaited = ContextVar("oncebox_is_awaited", default=False)


class BridgedOutbox(Outbox):
    """An `Outbox` on an async engine. Its methods are called through `run_bridged`."""

    _loop: asyncio.AbstractEventLoop | None = None

    def _sleep(self, seconds: float) -> None:
        await_from_bridge(asyncio.sleep(seconds))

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
            return await run_bridged(call, *arguments)
        finally:
            _is_awaited.reset(token)

    def _for_a_call(self) -> Outbox:
        return self if self._loop is None or _is_awaited.get() else self._blocking

    @cached_property
    def _blocking(self) -> Outbox:
        return _BlockingOutbox(self.engine)


class _BlockingOutbox(Outbox):
    """For a call that cannot await, and may be blocking the very loop that its outbox's connections need.

    It has a pool like that of the user's engine, with the same way of connecting, on a loop of its own.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(
            Engine(engine.pool.recreate(), engine.dialect, engine.url, hide_parameters=True)
        )

    def _run(self, work: Callable[[Transaction], T]) -> T:
        running: Coroutine[Any, Any, T] = run_bridged(super()._run, work)
        return asyncio.run_coroutine_threadsafe(running, _private_loop(os.getpid())).result()


@cache
def _private_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """A forked process lacks its parent's threads, so each has a loop of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="oncebox", daemon=True).start()
    return loop


def _decide_async(decide: Callable[..., Decision], session: Any, *rest: Any) -> Awaitable[Decision]:
    return run_bridged(lambda: decide(None if session is None else adapt_async(session), *rest))


class AsyncOutbox:
    """As `Outbox`, for an `AsyncEngine`, `AsyncSession` or async psycopg connection."""

    def __init__(self, engine: AsyncEngine | str | None = None) -> None:
        if not isinstance(engine, AsyncEngine | str | None):
            raise TypeError(
                f"AsyncOutbox takes an AsyncEngine or a URL, not {type(engine).__name__}."
            )
        self.engine = engine if isinstance(engine, AsyncEngine) else connect_async(find_url(engine))
        self.bridged: Outbox = BridgedOutbox(self.engine.sync_engine)

    async def record(
        self,
        session: AsyncHandle,
        kind: str,
        key: Key,
        payload: Mapping[str, Any],
        *,
        run: Mapping[str, Any] | None = None,
        run_at: datetime | None = None,
        tenant: Key | None = None,
    ) -> Receipt:
        return await run_bridged(
            lambda: self.bridged.record(
                adapt_async(session), kind, key, payload, run=run, run_at=run_at, tenant=tenant
            )
        )

    async def record_many(
        self, session: AsyncHandle, effects: Iterable[IntentLike]
    ) -> list[Receipt]:
        return await run_bridged(lambda: self.bridged.record_many(adapt_async(session), effects))

    async def decide(
        self,
        session: AsyncHandle,
        key: Key,
        effects: Iterable[IntentLike],
        name: str = DEFAULT_DECISION,
        *,
        run: Mapping[str, Any] | None = None,
        tenant: Key | None = None,
    ) -> Decision:
        return await run_bridged(
            lambda: self.bridged.decide(
                adapt_async(session), key, effects, name, run=run, tenant=tenant
            )
        )

    async def decision(
        self, key: Key, name: str = DEFAULT_DECISION, *, tenant: Key | None = None
    ) -> Decision | None:
        return await run_bridged(self.bridged.decision, key, name, tenant=tenant)

    async def get(
        self,
        effect: EffectRef | None = None,
        *,
        kind: str | None = None,
        key: Key | None = None,
        tenant: Key | None = None,
    ) -> Effect | None:
        return await run_bridged(self.bridged.get, effect, kind=kind, key=key, tenant=tenant)

    async def effects(
        self, *, conversation: Key, kind: str | None = None, tenant: Key | None = None
    ) -> list[Effect]:
        return await run_bridged(
            self.bridged.effects, conversation=conversation, kind=kind, tenant=tenant
        )

    async def cancel(
        self, session: AsyncHandle, kind: str, key: Key, *, tenant: Key | None = None
    ) -> Amendment:
        return await run_bridged(
            lambda: self.bridged.cancel(adapt_async(session), kind, key, tenant=tenant)
        )

    async def reschedule(
        self,
        session: AsyncHandle,
        kind: str,
        key: Key,
        run_at: datetime,
        *,
        tenant: Key | None = None,
    ) -> Amendment:
        return await run_bridged(
            lambda: self.bridged.reschedule(adapt_async(session), kind, key, run_at, tenant=tenant)
        )

    async def settle(
        self,
        session: AsyncHandle,
        kind: str,
        reference: Key | None,
        outcome: ReportedOutcome,
        *,
        result: Any = None,
        provider_key: Key | None = None,
        reason: str | None = None,
        tenant: Key | None = None,
        occurred_at: datetime | None = None,
    ) -> Settled:
        report = ProviderReport(
            kind, reference, outcome, result, provider_key, reason, tenant, occurred_at
        )
        return await run_bridged(lambda: self.bridged.recorder.settle(adapt_async(session), report))

    async def wait(
        self,
        effect: EffectRef | None = None,
        timeout: float = 30.0,
        *,
        kind: str | None = None,
        key: Key | None = None,
        tenant: Key | None = None,
    ) -> Effect:
        return await run_bridged(
            self.bridged.wait, effect, timeout, kind=kind, key=key, tenant=tenant
        )

    async def kinds(self) -> list[KindInfo]:
        return await run_bridged(self.bridged.kinds)

    @opening
    async def plan(
        self,
        key: Key,
        bound: Mapping[str, Any] | None = None,
        *,
        kinds: Iterable[str] | None = None,
        name: str = DEFAULT_DECISION,
        run: Mapping[str, Any] | None = None,
        tenant: Key | None = None,
        resumed: bool = False,
    ) -> Plan[Awaitable[Decision]]:
        """Await it, or enter it with `async with`. Its `record` is awaited too."""
        plan = await run_bridged(
            self.bridged.plan,
            key,
            bound,
            kinds=kinds,
            name=name,
            run=run,
            tenant=tenant,
            resumed=resumed,
        )
        return plan.recording_with(_decide_async)

    @opening
    async def tools(
        self,
        key: Key,
        bound: Mapping[str, Any] | None = None,
        *,
        kinds: Iterable[str] | None = None,
        run: Mapping[str, Any] | None = None,
        wait: float | None = None,
        tenant: Key | None = None,
        name: str = DEFAULT_DECISION,
        resumed: bool = False,
    ) -> Tools:
        """Await them, or enter them with `async with`. Use `acall`, or a framework's async way."""
        return await run_bridged(
            self.bridged.tools,
            key,
            bound,
            kinds=kinds,
            run=run,
            wait=wait,
            tenant=tenant,
            name=name,
            resumed=resumed,
        )

    async def note(self, run_id: Key, *, tenant: Key | None = None, **note: Any) -> None:
        await run_bridged(self.bridged.note, run_id, tenant=tenant, **note)
