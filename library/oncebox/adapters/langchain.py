import warnings
from typing import Any

from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool

from oncebox.tools import Plan, Tool, Toolset


class _OnceboxTool(BaseTool):
    toolset: Toolset

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        """As one argument: LangChain would take a keyword such as `config` for its own."""
        is_resumable = ensure_config()["configurable"].get("__pregel_checkpointer")
        if is_resumable and isinstance(self.toolset, Plan):
            warnings.warn(
                "A plan lives in memory, and a graph that resumes will not call its tools again. "
                "Record it within one node, or use outbox.tools().",
                stacklevel=1,
            )
        return (tool_input,), {}

    def _run(self, arguments: dict[str, Any]) -> str:
        return str(self.toolset.call(self.name, arguments))

    async def _arun(self, arguments: dict[str, Any]) -> str:
        return str(await self.toolset.acall(self.name, arguments))


def adapt(toolset: Toolset, tool: Tool) -> BaseTool:
    return _OnceboxTool(
        name=tool.name, description=tool.description, args_schema=tool.parameters, toolset=toolset
    )
