"""What the parts of one dispatcher share."""

import asyncio
import os
import secrets
import socket
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Struct

from oncebox.shared.database import Database
from oncebox.shared.transactions import Transaction
from oncebox_core import catalog
from oncebox_core.catalog import StoredKind
from oncebox_dispatcher.heartbeat import ClaimLog
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders import make_sender
from oncebox_dispatcher.senders.base import Sender
from oncebox_dispatcher.sources import Connections, make_connections, make_reader
from oncebox_dispatcher.sources.base import SourceReader


class Definition(Struct, frozen=True):
    """One version of a kind, with what sends it and what asks its sources."""

    name: str
    version: int
    kind: StoredKind
    sender: Sender
    readers: dict[str, SourceReader]
    lookup: SourceReader | None
    connections: Connections | None

    def forget_connection(self, secrets: Secrets) -> None:
        """Something that used this tenant's connection has failed."""
        if self.connections:
            self.connections.forget(secrets)

    @property
    def slots(self) -> int:
        return self.kind.given_slots or min(
            self.kind.slots, self.sender.default_slots or self.kind.slots
        )

    @property
    def has_spare_slots(self) -> bool:
        """A table, or an MCP server that all tenants share, takes only so many calls whoever makes them."""
        is_shared = self.kind.sql or (self.kind.mcp and not self.kind.connection)
        return self.kind.per_tenant and not (is_shared or self.kind.in_place)

    @property
    def calls_out(self) -> bool:
        """Whether its facts take a call for each effect."""
        return any(source.sql is None for source in self.kind.facts.values())


class Definitions:
    """A stored version never changes, so it is read once."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._known: dict[str, dict[int, Definition]] = defaultdict(dict)

    async def warm_up(self, name: str) -> None:
        for definition in list(self._known[name].values()):
            await definition.sender.warm_up()

    def forget(self) -> None:
        self._known.clear()

    def get(self, tx: Transaction, name: str, version: int) -> Definition:
        if version not in self._known[name]:
            kind = catalog.stored_kind(tx, name, version)
            sender = make_sender(name, kind, self._resources)
            readers = {
                fact: make_reader(name, kind, each, self._resources)
                for fact, each in kind.facts.items()
            }
            lookup = make_reader(name, kind, kind.lookup, self._resources) if kind.lookup else None
            connections = make_connections(name, kind, self._resources)
            self._known[name][version] = Definition(
                name, version, kind, sender, readers, lookup, connections
            )
        return self._known[name][version]


@dataclass(frozen=True, slots=True)
class Worker:
    name: str
    lease_seconds: float
    database: Database
    definitions: Definitions
    claim_log: ClaimLog
    stopping: asyncio.Event = field(default_factory=asyncio.Event)


def worker_name() -> str:
    """The name is only for people to read. Leases have ids of their own."""
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
