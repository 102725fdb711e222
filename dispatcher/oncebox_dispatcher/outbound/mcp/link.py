"""One session with a server, from its start to its end."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

from mcp import Client, ClientSession, types

from oncebox._version import VERSION
from oncebox_core.durations import format_duration
from oncebox_dispatcher.outbound.mcp.child import Child
from oncebox_dispatcher.outbound.mcp.web import Web, Wire, current_wire
from oncebox_dispatcher.outcomes import Hold, NotSent

_IDLE_SECONDS = 600
_FAREWELL_SECONDS = 2

# What these log may quote a URL, a credential or a server's answer.
for _name in ("mcp.client", "client", "httpx2"):
    logging.getLogger(_name).setLevel(logging.CRITICAL + 1)


class Link:
    """It lives in a task of its own, since the SDK must be left in the task that entered it.

    `tools` is what the server last listed. Once retired, it ends when its last call has.
    """

    def __init__(self, make_way: Callable[[], Child | Web], seconds: float) -> None:
        self.tools: dict[str, types.Tool] = {}
        self.listed_at = -1e9
        self.calls = 0
        self._is_retired = False
        self._used_at = time.monotonic()
        self._way: Child | Web | None = None
        self._session: asyncio.Future[ClientSession | NotSent] = asyncio.Future()
        self._ending = asyncio.Event()
        self._task = asyncio.create_task(self._live(make_way, seconds), context=Context())

    @property
    def is_usable(self) -> bool:
        has_hung_up = isinstance(self._way, Child) and self._way.has_hung_up.is_set()
        return not (self._is_retired or (has_hung_up and self._session.done()))

    @property
    def questions(self) -> int:
        return self._way.questions if self._way else 0

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    async def session(self) -> ClientSession | NotSent:
        return await asyncio.shield(self._session)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.calls += 1
        try:
            yield
        finally:
            self.calls, self._used_at = self.calls - 1, time.monotonic()
            if self._is_retired:
                self.retire()

    def retire(self) -> None:
        self._is_retired = True
        if not self.calls:
            self._ending.set()

    async def ended(self) -> None:
        await asyncio.wait([self._task])

    async def close(self) -> None:
        self._is_retired = True
        self._ending.set()
        await self.ended()

    async def _live(self, make_way: Callable[[], Child | Web], seconds: float) -> None:
        current_wire.set(wire := Wire(seconds))
        why = "It was stopped."
        try:
            # Some older servers exit when they are asked for the newer handshake.
            for mode in ("auto", "legacy"):
                self._way = way = make_way()
                error = await self._run(way, mode, seconds)
                if self._session.done() or error is None:
                    break
                why = _why_not(error, way, wire, seconds)
                if isinstance(way, Web) or isinstance(error, Hold | TimeoutError):
                    break
        except Hold as hold:
            why = str(hold)
        finally:
            self._is_retired = True
            if not self._session.done():
                self._session.set_result(NotSent(why))

    async def _run(self, way: Child | Web, mode: str, seconds: float) -> BaseException | None:
        """Returns what ended the session, unless that was asked for."""
        holding = asyncio.create_task(self._hold(way, mode))
        ending = asyncio.create_task(self._ending.wait())
        endings: list[asyncio.Future[Any]] = [holding, ending]
        try:
            await asyncio.wait(
                [*endings, self._session], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
            if isinstance(way, Child):
                endings.append(asyncio.create_task(way.has_hung_up.wait()))
            while self._session.done() and not any(each.done() for each in endings):
                await asyncio.wait(
                    endings, timeout=_IDLE_SECONDS / 10, return_when=asyncio.FIRST_COMPLETED
                )
                if time.monotonic() - self._used_at > _IDLE_SECONDS and not self.calls:
                    self.retire()
            if not self._session.done():
                if holding.done():
                    return holding.exception()
                return None if ending.done() else TimeoutError()
            self.retire()
            await asyncio.wait([holding], timeout=_FAREWELL_SECONDS)
            return None
        finally:
            for each in endings:
                each.cancel()
            await asyncio.gather(*endings, return_exceptions=True)
            if isinstance(way, Child):
                await way.end()

    async def _hold(self, way: Child | Web, mode: str) -> None:
        async with Client(
            way.transport(),
            mode=mode,
            client_info=types.Implementation(name="oncebox", version=VERSION),
            message_handler=self._notice,
            validate_tool_results=False,
            cache=None,
        ) as client:
            self._session.set_result(client.session)
            await self._ending.wait()

    async def _notice(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.listed_at = -1e9


def _why_not(error: BaseException, way: Child | Web, wire: Wire, seconds: float) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Hold):
        return str(error)
    late = (
        f"did not answer within {format_duration(seconds)}"
        if isinstance(error, TimeoutError)
        else None
    )
    if isinstance(way, Child):
        said = f' It last wrote: "{words}"' if (words := way.last_words()) else ""
        return f"Its program {late or 'ended before it answered'}. Check its command and env.{said}"
    if wire.failure:
        return f"Could not connect: {wire.failure}. Check that it is running, and its url."
    if wire.status in (401, 403):
        return f"It answered {wire.status}. Check the credential in its headers or oauth2."
    cause = late or f"answered {wire.status}, and not as an MCP server does"
    return f"It {cause}. Check that its url is that of Streamable HTTP, which often ends in /mcp."
