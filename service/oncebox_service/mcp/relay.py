"""Pass one host's messages to an MCP server and back, unchanged, and guard the calls that write."""

import asyncio
import logging
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NoReturn, TextIO

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client, types
from mcp.client import stdio
from mcp.client.streamable_http import streamable_http_client
from mcp.server.stdio import stdio_server
from mcp.shared import inbound
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.shared.message import ClientMessageMetadata, SessionMessage

from oncebox.errors import InvalidInput, OnceboxError
from oncebox.shared.claims import Ending
from oncebox.shared.models import fresh_id
from oncebox.shared.secrets import Scrubber, values_in
from oncebox_service import host_environment
from oncebox_service.mcp import Fixed
from oncebox_service.mcp.writes import Front, Host, Json, Reply, Write, refusal

Message = types.JSONRPCMessage
Send = Callable[[Message], Awaitable[None]]
# A server's two streams, and what hides its credentials in a text.
Connect = Callable[[], AbstractAsyncContextManager[tuple[Any, Any, Callable[[str], str]]]]

_CANCELLED, _SUBSCRIPTION = "notifications/cancelled", "io.modelcontextprotocol/subscriptionId"
# A host says so when it has stopped waiting, and not when its user has said stop.
_GAVE_UP = re.compile(r"timed? ?out", re.IGNORECASE)
_OF_A_LOGIN = re.compile(
    r"(?i)SESSION|(^|_)(P?PID|TTY|SOCK|WINDOW_?ID)$|^(_|(OLD)?PWD|PATH|SHLVL|HOSTNAME|TMPDIR|DISPLAY|COLUMNS|LINES|STY)$"
    r"|^(_|(COLOR|I|WEZ)?TERM|TMUX|ZELLIJ|KITTY|KONSOLE|ALACRITTY|GHOSTTY|WARP|WT_|WSL_|SSH_|GPG_|XAUTH|XDG_|XPC_|GIO_"
    r"|GNOME_|DESKTOP_|INVOCATION_|JOURNAL_|FNM_|DIRENV_|VSCODE_|CURSOR_|CLAUDE|PYTEST_|NPM_|UV_RUN)"
)
_LISTING_SECONDS, _TURN_SECONDS = 5, 1
_CANCELLED_SECONDS, _ABANDONED_SECONDS, _CLOSING_SECONDS = 2, 600, 30
_SIGNALLED_SECONDS = 0.5
_MOST_RECENT = 64
CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError)

# What these log may quote a URL, a credential or a server's answer.
for _name in ("mcp", "httpx2"):
    logging.getLogger(_name).setLevel(logging.CRITICAL + 1)


@dataclass(eq=False)
class Request:
    """One request of the host's. `send` reaches whoever made it, for as long as `is_awaited`.

    `has_reached` says whether the answer that was then sent has got out.
    """

    message: types.JSONRPCRequest
    send: Send
    fixed: Callable[[], Fixed]
    is_awaited: Callable[[], bool] = lambda: True
    has_reached: Callable[[], bool] = lambda: True
    on_unanswered: Callable[[], Awaitable[None]] | None = None
    # This is its id on the server's side.
    id: types.RequestId = ""
    is_sent: bool = False
    is_being_answered: bool = False
    is_cancelled: bool = False
    is_stopped: bool = False
    status: int | None = None
    write: Write | None = None
    task: asyncio.Task[None] | None = None
    # These are the equal writes whose answers had got out when this came.
    follows: list["Request"] = field(default_factory=list)
    turn: asyncio.Event = field(default_factory=asyncio.Event)
    is_judged: asyncio.Event = field(default_factory=asyncio.Event)
    reply: asyncio.Future[Reply] = field(default_factory=asyncio.Future)

    @property
    def params(self) -> Json:
        return self.message.params or {}

    @property
    def meta(self) -> Json:
        return _meta_of(self.message)

    def equals(self, other: "Request") -> bool:
        own, its = self.params, other.params
        return all((own.get(n) or {}) == (its.get(n) or {}) for n in ("name", "arguments"))

    def give_way(self) -> None:
        """It has been sent, answered or told to wait, so no other request need wait for it."""
        self.turn.set()
        self.is_judged.set()

    def end(self, reply: Reply) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)


def _meta_of(message: Any) -> Json:
    meta = (getattr(message, "params", None) or getattr(message, "result", None) or {}).get("_meta")
    return meta if isinstance(meta, dict) else {}


