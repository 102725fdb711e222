"""Stand-in providers on loopback. Each keeps its own ledger, apart from the outbox's tables."""

import email
import email.policy
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import SMTP, Envelope

from oncebox_service.postgres.cluster import free_port


class KeyedProvider:
    """An HTTP API that honours Idempotency-Key, as payment gateways do."""

    def __init__(self, id_prefix: str) -> None:
        self.ledger: list[dict[str, Any]] = []
        self.requests = 0
        self.answering = threading.Event()
        self.answering.set()
        self.lose_next_reply = False
        self._id_prefix = id_prefix
        self._by_key: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()

    def accept(self, key: str | None, fields: dict[str, Any]) -> dict[str, Any] | None:
        """The reply, or None if it gets lost."""
        with self._lock:
            self.requests += 1
            entry = self._by_key.get(key or "")
            if entry is None:
                entry = {"id": f"{self._id_prefix}{len(self.ledger) + 1}", **fields}
                self.ledger.append(entry)
                if key:
                    self._by_key[key] = entry
            lost, self.lose_next_reply = self.lose_next_reply, False
        self.answering.wait()
        return None if lost else entry

    @contextmanager
    def serve(self) -> Iterator[str]:
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if reply := provider.accept(self.headers["Idempotency-Key"], fields):
                    with suppress(ConnectionError):  # The dispatcher may have been killed.
                        self.send_response(201)
                        self.end_headers()
                        self.wfile.write(json.dumps(reply).encode())

            def log_message(self, format: str, *args: Any) -> None:
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                self.answering.set()
                server.shutdown()


class MailServer:
    """Defers the first mail that it is offered, as a busy server does."""

    def __init__(self) -> None:
        self.ledger: list[Message] = []
        self.requests = 0
        self.hang_up_next = False

    async def handle_DATA(self, server: SMTP, _session: object, envelope: Envelope) -> str:
        self.requests += 1
        if self.requests == 1:
            return "451 Try again later"
        content = envelope.original_content or b""
        self.ledger.append(email.message_from_bytes(content, policy=email.policy.default))
        if self.hang_up_next and server.transport:
            self.hang_up_next = False
            server.transport.close()
        return "250 Queued"

    @contextmanager
    def serve(self) -> Iterator[str]:
        controller = Controller(self, "127.0.0.1", free_port(), server_hostname="localhost")
        controller.start()
        try:
            yield f"smtp://127.0.0.1:{controller.port}"
        finally:
            controller.stop()
