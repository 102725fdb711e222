"""Record what an agent intends, in the transaction that stores its decision."""

from oncebox.async_outbox import AsyncOutbox
from oncebox.errors import (
    Accepted,
    CatalogError,
    Conflict,
    Forbidden,
    InvalidFunction,
    InvalidInput,
    InvalidPayload,
    NoBlock,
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
from oncebox.functions import effect
from oncebox.outbox import Outbox
from oncebox.shared.models import Call, Decision, Effect, Intent, Receipt, Sentence
from oncebox.states import State
from oncebox.tools import Plan, ToolResult, Tools

__all__ = [
    "Accepted",
    "AsyncOutbox",
    "Call",
    "CatalogError",
    "Conflict",
    "Decision",
    "Effect",
    "Forbidden",
    "Intent",
    "InvalidFunction",
    "InvalidInput",
    "InvalidPayload",
    "NoBlock",
    "NoTransaction",
    "NotFound",
    "NotSent",
    "OnceboxError",
    "Outbox",
    "Plan",
    "Receipt",
    "Refused",
    "SchemaOutdated",
    "Sentence",
    "State",
    "TooLarge",
    "ToolResult",
    "Tools",
    "Unauthenticated",
    "Unavailable",
    "UnknownKind",
    "WaitTimeout",
    "WrongState",
    "effect",
]
