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
    TooLarge,
    Unauthenticated,
    Unavailable,
    UnknownKind,
    WaitTimeout,
    WrongState,
)
from oncebox.models import Decision, Effect, Intent, Receipt
from oncebox.outbox import Outbox
from oncebox.states import State
from oncebox.tools import Plan, ToolResult, Tools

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
    "Plan",
    "Receipt",
    "Refused",
    "SchemaOutdated",
    "State",
    "TooLarge",
    "ToolResult",
    "Tools",
    "Unauthenticated",
    "Unavailable",
    "UnknownKind",
    "WaitTimeout",
    "WrongState",
]
