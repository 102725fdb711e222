"""What the parts of one dispatcher share."""

import asyncio
import os
import secrets
import socket
from dataclasses import dataclass, field

from oncebox._postgres.database import Database
from oncebox_dispatcher.definitions import Definitions
from oncebox_dispatcher.memory import Memory


@dataclass(frozen=True, slots=True)
class Worker:
    name: str
    lease_seconds: float
    database: Database
    definitions: Definitions
    memory: Memory
    stopping: asyncio.Event = field(default_factory=asyncio.Event)


def worker_name() -> str:
    """The name is only for people to read. Leases have ids of their own."""
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