def _lost(outcome: Any, reason: str) -> Reply:
    error = {"code": types.CONNECTION_CLOSED, "message": reason}
    return Reply({"error": error}, Ending(outcome, reason))


# The SDK makes each HTTP request in the context of the task that sent it.
_sending: ContextVar[Request | None] = ContextVar("oncebox_sending", default=None)


class Relay:
    """One session with the server. `notify` takes the messages that belong to no request.

    Without it, the requests are of the stateless era, and may come from several of one caller's
    clients. Their ids and progress tokens are then replaced, since those could clash.
    """

    def __init__(self, front: Front, host: Host, connect: Connect, notify: Send | None) -> None:
        self.host = host
        self.failure: str | None = None
        self._front, self._connect, self._notify = front, connect, notify
        self._requests: dict[types.RequestId, Request] = {}
        self._answered: dict[types.RequestId, Write] = {}
        self._forwarding: set[asyncio.Task[bool]] = set()
        self._ids = count(1)
        self._turn = asyncio.Event()
        self._turn.set()
        self._tools: dict[str, Json] = {}
        self._listing: asyncio.Task[None] | None = None
        self._handshake: list[Message] = []
        self._version: str | None = None
        self._writer: Any = None
        self._scrub: Callable[[str], str] = str
        self._is_ready = asyncio.Event()
        self._reading = anyio.CancelScope()
        self.running = asyncio.create_task(self._run())

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    @property
    def has_ended(self) -> bool:
        return self._is_ready.is_set() and self._writer is None

    async def close(self) -> None:
        """A write that is under way may finish, so that its caller finds its outcome when it is back."""
        for request in [each for each in self._requests.values() if not each.is_being_answered]:
            request.is_cancelled = True
            if request.task and not (request.write and request.is_sent):
                request.task.cancel()
        await self._finish_requests(_CLOSING_SECONDS)
        self.stop_server()
        await self.running

    def stop_server(self) -> None:
        self._reading.cancel()

    async def _finish_requests(self, seconds: float) -> None:
        serving = [each.task for each in self._requests.values() if each.task]
        if tasks := [*serving, *self._forwarding]:
            await asyncio.wait(tasks, timeout=seconds)

    async def _run(self) -> None:
        try:
            while await self._read_server():
                self._end_requests("The server no longer knew the session.")
        except OSError as error:
            self.failure = (
                f"The server's program cannot be started: {error.strerror}. Check its command."
            )
        except OnceboxError as error:
            self.failure = str(error)
        finally:
            self._writer = None
            self._is_ready.set()
            self._end_requests("The server ended without an answer.")
        await self._finish_requests(_CLOSING_SECONDS)

    def _end_requests(self, reason: str) -> None:
        for request in self._requests.values():
            if request.is_sent:
                request.end(_lost("unknown", reason))

    async def _read_server(self) -> bool:
        """Returns True if the server has lost the session. A host on stdio would not begin a new one."""
        async with self._connect() as (reader, self._writer, self._scrub):
            with self._reading:
                for message in self._handshake:
                    await self._writer.send(SessionMessage(message, self._headers(message)))
                    if isinstance(message, types.JSONRPCRequest):
                        await reader.receive()
                self._is_ready.set()
                async for each in reader:
                    if isinstance(each, Exception):  # It was a line of something else.
                        continue
                    await self._from_server(each)
                    if getattr(each.metadata, "error_type", None) is SessionNotFoundError:
                        self._is_ready.clear()
                        self._reading = anyio.CancelScope()
                        return True
        return False

    async def _from_server(self, received: SessionMessage) -> None:
        message = received.message
        if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
            if message.id is not None and (request := self._requests.get(message.id)):
                request.end(self._reply_to(request, message, received.metadata))
            return
        if message.method == "notifications/tools/list_changed":
            self._tools, self._listing = {}, None
        request = self._request_behind(message)
        if request and not request.is_cancelled and request.is_awaited():
            await request.send(message if self._notify else _as_its_hosts(message, request))
        elif self._notify and not (request and message.method == "notifications/progress"):
            await self._notify(message)

    def _request_behind(
        self, message: types.JSONRPCRequest | types.JSONRPCNotification
    ) -> Request | None:
        """Over HTTP a message must go on its request's stream, which a server on stdio does not name."""
        params, sent = (
            message.params or {},
            [r for r in self._requests.values() if r.is_sent and r.task],
        )
        if message.method == "notifications/progress":
            token = params.get("progressToken")
            return next(
                (
                    r
                    for r in sent
                    if token == (r.meta.get("progressToken") if self._notify else r.id)
                ),
                None,
            )
        named = _meta_of(message).get(_SUBSCRIPTION)
        if message.method == _CANCELLED and not self._notify:
            named = params.get("requestId")
        if named is not None:
            return next((each for each in sent if each.id == named), None)
        if not (
            isinstance(message, types.JSONRPCRequest) or message.method == "notifications/message"
        ):
            return None
        asking = [each for each in sent if self._notify or types.LOG_LEVEL_META_KEY in each.meta]
        return next((r for r in reversed(asking) if not r.is_cancelled and r.is_awaited()), None)

    def _reply_to(
        self, request: Request, message: types.JSONRPCResponse | types.JSONRPCError, metadata: Any
    ) -> Reply:
        if isinstance(message, types.JSONRPCError):
            error = message.error.model_dump(mode="json", by_alias=True, exclude_unset=True)
            return Reply({"error": error}, _ending_of_failure(request, message.error, metadata))
        if request.message.method == "initialize":
            self._version = message.result.get("protocolVersion")
            self._handshake = [request.message]
        elif request.message.method == "tools/list" and isinstance(
            message.result.get("tools"), list
        ):
            listed = (each for each in message.result["tools"] if isinstance(each, dict))
            self._tools |= {
                each["name"]: each for each in listed if isinstance(each.get("name"), str)
            }
        return Reply({"result": message.result})

    def pass_on(self, message: Message) -> None:
        """Takes the host's notification, or its answer to the server."""
        if isinstance(message, types.JSONRPCNotification) and message.method == _CANCELLED:
            params = message.params or {}
            if isinstance(named := params.get("requestId"), int | str):
                if request := self._requests.get(named):
                    return self.cancel(request, params)
                if write := self._answered.pop(named, None):
                    write.mark(has_reached=False)
        elif getattr(message, "method", None) == "notifications/initialized":
            self._handshake.append(message)
        self._forward(message)

    def _forward(self, message: Message) -> None:
        """A server that is not reading must not keep us from seeing when the host's next call comes."""
        self._forwarding.add(task := asyncio.create_task(self._to_server(message)))
        task.add_done_callback(self._forwarding.discard)

    def cancel(self, request: Request, params: Json) -> None:
        """A write whose host has only stopped waiting goes on, so that its retry gets its outcome."""
        request.is_cancelled = True
        assert request.task
        is_guarded = request.write and request.is_sent and not request.write.is_observed
        if is_guarded and _GAVE_UP.search(str(params.get("reason"))):
            _later(_ABANDONED_SECONDS, request, "Its host gave up, and the server never answered.")
            return
        if request.write and request.is_sent:
            request.is_stopped = True
            _later(_CANCELLED_SECONDS, request, "Its host cancelled it after it was sent.")
        else:
            request.task.cancel()
        if request.is_sent:
            params = params | {"requestId": request.id}
            self._forward(
                types.JSONRPCNotification(jsonrpc="2.0", method=_CANCELLED, params=params)
            )

    def ask(self, request: Request) -> None:
        """Requests reach the server in their order, though a write must first be recorded."""
        request.id = request.message.id if self._notify else next(self._ids)
        earlier = self._turn
        if self._notify:
            self._turn = request.turn
        request.follows = [
            each
            for each in self._requests.values()
            if each.is_being_answered and each.write and each.equals(request)
        ]
        self._requests[request.id] = request
        self._answered.pop(request.id, None)
        request.task = asyncio.create_task(self._serve(request, earlier))
        request.task.add_done_callback(lambda _: self._forget(request))

    def _forget(self, request: Request) -> None:
        request.give_way()
        if self._requests.get(request.id) is request:
            del self._requests[request.id]

    async def _serve(self, request: Request, earlier: asyncio.Event) -> None:
        try:
            await earlier.wait()
            body = await self._answer(request)
            request.give_way()
            if request.is_cancelled or not request.is_awaited():
                return
            sort = types.JSONRPCError if "error" in body else types.JSONRPCResponse
            answer = sort(jsonrpc="2.0", id=request.message.id, **body)
            await request.send(answer if self._notify else _as_its_hosts(answer, request))
            if request.write and request.has_reached():
                await self._mark_answered(request, request.write)
        finally:
            if request.is_cancelled and request.on_unanswered:
                with suppress(*CLOSED):
                    await request.on_unanswered()

    def note_going_out(self, message: Message) -> None:
        """The host may have this message from now on, though the `send` that carries it has not returned."""
        is_answer = isinstance(message, types.JSONRPCResponse | types.JSONRPCError)
        if is_answer and (request := self._requests.get(getattr(message, "id", ""))):
            request.is_being_answered = True

    async def _mark_answered(self, request: Request, write: Write) -> None:
        """An equal call is a retry if it came before the answer got out, however late it is judged.

        So the mark waits for those that came before, and those that come later wait for the mark.
        """
        request.is_being_answered = True
        for each in list(self._requests.values()):
            if each.equals(request) and request not in each.follows:
                await each.is_judged.wait()
        if not request.is_cancelled:
            write.mark(has_reached=True)
            self._answered[request.id] = write
            if len(self._answered) > _MOST_RECENT:
                del self._answered[next(iter(self._answered))]

    async def _answer(self, request: Request) -> Json:
        if not self._front.offers_all:
            said = f"The catalog now limits what {self._front.name} offers. Connect to the gateway anew."
            return {"error": {"code": types.INVALID_REQUEST, "message": said}}
        name, arguments = request.params.get("name"), request.params.get("arguments")
        if request.message.method != "tools/call":
            return (await self._exchange(request)).body
        if not (isinstance(name, str) and isinstance(arguments, dict | None)):
            said = "A tool's call has its `name`, and its `arguments` as an object."
            return {"error": {"code": types.INVALID_PARAMS, "message": said}}
        if self._front.is_read(tool := await self._tool(name, request)):
            return (await self._exchange(request)).body
        # One that waits for the gate or the database holds up the requests behind it only this long.
        timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, request.turn.set)
        try:
            if tasks := [each.task for each in request.follows if each.task]:
                await asyncio.wait(tasks)
                request.follows.clear()
            await self._is_ready.wait()
            fixed = request.fixed().with_meta(request.meta)
            fixed.require_transparent()
            if fixed.tenant not in (None, self.host.tenant):
                raise InvalidInput(
                    "A session is for one tenant. Name it with --tenant or X-Oncebox-Tenant."
                )
            request.write = Write(
                self._front, self.host, fixed, tool, arguments or {}, self._scrub, request.give_way
            )
            body = await request.write.answer(lambda corrected: self._exchange(request, corrected))
        except OnceboxError as error:
            body = refusal(f"This call was not carried out. {error}")
        finally:
            timer.cancel()
        is_ours = not (request.reply.done() and request.reply.result().body is body)
        if is_ours and "result" in body and types.PROTOCOL_VERSION_META_KEY in request.meta:
            return {"result": {"resultType": "complete"} | body["result"]}
        return body

    async def _exchange(self, request: Request, arguments: Json | None = None) -> Reply:
        changes: Json = {} if arguments is None else {"arguments": arguments}
        if not self._notify and "progressToken" in request.meta:
            changes["_meta"] = request.meta | {"progressToken": request.id}
        update = {"id": request.id} | ({"params": request.params | changes} if changes else {})
        await self._is_ready.wait()
        _sending.set(request)
        request.is_sent = True
        if not await self._to_server(request.message.model_copy(update=update)):
            return _lost("not_sent", self.failure or "The server has ended.")
        request.give_way()
        return await request.reply

    async def _to_server(self, message: Message) -> bool:
        await self._is_ready.wait()
        with suppress(*CLOSED):
            if self._writer:
                await self._writer.send(SessionMessage(message, self._headers(message)))
                return True
        return False

    def _headers(self, message: Message) -> ClientMessageMetadata:
        """Over HTTP, the stateless era repeats a part of each request in its headers."""
        version = _meta_of(message).get(types.PROTOCOL_VERSION_META_KEY)
        if not (isinstance(message, types.JSONRPCRequest) and isinstance(version, str)):
            is_agreed = self._version and getattr(message, "method", None) != "initialize"
            return ClientMessageMetadata(
                headers={inbound.MCP_PROTOCOL_VERSION_HEADER: str(self._version)}
                if is_agreed
                else None
            )
        params = message.params or {}
        headers = {
            inbound.MCP_PROTOCOL_VERSION_HEADER: version,
            inbound.MCP_METHOD_HEADER: message.method,
        }
        field = (
            "taskId"
            if message.method.startswith("tasks/")
            else inbound.NAME_BEARING_METHODS.get(message.method)
        )
        if field and isinstance(name := params.get(field), str):
            headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
            if message.method == "tools/call" and name in self._tools:
                mirrored = inbound.x_mcp_header_map(self._tools[name].get("inputSchema"))
                headers |= inbound.mcp_param_headers(mirrored, params.get("arguments") or {})
        return ClientMessageMetadata(headers=headers)

    async def _tool(self, name: str, request: Request) -> Json:
        """A host may call a tool that it listed in another session. An unlisted one counts as a write."""
        if name not in self._tools:
            self._listing = self._listing or asyncio.create_task(self._list_tools(request))
            await asyncio.shield(self._listing)
        return self._tools.get(name) or {"name": name}

    async def _list_tools(self, beside: Request) -> None:
        envelope = (
            types.PROTOCOL_VERSION_META_KEY,
            types.CLIENT_CAPABILITIES_META_KEY,
            types.CLIENT_INFO_META_KEY,
        )
        meta = {name: beside.meta[name] for name in envelope if name in beside.meta}
        params: Json = {"_meta": meta} if meta else {}
        with suppress(TimeoutError):
            async with asyncio.timeout(_LISTING_SECONDS):
                while True:
                    asked = types.JSONRPCRequest(
                        jsonrpc="2.0", id=fresh_id(), method="tools/list", params=params
                    )
                    own = self._requests[asked.id] = Request(
                        asked, beside.send, beside.fixed, id=asked.id
                    )
                    try:
                        page = (await self._exchange(own)).body.get("result", {})
                    finally:
                        self._forget(own)
                    if page.get("nextCursor") in (None, params.get("cursor")):
                        return
                    params = params | {"cursor": page["nextCursor"]}


