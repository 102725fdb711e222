"""What the demo's stories run on: a database, providers and real dispatcher processes."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from oncebox import OnceboxError, Outbox, State
from oncebox_core.catalog.loading import load_catalog
from oncebox_core.operations import publishing
from oncebox_core.store.effects.search import Filter, matching_ids
from oncebox_service.demo.providers import KeyedProvider, MailServer
from oncebox_service.postgres import provision

T = TypeVar("T")
_PATIENCE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class LedgerLine:
    provider: str
    requests: int | None
    entries: list[str]
    expected: list[str]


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
            url = stack.enter_context(provision.throwaway_cluster()).url
        else:
            url = stack.enter_context(provision.throwaway_database(server_url))
        provision.migrate(url)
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
