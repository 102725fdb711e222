"""What the demo's stories run on: a database, providers and real dispatcher processes."""

import email
import email.policy
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, TypeVar

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import SMTP, Envelope
from msgspec import Struct

from oncebox import OnceboxError, Outbox, State
from oncebox_core import publishing
from oncebox_core.catalog import load_catalog
from oncebox_core.effects.search import Filter, matching_ids
from oncebox_service import postgres
from oncebox_service.postgres import free_port

T = TypeVar("T")
_PATIENCE_SECONDS = 60


class LedgerLine(Struct, frozen=True):
    provider: str
    requests: int | None
    entries: list[str]
    expected: list[str]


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


@dataclass
class Stage:
    url: str
    outbox: Outbox
    gateway: KeyedProvider = field(default_factory=lambda: KeyedProvider("ch_"))
    erp: KeyedProvider = field(default_factory=lambda: KeyedProvider("PO-"))
    mail: MailServer = field(default_factory=MailServer)
    variables: dict[str, str] = field(default_factory=dict)
    dispatchers: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def start_dispatcher(self) -> subprocess.Popen[bytes]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("ONCEBOX_")}
        settings = {"ONCEBOX_DATABASE_URL": self.url, "ONCEBOX_LEASE": "2s"}
        dispatcher = subprocess.Popen(
            [sys.executable, "-P", "-m", "oncebox_service", "dispatch", "--log-level", "error"],
            env=inherited | settings | self.variables,
        )
        self.dispatchers.append(dispatcher)
        return dispatcher

    def until(self, what: str, condition: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := condition()):
            if time.monotonic() > deadline or self.dispatchers[-1].poll() is not None:
                raise OnceboxError(f"The demo gave up waiting for {what}.")
            time.sleep(0.02)
        return found

    def drain(self) -> None:
        """Let whatever was recorded reach its provider, so that a ledger would show a duplicate."""
        under_way = Filter(states=(State.PROPOSED, State.READY, State.RUNNING))
        self.until(
            "the outbox to drain", lambda: not self.outbox.database.run(matching_ids, under_way)
        )

    def stop_dispatchers(self) -> None:
        self.gateway.answering.set()
        for dispatcher in self.dispatchers:
            dispatcher.terminate()
            dispatcher.wait()


@contextmanager
def set_stage(server_url: str | None) -> Iterator[Stage]:
    """On a given server, the demo makes a database of its own, and so touches no real catalog."""
    with ExitStack() as stack:
        if server_url is None:
            url = stack.enter_context(postgres.throwaway_cluster()).url
        else:
            url = stack.enter_context(postgres.throwaway_database(server_url))
        postgres.migrate(url)
        stage = Stage(url, Outbox(url))
        stack.callback(stage.outbox.engine.dispose)
        catalog = load_catalog(Path(__file__).with_name("catalog.yaml"))
        stage.outbox.database.run(publishing.apply, catalog, "demo")
        stage.variables = {
            "DEMO_GATEWAY_URL": stack.enter_context(stage.gateway.serve()),
            "DEMO_GATEWAY_TOKEN": "stand-in-token",
            "DEMO_ERP_URL": stack.enter_context(stage.erp.serve()),
            "DEMO_SMTP_URL": stack.enter_context(stage.mail.serve()),
        }
        stack.callback(stage.stop_dispatchers)
        yield stage