def _later(seconds: float, request: Request, reason: str) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, request.end, _lost("unknown", reason))
    request.reply.add_done_callback(lambda _: timer.cancel())


def _as_its_hosts(message: Any, request: Request) -> Message:
    """The message with the id and the progress token that its host knows."""
    part = "params" if hasattr(message, "method") else "result"
    body = dict(getattr(message, part, None) or {})
    if _SUBSCRIPTION in (meta := _meta_of(message)):
        body["_meta"] = meta | {_SUBSCRIPTION: request.message.id}
    if (method := getattr(message, "method", None)) == "notifications/progress":
        body["progressToken"] = request.meta["progressToken"]
    elif method == _CANCELLED:
        body["requestId"] = request.message.id
    return message.model_copy(update={part: body}) if body else message  # type: ignore[no-any-return]


def _ending_of_failure(request: Request, error: types.ErrorData, metadata: Any) -> Ending | None:
    """None if the error is the server's own answer. The SDK reports its transport's faults as errors too."""
    sort, status = getattr(metadata, "error_type", None), request.status or 200
    never_connected = httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError
    if request.status is None and isinstance(getattr(metadata, "cause", None), never_connected):
        return Ending("not_sent", "The server could not be reached.")
    if sort is SessionNotFoundError or status in (401, 407, 429):
        return Ending("not_sent", f"The server answered {status}.")
    if request.is_stopped:
        return Ending("unknown", "Its host cancelled it after it was sent.")
    is_unreadable = error.code == types.PARSE_ERROR or error.message.startswith(
        "Unexpected content type"
    )
    if sort is ConnectionClosedError or (status == 200 and is_unreadable):
        return Ending("unknown", "The connection ended without an answer that could be read.")
    is_answer = status == 200 or 400 <= status < 500
    return None if is_answer else Ending("unknown", f"The server answered {status}.")


