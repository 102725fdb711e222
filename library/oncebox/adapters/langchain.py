from typing import Any

from langchain_core.tools import BaseTool, StructuredTool

from oncebox.tools import Tool, Toolset


def adapt(toolset: Toolset, tool: Tool) -> BaseTool:
    def call(**arguments: Any) -> str:
        return str(toolset.call(tool.name, arguments))

    async def acall(**arguments: Any) -> str:
        return str(await toolset.acall(tool.name, arguments))

    return StructuredTool(
        name=tool.name,
        description=tool.description,
        args_schema=tool.parameters,
        func=call,
        coroutine=acall,
    )
