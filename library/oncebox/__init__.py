"""Record what an agent intends, in the transaction that stores its decision."""

from oncebox.async_outbox import AsyncOutbox
from oncebox.errors import (
    CatalogError,
    Conflict,
    Forbidden,
    InvalidInput,
    InvalidPayload,
    NotFound,
    NoTransaction,
    NotSent,
    OnceboxError,
    Refused,
    SchemaOutdated,
    UnknownKind,
    WaitTimeout,
    WrongState,
)
from oncebox.models import Decision, Effect, Intent, Receipt
from oncebox.outbox import Outbox
from oncebox.states import State

__all__ = [
    "AsyncOutbox",
    "CatalogError",
    "Conflict",
    "Decision",
    "Effect",
    "Forbidden",
    "Intent",
    "InvalidInput",
    "InvalidPayload",
    "NoTransaction",
    "NotFound",
    "NotSent",
    "OnceboxError",
    "Outbox",
    "Receipt",
    "Refused",
    "SchemaOutdated",
    "State",
    "UnknownKind",
    "WaitTimeout",
    "WrongState",
]