def _hiding(*secrets: str) -> Callable[[str], str]:
    scrubber = Scrubber()
    scrubber.hide_environment()
    for each in secrets:
        scrubber.hide(each)
    return scrubber.scrub


def lasting_environment() -> list[tuple[str, str]]:
    """The variables that may say where a server writes, less those that change when its host restarts."""
    return sorted(each for each in host_environment().items() if not _OF_A_LOGIN.search(each[0]))


@asynccontextmanager
async def to_command(
    words: Sequence[str],
    env: Mapping[str, str],
    cwd: str | None = None,
    errors: TextIO = sys.stderr,
    scrub: Callable[[str], str] | None = None,
    started: AbstractAsyncContextManager[Any] | None = None,
) -> AsyncIterator[Any]:
    """`started` gives the streams of this very program, if it is running already."""
    program = StdioServerParameters(command=words[0], args=[*words[1:]], env=dict(env), cwd=cwd)
    async with started or stdio_client(program, errors) as streams:
        secrets = (
            part
            for _, value, _, is_hidden in values_in(words)
            if is_hidden
            for part in (value, value.partition(": ")[2])  # The second is a header's value.
        )
        yield *streams, scrub or _hiding(*secrets)


@asynccontextmanager
async def to_url(
    url: str, headers: Mapping[str, str], scrub: Callable[[str], str] | None = None, **options: Any
) -> AsyncIterator[Any]:
    async def note_status(response: httpx2.Response) -> None:
        if response.request.method == "POST" and (request := _sending.get()):
            request.status = response.status_code

    # A server that closes an idle connection just as a write is sent would leave that in doubt.
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=1)
    timeout, hooks = httpx2.Timeout(None, connect=10), {"response": [note_status]}
    async with (
        httpx2.AsyncClient(
            headers=headers, limits=limits, timeout=timeout, event_hooks=hooks, **options
        ) as client,
        streamable_http_client(
            url, http_client=client, max_sse_event_size=None, keep_open_on_network_error=True
        ) as streams,
    ):
        yield *streams, scrub or _hiding(url, *headers.values())


