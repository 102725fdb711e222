"""Oncebox's tools in the OpenAI Agents SDK."""

import agents

from oncebox._blocks import CallableTool, call_id_of


def adapt(tool: CallableTool) -> agents.Tool:
    async def call(context: object, arguments: str) -> str:
        call_id = call_id_of(getattr(context, "tool_call_id", None))
        return str(await tool.acall(arguments, call_id))

    # Strict mode would rewrite the schema so that every optional field is required.
    return agents.FunctionTool(
        name=tool.name,
        description=tool.description,
        params_json_schema=tool.parameters,
        on_invoke_tool=call,
        strict_json_schema=False,
    )
