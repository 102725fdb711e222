"""Oncebox's guard in Pydantic AI."""

from collections.abc import Awaitable, Callable
from typing import Any

import pydantic_ai
from pydantic_ai import RunContext, ToolCallPart, ToolDefinition, ToolReturn
from pydantic_ai.capabilities import AbstractCapability

from oncebox._blocks import has_pydantic_ai_resumed
from oncebox._frameworks import FrameworkGuard
from oncebox.guarding.calls import Permit, Ran, Reading, Replayed
from oncebox.shared.declarations import ReturnType


class _Reading(Reading):
    def result_of(self, returned: Any) -> Any:
        return returned.return_value if isinstance(returned, ToolReturn) else returned


class Guard(FrameworkGuard, AbstractCapability[Any]):
    """A capability. `key` is given the `RunContext`. A pause raises `ApprovalRequired`."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def before_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        offered = (ctx.tool_manager and ctx.tool_manager.tools) or {}
        may_vary = bool(ctx.tool_manager and _may_vary(ctx.tool_manager.toolset))
        self._require_tools({*offered, *_function_tools(ctx)}, may_vary=may_vary)
        return request_context

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        if (name := tool_def.name) not in self._kinds:
            return await handler(args)
        given = call.args_as_dict()

        async def run(permit: Permit) -> Any:
            if not (permit.changes and ctx.tool_manager and ctx.tool_manager.tools):
                return await handler(permit.applied_to(args))
            validator = ctx.tool_manager.tools[name].args_validator
            corrected = permit.applied_to(given)
            return await handler(
                validator.validate_python(corrected, context=ctx.validation_context)
            )

        schema, resumed = tool_def.parameters_json_schema, has_pydantic_ai_resumed(ctx)
        tool = _function_tools(ctx).get(name)
        body = tool and tool.function
        guarded = self._call(
            name, given, schema, call.tool_call_id, ctx, resumed=resumed, body=body
        )
        match answer := await guarded.arun(run, _Reading()):
            case Ran(returned, sentence):
                return sentence or returned
            case Replayed(result, is_error):
                return result if is_error or not tool else ReturnType(tool.function).read(result)
        if pause := self._must_pause(answer):
            raise pydantic_ai.ApprovalRequired(pause)
        return answer

    def _execution_of(self, context: RunContext[Any]) -> str:
        return self._id_of(context.usage) if context.run_id is None else context.run_id


def _may_vary(toolset: Any) -> bool:
    """Whether a later step may offer a tool that this one does not."""
    inner = [*getattr(toolset, "toolsets", ()), *filter(None, [getattr(toolset, "wrapped", None)])]
    is_known = type(toolset).__module__.startswith("pydantic_ai.")
    return (
        not is_known
        or type(toolset).__name__.startswith(("Dynamic", "Filtered"))
        or any(map(_may_vary, inner))
    )


def _function_tools(ctx: RunContext[Any]) -> dict[str, pydantic_ai.Tool[Any]]:
    """The agent's own functions, with those that a `prepare` hides for now."""
    found: dict[str, pydantic_ai.Tool[Any]] = {}
    if ctx.tool_manager:
        ctx.tool_manager.toolset.apply(
            lambda toolset: found.update(
                toolset.tools if isinstance(toolset, pydantic_ai.FunctionToolset) else {}
            )
        )
    return found
