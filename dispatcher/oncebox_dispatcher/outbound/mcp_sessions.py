"""An MCP server as senders, sources and gateways use it. It is started or connected to when needed."""

import asyncio
import logging
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

from mcp import Client, ClientSession, types

from oncebox.shared import VERSION
from oncebox.shared.outcomes import Hold, NotSent, Unknown
from oncebox_core.times import format_duration
from oncebox_dispatcher.outbound import mcp_transports
from oncebox_dispatcher.outbound.mcp_calls import Program, Site
from oncebox_dispatcher.outbound.mcp_transports import Child, Web, Wire, current_wire
from oncebox_dispatcher.outbound.oauth import AccessToken

Answer = types.CallToolResult | types.ErrorData
Tools = dict[str, types.Tool]
# Before a write, a list of tools that is older than this is asked for again.
_FRESH_SECONDS = 1
# A write waits no longer for its server to be ready, since its lease is running.
_READY_SECONDS = 10
_MOST_PAGES = 100


class Link:
    """One session with a server. It runs in its own task, since the SDK must exit in the task that entered it.

    `tools` is what the server last listed. Once retired, it ends when its last call has.
    """

    def __init__(self, make_transport: Callable[[], Child | Web], seconds: float) -> None:
        self.tools: dict[str, types.Tool] = {}
        self.listed_at = -1e9
        self.calls = 0
        self._is_retired = False
        self._used_at = time.monotonic()
        self._transport: Child | Web | None = None
        self._session: asyncio.Future[ClientSession | NotSent] = asyncio.Future()
        self._ending = asyncio.Event()
        self._task = asyncio.create_task(self._live(make_transport, seconds), context=Context())

    @property
    def is_usable(self) -> bool:
        has_hung_up = isinstance(self._transport, Child) and self._transport.has_hung_up.is_set()
        return not (self._is_retired or (has_hung_up and self._session.done()))

    @property
    def questions(self) -> int:
        return self._transport.questions if self._transport else 0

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

    async def _live(self, make_transport: Callable[[], Child | Web], seconds: float) -> None:
        current_wire.set(wire := Wire(seconds))
        why = "It was stopped."
        try:
            # Some older servers exit when they are asked for the newer handshake.
            for mode in ("auto", "legacy"):
                self._transport = transport = make_transport()
                error = await self._run(transport, mode, seconds)
                if self._session.done() or error is None:
                    break
                why = _why_not(error, transport, wire, seconds)
                if isinstance(transport, Web) or isinstance(error, Hold | TimeoutError):
                    break
        except Hold as hold:
            why = str(hold)
        finally:
            self._is_retired = True
            if not self._session.done():
                self._session.set_result(NotSent(why))

    async def _run(self, transport: Child | Web, mode: str, seconds: float) -> BaseException | None:
        """Returns what ended the session, unless that was asked for."""
        holding = asyncio.create_task(self._hold(transport, mode))
        ending = asyncio.create_task(self._ending.wait())
        endings: list[asyncio.Future[Any]] = [holding, ending]
        try:
            await asyncio.wait(
                [*endings, self._session], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
            if isinstance(transport, Child):
                endings.append(asyncio.create_task(transport.has_hung_up.wait()))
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
            await asyncio.wait([holding], timeout=_SHUTDOWN_SECONDS)
            return None
        finally:
            for each in endings:
                each.cancel()
            await asyncio.gather(*endings, return_exceptions=True)
            if isinstance(transport, Child):
                await transport.end()

    async def _hold(self, transport: Child | Web, mode: str) -> None:
        async with Client(
            transport.transport(),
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


class Upstream:
    """One MCP server, over any number of sessions. `tools` is its last list, and `tokens` its access tokens.

    It has `seconds` to start, and `limit` bytes for each message.
    """

    def __init__(
        self,
        address: Program | Site,
        seconds: float,
        limit: int,
        tls: ssl.SSLContext | None = None,
        token: AccessToken | None = None,
    ) -> None:
        self.tools: Tools | None = None
        self.tokens: deque[str] = deque(maxlen=4)
        self._address, self._seconds, self._limit = address, seconds, limit
        self._tls, self._token = tls, token
        self._links: list[Link] = []
        self._is_retired = False

    def lacks(self, tool: str) -> bool:
        return self.tools is not None and tool not in self.tools

    async def list_tools(self, seconds: float) -> Tools | NotSent:
        ready = await self._ready(seconds, _FRESH_SECONDS)
        return ready if isinstance(ready, NotSent) else ready[0].tools

    async def read(
        self, tool: str, arguments: Any, seconds: float
    ) -> Answer | mcp_transports.Failure:
        """A read is harmless, so it is made again if the session turns out to have ended."""
        for is_last in (False, True):
            ready = await self._ready(seconds, None)
            if isinstance(ready, NotSent):
                return ready
            began = time.monotonic()
            answer = await self._call(*ready, tool, arguments, Wire(seconds))
            if is_last or ready[0].is_usable or time.monotonic() - began >= seconds:
                break
        return answer

    async def write(
        self, tool: str, arguments: Any, seconds: float, may_start: Callable[[], bool]
    ) -> Answer | mcp_transports.Failure:
        """Call a tool that writes. Tools are listed first, so that a dead server leaves nothing in doubt."""
        ready = await self._ready(min(seconds, _READY_SECONDS), _FRESH_SECONDS)
        if isinstance(ready, NotSent):
            return NotSent(f"The server was not ready. {ready.reason}")
        link, session = ready
        if tool not in link.tools:
            return NotSent(f"The server no longer lists the tool {tool}.")
        if not (link.is_usable and may_start()):
            return NotSent("The server was not ready in time, so the call was not started.")
        wire, questions = Wire(seconds, is_write=True), link.questions
        answer = await self._call(link, session, tool, arguments, wire)
        if isinstance(answer, types.ErrorData):
            answer = mcp_transports.refusal_or_unknown(
                answer, wire, has_asked=link.questions > questions
            )
        if isinstance(self._address, Program) and not link.is_usable:
            # Until the child has ended it may still write, and so no other write may begin.
            await link.ended()
        return answer

    async def retire(self) -> None:
        """End each session once its calls have. A call that was prepared earlier gets one of its own."""
        self._is_retired = True
        for link in self._links:
            link.retire()
        await asyncio.gather(*(link.ended() for link in self._links))

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links))

    def _link(self) -> Link:
        if not (self._links and self._links[-1].is_usable):
            self._links = [each for each in self._links if not each.has_ended]
            self._links.append(Link(self._make_transport, self._seconds))
        return self._links[-1]

    def _make_transport(self) -> Child | Web:
        if isinstance(self._address, Program):
            return Child(self._address, self._limit)
        assert self._tls
        return Web(self._address, self._tls, self._token, self.tokens, self._limit)

    async def _ready(
        self, seconds: float, fresh: float | None
    ) -> tuple[Link, ClientSession] | NotSent:
        """A session with its tools listed. If an old one has died unnoticed, a new one is tried."""
        was_listed = self._link().listed_at > 0
        ready = await self._listed(self._link(), seconds, fresh)
        if isinstance(ready, NotSent) and was_listed:
            return await self._listed(self._link(), seconds, fresh)
        return ready

    async def _listed(
        self, link: Link, seconds: float, fresh: float | None
    ) -> tuple[Link, ClientSession] | NotSent:
        session: ClientSession | NotSent | None = None
        wire = Wire(seconds)
        try:
            with link.in_use():
                async with asyncio.timeout(seconds):
                    if isinstance(session := await link.session(), NotSent):
                        return session
                    is_old = fresh is not None and time.monotonic() - link.listed_at > fresh
                    # A server that is busy with a call may be slow to list, and is surely alive.
                    if link.listed_at < 0 or (is_old and link.calls == 1):
                        current_wire.set(wire)
                        self.tools = link.tools = await _all_tools(session)
                        link.listed_at = time.monotonic()
            return link, session
        except Exception as error:
            if session is None:  # The server is still starting, and a later call may find it ready.
                return NotSent(f"It has not started within {format_duration(seconds)}.")
            link.retire()
            cause = wire.failure or (f"status {wire.status}" if (wire.status or 0) >= 300 else None)
            return NotSent(
                f"It did not list its tools ({cause or type(error).__name__}). Check that it is running."
            )

    async def _call(
        self, link: Link, session: ClientSession, tool: str, arguments: Any, wire: Wire
    ) -> Answer | mcp_transports.Failure:
        is_local = isinstance(self._address, Program)
        current_wire.set(wire)
        with link.in_use():
            if self._is_retired:
                link.retire()
            try:
                async with asyncio.timeout(wire.seconds):
                    return await session.call_tool(tool, arguments)
            except TimeoutError:
                if is_local:
                    link.retire()
                return Unknown(f"The server did not answer within {format_duration(wire.seconds)}.")
            except Exception as error:
                answer = mcp_transports.failure_of(error, None if is_local else wire)
                is_gone = isinstance(answer, Unknown) and answer.is_outage
                if is_gone or wire.failure or mcp_transports.has_lost_its_session(wire):
                    link.retire()
                return answer


