"""An HTTP provider that can misbehave at the level of bytes. It shares no code with the product."""

import asyncio
import json
import socket
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    at: float = field(default_factory=time.monotonic)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def key(self):
        return self.headers.get("idempotency-key")


def answer(status=200, body=None, headers=(), *, acts=None, delay=0):
    """By default the provider acts on a 2xx and on nothing else."""

    async def behave(provider, request, writer):
        number = provider.act(request) if (status < 300 if acts is None else acts) else None
        await asyncio.sleep(delay)
        await provider.released()
        content = body(request) if callable(body) else {"id": number} if body is None else body
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(content)}"]
        lines += [f"{name}: {value}" for name, value in dict(headers).items()]
        writer.write("\r\n".join([*lines, "", ""]).encode() + content)
        await writer.drain()
        return True

    return behave


def act_then(ending):
    """Act, then "close" or "reset" the connection, or "hang" until the client leaves."""

    async def behave(provider, request, writer):
        provider.act(request)
        if ending == "reset":
            linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            writer.transport.abort()
        return ending == "hang"

    return behave


def stream(head, chunk=b"", pause=0.0, times=0):
    """Act, send `head`, then `chunk` so many times, and close."""

    async def behave(provider, request, writer):
        provider.act(request)
        writer.write(head)
        for _ in range(times):
            writer.write(chunk)
            await writer.drain()
            await asyncio.sleep(pause)

    return behave


class HttpProvider:
    """`effects` is its ledger. A request with a key that it remembers adds nothing to it."""

    def __init__(self, tls=None, port=0):
        self.port = port
        self.requests = []
        self.effects = []
        self.remembered = {}
        self.script = deque()
        self.routes = {}
        self.default = answer()
        self.holding = False
        self.connections = 0
        self.open_connections = 0
        self.in_flight = 0
        self.most_in_flight = 0
        self._tls = tls

    def then(self, *behaviours):
        self.script.extend(behaviours)

    def act(self, request):
        if request.key not in self.remembered:
            self.effects.append(request)
            if request.key is None:
                return len(self.effects)
            self.remembered[request.key] = len(self.effects)
        return self.remembered[request.key]

    async def released(self):
        while self.holding:
            await asyncio.sleep(0.01)

    def numbers(self):
        return sorted(effect.json["n"] for effect in self.effects)

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(started)], daemon=True)
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _run(self, started):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(
            self._serve, "127.0.0.1", self.port, ssl=self._tls, backlog=2048
        )
        self.port = server.sockets[0].getsockname()[1]
        self.url = f"http{'s' if self._tls else ''}://127.0.0.1:{self.port}"
        started.set()
        await self._stopping.wait()
        server.close()

    async def _serve(self, reader, writer):
        self.connections += 1
        self.open_connections += 1
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await self._exchange(reader, writer):
                pass
        self.open_connections -= 1
        writer.close()

    async def _exchange(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {k.lower(): v.strip() for k, v in (line.split(":", 1) for line in lines)}
        body = await reader.readexactly(int(headers.get("content-length", 0)))
        request = Request(*first.split()[:2], headers, body)
        self.requests.append(request)
        behave = self.routes.get(request.target.partition("?")[0]) or (
            self.script.popleft() if self.script else self.default
        )
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return await behave(self, request, writer)
        finally:
            self.in_flight -= 1
