"""What the parts of one dispatcher share."""

import asyncio
import os
import secrets
import socket
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Struct

from oncebox.shared.database import Database
from oncebox.shared.transactions import Transaction, guard_transaction
from oncebox_core import catalog
from oncebox_core.catalog import StoredKind
from oncebox_core.effects import Job, queue
from oncebox_core.effects.jobs import find_unmoved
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


class PassedOver:
    """Effects that were locked when their verdict, or a lookup's finding, was to be stored.

    They were postponed while their sources were asked, so they would wait out a whole lease. Such locks
    are routine: PostgreSQL keeps the lock on a row that another batch looked at and found no longer due.
    """

    def __init__(self) -> None:
        self._jobs: list[Job] = []

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def lock_unmoved(self, tx: Transaction, jobs: list[Job]) -> set[int]:
        """Lock those that stand as they were read, and note the others."""
        locked = find_unmoved(tx, jobs, lock=True)
        self._jobs += [job for job in jobs if job.id not in locked]
        return locked

    async def wake(self, database: Database, lease_seconds: float) -> None:
        """Make those due that are free again, and forget those that have moved on."""
        if jobs := self._jobs[:]:
            still_locked = await database.run_async(self._wake, jobs, lease_seconds)
            self._jobs[: len(jobs)] = [job for job in jobs if job.id in still_locked]

    @staticmethod
    def _wake(tx: Transaction, jobs: list[Job], lease_seconds: float) -> set[int]:
        guard_transaction(tx, lease_seconds)
        free = find_unmoved(tx, jobs, lock=True)
        queue.postpone(tx, list(free), 0)
        return find_unmoved(tx, jobs, lock=False) - free


@dataclass(frozen=True, slots=True)
class Worker:
    name: str
    lease_seconds: float
    database: Database
    definitions: Definitions
    claim_log: ClaimLog
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    passed_over: PassedOver = field(default_factory=PassedOver)


def worker_name() -> str:
    """The name is only for people to read. Leases have ids of their own."""
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
