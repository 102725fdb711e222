"""Oncebox's guard in the OpenAI Agents SDK."""

import copy
import json
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import agents
from agents import agent_tool_state
from agents.tool_context import ToolContext

from oncebox._frameworks import FrameworkGuard, Writes
from oncebox.errors import InvalidFunction
from oncebox.guarding import values
from oncebox.guarding.calls import PAUSED, GuardedCall, Permit, Ran, Reading, Replayed
from oncebox.guarding.kinds import GuardedKind
from oncebox.shared.claims import Ending
from oncebox.shared.declarations import ReturnType
from oncebox.shared.jsontext import dumps


def guard(tools: Iterable[Any], writes: Writes, **options: Any) -> list[Any]:
    """The same tools, with guarded copies of those that `writes` names. The originals stay as they are.

    It takes the options of any framework's Guard. `key` is given the run's context wrapper, and a
    pause is the SDK's own interruption for approval.
    """
    return _Guard(writes, **options).wrap(list(tools))


class _Reading(Reading):
    """The SDK turns a tool's exception into text. `error` is that exception."""

    def __init__(self, kind: GuardedKind, context: ToolContext[Any]) -> None:
        self.error: Exception | None = None
        self._kind, self._context = kind, context

    def ending_of_return(self, returned: Any, payload: dict[str, Any]) -> Ending:
        if isinstance(self.error, agents.ModelBehaviorError) and "Invalid JSON input" in str(
            self.error
        ):
            return values.refused_arguments(str(self.error).partition("\n")[0])
        if self.error:
            return self.ending_of_error(self.error, self._kind)
        # An agent that is used as a tool returns nothing when one of its own tools awaits approval.
        call, scope = (
            self._context.tool_call,
            agent_tool_state.get_agent_tool_state_scope(self._context),
        )
        if getattr(
            call and agent_tool_state.peek_agent_tool_run_result(call, scope_id=scope),
            "interruptions",
            None,
        ):
            return PAUSED
        return super().ending_of_return(returned, payload)


_reading: ContextVar[_Reading] = ContextVar("oncebox_reading")


def _noting_errors(tool: agents.FunctionTool) -> agents.FunctionTool:
    """A copy whose invoker, which is then a copy too, tells the current call of what it swallows."""
    noting = copy.copy(tool)
    invoker: Any = noting.on_invoke_tool
    if handled := getattr(invoker, "_on_handled_error", None):

        def note(tool: Any, error: Exception, *more: Any) -> None:
            _reading.get().error = error
            handled(tool, error, *more)

        invoker._on_handled_error = note  # noqa: SLF001
    return noting


class _Guard(FrameworkGuard):
    def wrap(self, tools: list[Any]) -> list[Any]:
        names = [each.name for each in tools if isinstance(each, agents.FunctionTool)]
        self._require_tools(names)
        for name in (name for name in self._kinds if names.count(name) > 1):
            raise InvalidFunction(f"Two tools are named {name}, and would be one kind. Rename one.")
        is_write = [
            isinstance(each, agents.FunctionTool) and each.name in self._kinds for each in tools
        ]
        return [
            self._wrapped(each) if wraps else each
            for each, wraps in zip(tools, is_write, strict=True)
        ]

    def _wrapped(self, tool: agents.FunctionTool) -> agents.FunctionTool:
        inner, outer = _noting_errors(tool), copy.copy(tool)
        return_type = ReturnType(getattr(tool, "__wrapped__", tool.on_invoke_tool))

        async def invoke(context: ToolContext[Any], text: str) -> Any:
            given = _arguments(text)

            async def run(permit: Permit) -> Any:
                corrected = dumps(permit.applied_to(given)) if permit.changes else text
                return await inner.on_invoke_tool(context, corrected)

            _reading.set(reading := _Reading(self._kinds[tool.name], context))
            guarded = self._guarded(tool, given, context.tool_call_id, context)
            match answer := await guarded.arun(run, reading):
                case Ran(returned, sentence):
                    return sentence or returned
                case Replayed(result, is_error):
                    return result if is_error else return_type.read(result)
            return answer

        async def needs_approval(context: Any, given: dict[str, Any], call_id: str) -> bool:
            # This is private to the SDK, and also asks for approval where validation would change the call.
            from agents.util._approvals import evaluate_function_tool_approval

            own = await evaluate_function_tool_approval(tool, context, json.dumps(given), call_id)
            if own.outcome != "invoke" or not self._pause:
                return own.outcome != "invoke"
            return await self._guarded(tool, given, call_id, context).awaits_approval()

        outer.on_invoke_tool = invoke
        if self._pause or callable(tool.needs_approval):
            outer.needs_approval = needs_approval
        return outer

    def _guarded(
        self, tool: agents.FunctionTool, given: dict[str, Any], call_id: str, context: Any
    ) -> GuardedCall:
        # A run that is restored from its state knows the approvals by which it was resumed.
        resumed = bool(getattr(context, "_approvals", None))
        return self._call(
            tool.name,
            given,
            tool.params_json_schema,
            call_id,
            context,
            resumed=resumed,
            body=getattr(tool, "__wrapped__", None),
        )

    def _execution_of(self, context: Any) -> str:
        """The SDK has no id for a run, but all of its contexts share one count of usage."""
        return self._id_of(context.usage)


def _arguments(text: str) -> dict[str, Any]:
    """The tool itself says what is wrong with arguments that are no JSON object."""
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(text or "{}"), dict):
            return given
    return {"arguments": text}
