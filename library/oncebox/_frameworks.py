"""What an agent framework knows of the tool call that is running: its id, and whether its run has resumed.

A decorated function gets no context from its framework, so this asks those that are imported.
"""

import hashlib
import sys
from functools import cache
from typing import Any

from oncebox._blocks import is_in_a_block
from oncebox._limits import MAX_NAME_CHARACTERS


def framework_claims(tool: str) -> dict[str, Any]:
    """The fields to add to the call's `run`."""
    return _of_langgraph() | _of_pydantic_ai(tool)


def keep_out_of_caches() -> None:
    """CrewAI may answer a call with the result of an equal one, which was another customer's.

    It offers no hook that a plain function could use, so its cache is made to keep nothing inside a block.
    """
    if handler := getattr(
        sys.modules.get("crewai.agents.cache.cache_handler"), "CacheHandler", None
    ):
        _cache_only_outside_blocks(handler)


@cache
def _cache_only_outside_blocks(handler: Any) -> None:
    add = handler.add
    handler.add = lambda *args, **kwargs: None if is_in_a_block() else add(*args, **kwargs)


def call_id_of(given: str | None) -> str | None:
    """Some models' ids are empty, and others' carry a signature of several kilobytes."""
    if given and len(given) > MAX_NAME_CHARACTERS:
        return hashlib.sha256(given.encode()).hexdigest()
    return given or None


def _of_langgraph() -> dict[str, Any]:
    if "langgraph.pregel" not in sys.modules:
        return {}
    from langchain_core.runnables import ensure_config

    return {"resumed": True} if ensure_config()["configurable"].get("__pregel_resuming") else {}


def _of_pydantic_ai(tool: str) -> dict[str, Any]:
    find = getattr(sys.modules.get("pydantic_ai._run_context"), "get_current_run_context", None)
    if (context := find and find()) is None:
        return {}
    # Within another tool, the id is that tool's, and may cover many calls of this one.
    claims: dict[str, Any] = {}
    if context.tool_name == tool and context.tool_call_id:
        claims["call_id"] = call_id_of(context.tool_call_id)
    # It has resumed if an earlier run has already answered the user's last prompt with a call.
    for message in reversed(context.messages):
        parts = {part.part_kind for part in message.parts}
        if "user-prompt" in parts:
            break
        if "tool-call" in parts and message.run_id != context.run_id:
            return claims | {"resumed": True}
    return claims
