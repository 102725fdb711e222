"""Oncebox's tools in Pydantic AI."""

from typing import Any

import pydantic_ai

from oncebox._blocks import CallableTool


def adapt(tool: CallableTool) -> pydantic_ai.Tool[Any]:
    # A refusal is returned, not raised as ModelRetry, which would end the run on a second slip.
    async def call(**arguments: Any) -> str:
        return str(await tool.acall(arguments, None))

    return pydantic_ai.Tool.from_schema(call, tool.name, tool.description, tool.parameters)