def encoded(message: Message) -> bytes:
    return message.model_dump_json(by_alias=True, exclude_unset=True).encode()


class _Output(anyio.AsyncFile[str]):
    """Says when a message has left this process, since only then has an answer reached its caller."""

    def __init__(self) -> None:
        super().__init__(sys.stdout)
        self.is_open = True
        # One thread keeps the lines whole and in order, even if a task is cancelled while its line goes out.
        self._thread = ThreadPoolExecutor(1)

    async def write_line(self, line: bytes, before_its_end: Callable[[], None]) -> None:
        def write_through() -> None:
            # A host that is not reading holds this up, and has no message until its line ends.
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
            before_its_end()
            sys.stdout.buffer.write(b"\n")
            sys.stdout.buffer.flush()

        try:
            await asyncio.wrap_future(self._thread.submit(write_through))
        except OSError:
            self.is_open = False

    async def write(self, text: Any) -> int:
        """The SDK answers a malformed request by itself."""
        await self.write_line(text.encode().removesuffix(b"\n"), lambda: None)
        return len(text)

    async def flush(self) -> None:
        """Each line has been flushed already."""


async def relay_stdio(front: Front, host: Host, fixed: Fixed, connect: Connect) -> NoReturn:
    """It ends when the host or the server does, as the server itself would."""
    output = _Output()
    async with stdio_server(stdout=output) as (reader, _):

        async def send(message: Message) -> None:
            await output.write_line(encoded(message), lambda: relay.note_going_out(message))

        async def read_host() -> None:
            async for each in reader:
                if isinstance(each, Exception):  # The SDK has answered it.
                    continue
                if isinstance(each.message, types.JSONRPCRequest):
                    relay.ask(
                        Request(
                            each.message, send, lambda: fixed, has_reached=lambda: output.is_open
                        )
                    )
                else:
                    relay.pass_on(each.message)

        def hurry() -> None:
            """A host soon kills what it has signalled, and the server must not be left behind."""
            reading.cancel()
            stdio.PROCESS_TERMINATION_TIMEOUT = stdio.FORCE_KILL_TIMEOUT = _SIGNALLED_SECONDS
            asyncio.get_running_loop().call_later(_SIGNALLED_SECONDS, relay.stop_server)

        relay = Relay(front, host, connect, send)
        reading = asyncio.create_task(read_host())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, hurry)
        await asyncio.wait([reading, relay.running], return_when=asyncio.FIRST_COMPLETED)
        has_server_ended = relay.running.done()
        await relay.close()
        with suppress(OnceboxError, TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(front.store_notes_soon()), 2)
        if has_server_ended:
            print(
                relay.failure or f"The MCP server {front.name} has ended.",
                file=sys.stderr,
                flush=True,
            )
        # The SDK reads its input on a thread that an ordinary exit would wait for.
        os._exit(has_server_ended)
