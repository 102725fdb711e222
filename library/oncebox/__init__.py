"""Record what an agent intends, in the transaction that stores its decision."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from oncebox.guards import guard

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
    "dispatching",
    "effect",
    "guard",
]
# These are imported when first used, since each needs pydantic, a framework or the dispatcher.
_FRAMEWORKS = ("adk", "langchain", "openai_agents", "pydantic_ai")


def __getattr__(name: str) -> Any:
    if name == "guard":
        return import_module("oncebox.guards").guard
    if name in _FRAMEWORKS:
        return import_module(f"oncebox.{name}")
    raise AttributeError(f"module 'oncebox' has no attribute {name!r}")


def dispatching(
    file: str | os.PathLike[str] | None = None,
    *,
    database_url: str | None = None,
    replace: bool = False,
) -> Any:
    """Migrate, apply the catalog or Python file, and dispatch in this process until the block ends.

    Enter it with `with` or `async with`. It needs `oncebox`, or `oncebox-slim[dispatch]`.
    """
    with import_module("oncebox_service").needing_extra("oncebox.dispatching", "dispatch"):
        embedded = import_module("oncebox_service.embedded")
    return embedded.Dispatching(file, database_url, may_loosen=replace)