async def _all_tools(session: ClientSession) -> Tools:
    tools: Tools = {}
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        tools |= {tool.name: tool for tool in page.tools}
        if (cursor := page.next_cursor) is None:
            break
    return tools


_IDLE_SECONDS = 600
_SHUTDOWN_SECONDS = 2

# What these log may quote a URL, a credential or a server's answer.
for _name in ("mcp.client", "client", "httpx2"):
    logging.getLogger(_name).setLevel(logging.CRITICAL + 1)


def _why_not(error: BaseException, transport: Child | Web, wire: Wire, seconds: float) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Hold):
        return str(error)
    is_late = isinstance(error, TimeoutError)
    late = f"did not answer within {format_duration(seconds)}" if is_late else None
    if isinstance(transport, Child):
        said = f' It last wrote: "{words}"' if (words := transport.stderr_tail()) else ""
        return f"Its program {late or 'ended before it answered'}. Check its command and env.{said}"
    if wire.failure:
        return f"Could not connect: {wire.failure}. Check that it is running, and its url."
    if wire.status in (401, 403):
        return f"It answered {wire.status}. Check the credential in its headers or oauth2."
    cause = late or f"answered {wire.status}, and not as an MCP server does"
    return f"It {cause}. Check that its url is that of Streamable HTTP, which often ends in /mcp."
