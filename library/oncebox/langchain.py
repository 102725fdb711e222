"""Oncebox's guard in LangChain and LangGraph."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from langchain_core.messages import ToolMessage
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES
from langchain_core.utils.function_calling import convert_to_openai_tool

from oncebox._frameworks import FrameworkGuard
from oncebox.guarding import values
from oncebox.guarding.calls import Answer, GuardedCall, Permit, Ran, Reading, Replayed
from oncebox.shared.claims import Ending
from oncebox.states import State

# A graph with only a ToolNode needs LangGraph, and not LangChain.
if TYPE_CHECKING or find_spec("langchain"):
    from langchain.agents.middleware import AgentMiddleware
else:
    AgentMiddleware = object


class _Reading(Reading):
    def __init__(self, call_id: str) -> None:
        self._call_id = call_id

    def message_in(self, returned: Any) -> ToolMessage | None:
        """A tool that changes the graph's state returns its message within a `Command`."""
        for part in returned if isinstance(returned, list) else [returned]:
            update = getattr(part, "update", [part])
            for each in update.values() if isinstance(update, dict) else [update]:
                for message in each if isinstance(each, list) else [each]:
                    if isinstance(message, ToolMessage) and message.tool_call_id == self._call_id:
                        return message
        return None

    def ending_of_return(self, returned: Any, payload: dict[str, Any]) -> Ending:
        if (message := self.message_in(returned)) is None:
            return Ending("confirmed", reply={"truncated": True})
        result: Any = message.content
        if message.status == "error" and (found := _INVALID.match(str(result))):
            return values.refused_arguments(found[1])
        # LangChain has made text of the result, and rules and people need its fields.
        if isinstance(result, str) and len(result) < _MOST_PARSED:
            with suppress(ValueError, RecursionError):
                parsed = json.loads(result)
                result = parsed if _as_content(parsed) == result else result
        ending = values.ending_of_return(result, payload, is_error=message.status == "error")
        return replace(ending, reply=(ending.reply or {}) | {"status": message.status})


_MOST_PARSED = 100_000
_INVALID = re.compile(
    r"Error invoking tool '.* with error:\n(.*)\n Please fix the error", re.DOTALL
)


def _as_content(result: Any) -> Any:
    is_blocks = (
        isinstance(result, list)
        and result
        and all(
            isinstance(each, dict) and each.get("type") in TOOL_MESSAGE_BLOCK_TYPES
            for each in result
        )
    )
    if isinstance(result, str) or is_blocks:
        return result
    return json.dumps(result, ensure_ascii=False, default=float)


class Guard(FrameworkGuard, AgentMiddleware[Any, Any, Any] if TYPE_CHECKING else AgentMiddleware):  # type: ignore[misc]
    """Middleware for `create_agent`. A `ToolNode` takes its `wrap_tool_call` and `awrap_tool_call`.

    `key` is given the `ToolRuntime`. A pause calls `interrupt`, which needs a checkpointer.
    """

    @property
    def name(self) -> str:
        return f"oncebox_{'_'.join(self._kinds)}"

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        if (guarded := self._guarded(request)) is None:
            return handler(request)
        reading = _Reading(request.tool_call["id"])
        answer = guarded.run(lambda permit: handler(_corrected(request, permit)), reading)
        return self._message(request, answer, reading)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        if (guarded := self._guarded(request)) is None:
            return await handler(request)
        reading = _Reading(request.tool_call["id"])
        answer = await guarded.arun(lambda permit: handler(_corrected(request, permit)), reading)
        return self._message(request, answer, reading)

    def _guarded(self, request: Any) -> GuardedCall | None:
        call, runtime = request.tool_call, request.runtime
        # Only here is the whole list known, since other middleware may hide tools from the model.
        if request.tool and getattr(runtime, "tools", None):
            self._require_tools([each.name for each in runtime.tools])
        if call["name"] not in self._kinds:
            return None
        schema = request.tool and convert_to_openai_tool(request.tool)["function"].get("parameters")
        body = (
            getattr(request.tool, "func", None)
            or getattr(request.tool, "coroutine", None)
            or request.tool
        )
        resumed = bool(runtime.config.get("configurable", {}).get("__pregel_resuming"))
        return self._call(
            call["name"], call["args"], schema, call["id"], runtime, resumed=resumed, body=body
        )

    def _message(self, request: Any, answer: Answer, reading: _Reading) -> Any:
        call = request.tool_call
        reply = partial(ToolMessage, name=call["name"], tool_call_id=call["id"])
        match answer:
            case Ran(returned, sentence):
                if sentence and (message := reading.message_in(returned)):
                    message.content = str(sentence)
                return returned
            case Replayed(result, _, stored):
                return reply(_as_content(result), status=stored.get("status", "success"))
        if pause := self._must_pause(answer):
            from langgraph.types import interrupt

            # Each earlier resume's value is handed out once. The call still waits, so it pauses anew.
            while True:
                interrupt(pause)
        has_failed = answer.receipt is None or answer.receipt.state in (State.ERRORED, State.FAILED)
        return reply(str(answer), status="error" if has_failed else "success")

    def _execution_of(self, context: Any) -> str:
        """LangGraph has no id for a local run, but makes this function anew for each."""
        return self._id_of(context.stream_writer)


def _corrected(request: Any, permit: Permit) -> Any:
    if not permit.changes:
        return request
    return request.override(
        tool_call=request.tool_call | {"args": permit.applied_to(request.tool_call["args"])}
    )
