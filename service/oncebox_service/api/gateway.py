"""A gateway over Streamable HTTP. Each session, and each stateless caller, has a server session of its own."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from fastapi import Request, Response
from mcp import types
from mcp.server.streamable_http import StreamableHTTPServerTransport
from mcp.shared import inbound
from mcp.shared.message import ServerMessageMetadata, SessionMessage
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ValidationError
from starlette.types import Message, Receive, Scope, Send

from oncebox.errors import Forbidden, InvalidInput, NotFound, Unavailable
from oncebox.shared.database import DATABASE_ERRORS
from oncebox.shared.models import fresh_id
from oncebox_core.access import Caller
from oncebox_service.api import requests
from oncebox_service.api.mcp import McpEndpoint, fixed_by
from oncebox_service.mcp import Fixed, relay
from oncebox_service.mcp.gateway import NamedTools, Reach
from oncebox_service.mcp.relay import Connect, Relay
from oncebox_service.mcp.writes import Host

T = TypeVar("T")
_MAX_BODY_KIB = 64 * 1024
_MOST_SESSIONS, _IDLE_SECONDS = 100, 30 * 60
_SIGN_IN_SECONDS, _PING_SECONDS = 0.25, 15
_EVENTS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(eq=False)
class _Session:
    relay: Relay
    transport: StreamableHTTPServerTransport | None = None
    used_at: float = field(default_factory=time.monotonic)
    open_requests: int = 0
    # The SDK drops what belongs to no request unless the host has its GET open, so that waits here.
    unasked: asyncio.Queue[types.JSONRPCMessage] = field(
        default_factory=partial(asyncio.Queue, 1000)
    )
    is_listening: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_idle(self) -> bool:
        return not (self.open_requests or self.relay.is_busy)


class GatewayEndpoint(McpEndpoint):
    """It relays, unless the catalog limits what the server offers. `connect` is another way to the server."""

    def __init__(
        self,
        named: NamedTools,
        reach: Reach,
        origins: Collection[str],
        fixed: Fixed,
        connect: Connect | None = None,
    ) -> None:
        super().__init__(named, origins, fixed)
        self._front, self._reach, self._connect, self._fixed = reach.front, reach, connect, fixed
        self._sessions: dict[object, _Session] = {}
        self._callers: dict[str, Caller] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        helpers = [await self._front.follow(), asyncio.create_task(self._end_idle_sessions())]
        async with super().running():
            yield
            for each in helpers:
                each.cancel()
            await asyncio.gather(
                *(each.relay.close() for each in list(self._sessions.values())), *self._tasks
            )
            with suppress(TimeoutError, Unavailable):
                await asyncio.wait_for(asyncio.wrap_future(self._front.store_notes_soon()), 2)

    async def _signed_in(self, request: Request) -> Caller:
        """While the database is away nobody can revoke a token, so one that it last knew still counts."""
        token = request.headers.get("authorization", "")
        asking = self._start(requests.bearer(request))

        def remember(_: object) -> None:
            if asking.cancelled() or isinstance(asking.exception(), DATABASE_ERRORS):
                return
            self._callers.pop(token, None)
            self._callers |= {} if asking.exception() else {token: asking.result()}

        asking.add_done_callback(remember)
        if known := self._callers.get(token):
            with suppress(TimeoutError, *DATABASE_ERRORS):
                return await asyncio.wait_for(asyncio.shield(asking), _SIGN_IN_SECONDS)
            return known
        return await asking

    def _start(self, work: Awaitable[T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._front.offers_all or not (self._front.served or self._connect):
            return await super()._serve(scope, receive, send)
        request = Request(scope, receive)
        host, body = self._host(request), await requests.limited_body(request, _MAX_BODY_KIB)
        version = request.headers.get(inbound.MCP_PROTOCOL_VERSION_HEADER)
        if version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS:
            return await self._serve_stateless(request, host, body, send)
        if (name := request.headers.get("mcp-session-id")) is None:
            if getattr(_parsed(body), "method", None) != "initialize":
                raise InvalidInput("This request has no Mcp-Session-Id. Begin with `initialize`.")
            name = await self._begin_session(host)
        session = self._sessions.get((host.actor, host.tenant, name))
        if session is None or session.transport is None:
            raise NotFound("That session has ended. Begin another with `initialize`.")
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            if request.method == "GET":  # The SDK has opened the stream, and watches for its end.
                session.is_listening.set()
            message = unread.pop() if unread else await receive()
            request.state.is_open = message["type"] != "http.disconnect"
            if request.method == "GET" and not request.state.is_open:
                session.is_listening.clear()
            return message

        async with self._using(session, request):
            await session.transport.handle_request(scope, receive_again, send)

    def _host(self, request: Request) -> Host:
        caller: Caller = request.state.caller
        name, kinds, tenants = self._front.name, caller.kinds, caller.tenants
        if kinds is not None and not any(each.startswith(f"{name}_") for each in kinds):
            raise Forbidden(
                f"This token has none of this server's kinds, which begin with {name}_. Make one that has."
            )
        if tenants is not None and not self._front.entry.get("kind", {}).get("per_tenant"):
            raise Forbidden(
                f"All tenants share {name}, so it needs a token that is not limited to tenants."
            )
        fixed_by(self._fixed, request).require_transparent()
        tenant = request.state.tenant or (tenants[0] if tenants and len(tenants) == 1 else None)
        return Host(caller.actor.removeprefix("token:"), caller.actor, tenant, kinds)

    @asynccontextmanager
    async def _using(self, session: _Session, request: Request) -> AsyncIterator[None]:
        session.open_requests += 1
        request.state.is_open = True
        try:
            yield
        finally:
            request.state.is_open = False
            session.open_requests -= 1
            session.used_at = time.monotonic()

    def _open(self, key: object, host: Host, notify: relay.Send | None) -> _Session:
        if len(self._sessions) >= _MOST_SESSIONS:
            idle = [each for each in self._sessions.items() if each[1].is_idle]
            if not idle:
                raise Unavailable(
                    f"This gateway has {_MOST_SESSIONS} busy sessions. Try again, or run another."
                )
            self._end(min(idle, key=lambda each: each[1].used_at)[0])
        connect = self._connect or partial(self._reach.connect, host.tenant)
        session = self._sessions[key] = _Session(Relay(self._front, host, connect, notify))
        return session

    def _end(self, key: object) -> None:
        if session := self._sessions.pop(key, None):
            self._start(session.relay.close())

    async def _end_idle_sessions(self) -> None:
        while True:
            await asyncio.sleep(10)
            for key, session in list(self._sessions.items()):
                if session.is_idle and time.monotonic() - session.used_at > _IDLE_SECONDS:
                    self._end(key)

    async def _begin_session(self, host: Host) -> str:
        transport, is_connected = StreamableHTTPServerTransport(name := fresh_id()), asyncio.Event()
        key, writers = (host.actor, host.tenant, name), list[Any]()

        async def send(message: relay.Message, about: types.RequestId | None = None) -> None:
            with suppress(*relay.CLOSED):
                await writers[0].send(
                    SessionMessage(message, ServerMessageMetadata(related_request_id=about))
                )

        async def notify(message: relay.Message) -> None:
            with suppress(asyncio.QueueFull):
                session.unasked.put_nowait(message)

        async def tell_host() -> None:
            while True:
                message = await session.unasked.get()
                await session.is_listening.wait()
                await send(message)

        async def read_host(reader: Any) -> None:
            with suppress(*relay.CLOSED):
                async for each in reader:
                    if isinstance(each, Exception):
                        continue
                    if not isinstance(message := each.message, types.JSONRPCRequest):
                        session.relay.pass_on(message)
                        continue
                    asked = self._request(
                        message, partial(send, about=message.id), each.metadata.request_context
                    )
                    asked.on_unanswered = each.metadata.on_request_unanswered
                    session.relay.ask(asked)

        async def serve() -> None:
            async with transport.connect() as (reader, writer):
                writers.append(writer)
                is_connected.set()
                reading, telling = map(asyncio.create_task, (read_host(reader), tell_host()))
                await asyncio.wait(
                    [reading, session.relay.running], return_when=asyncio.FIRST_COMPLETED
                )
                # The last answers need a moment to get out, even if the server never started.
                await asyncio.wait([reading], timeout=1)
                self._end(key)
                reading.cancel()
                telling.cancel()
                await transport.terminate()

        session = self._open(key, host, notify)
        session.transport = transport
        self._start(serve())
        await is_connected.wait()
        return name

    def _request(
        self, message: types.JSONRPCRequest, send: relay.Send, over: Request
    ) -> relay.Request:
        return relay.Request(
            message, send, partial(fixed_by, self._fixed, over), lambda: over.state.is_open
        )

    async def _serve_stateless(self, request: Request, host: Host, body: bytes, send: Send) -> None:
        """The SDK serves this era only to a server of its own making."""
        message = _parsed(body)
        if request.method != "POST" or isinstance(message, types.JSONRPCNotification):
            status = 202 if request.method == "POST" else 405
            return await Response(status_code=status, headers={"Allow": "POST"})(
                request.scope, request.receive, send
            )
        if not isinstance(message, types.JSONRPCRequest):
            raise InvalidInput("The body must be one JSON-RPC request.")
        route = inbound.classify_inbound_request(
            {"method": message.method, "params": message.params},
            headers=request.headers,
            supported_modern_versions=[request.headers[inbound.MCP_PROTOCOL_VERSION_HEADER]],
        )
        if isinstance(route, inbound.InboundLadderRejection):
            error = types.ErrorData(code=route.code, message=route.message)
            return await _send_whole(
                types.JSONRPCError(jsonrpc="2.0", id=message.id, error=error), send, 400
            )
        key = (host.actor, host.tenant)
        if (session := self._sessions.get(key)) is None or session.relay.has_ended:
            session = self._open(key, replace(host, has_session=False), None)
        stream = _Stream(send)
        asked = self._request(message, stream.send, request)
        async with self._using(session, request):
            session.relay.ask(asked)
            assert asked.task
            hanging_up = asyncio.ensure_future(request.receive())
            while not (
                await asyncio.wait(
                    [asked.task, hanging_up],
                    timeout=_PING_SECONDS,
                    return_when=asyncio.FIRST_COMPLETED,
                )
            )[0]:
                await stream.write(b": ping\n\n")
            hanging_up.cancel()
            if (
                not stream.is_over and not asked.task.done()
            ):  # In this era, that is how a host cancels.
                session.relay.cancel(asked, {})
            elif not asked.task.done():
                await asyncio.wait([asked.task])
            await stream.end()
        if message.method == "server/discover" and stream.has_failed and session.is_idle:
            self._end(
                key
            )  # The server is of the older era, and its client will now begin a session.


class _Stream:
    """One request's response: plain JSON if its answer comes first, and otherwise a stream of events."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._has_begun = self.is_over = self.has_failed = False

    async def send(self, message: relay.Message) -> None:
        is_answer = isinstance(message, types.JSONRPCResponse | types.JSONRPCError)
        self.has_failed = isinstance(message, types.JSONRPCError)
        if is_answer and not self._has_begun:
            self.is_over = True
            code = message.error.code if isinstance(message, types.JSONRPCError) else 0
            # A handler gives the other codes too, and those go with a 200.
            is_general = code in (types.PARSE_ERROR, types.INVALID_REQUEST, types.INVALID_PARAMS)
            return await _send_whole(
                message,
                self._send,
                200 if is_general else inbound.ERROR_CODE_HTTP_STATUS.get(code, 200),
            )
        await self.write(b"event: message\ndata: %b\n\n" % relay.encoded(message))
        if is_answer:
            await self.end()

    async def write(self, chunk: bytes, *, is_last: bool = False) -> None:
        if self.is_over:
            return
        had_begun, self._has_begun, self.is_over = self._has_begun, True, is_last
        if not had_begun:
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
        await self._send({"type": "http.response.body", "body": chunk, "more_body": not is_last})

    async def end(self) -> None:
        await self.write(b"", is_last=True)


async def _send_whole(message: relay.Message, send: Send, status: int) -> None:
    response = Response(relay.encoded(message), status, media_type="application/json")
    await send({"type": "http.response.start", "status": status, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body})


def _parsed(body: bytes) -> relay.Message | None:
    with suppress(ValidationError):
        return types.jsonrpc_message_adapter.validate_json(body, by_name=False)
    return None
