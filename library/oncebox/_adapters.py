"""A block's own tools as each framework takes them. A framework is imported only when it is asked for."""

import warnings
from contextvars import ContextVar
from functools import cache
from typing import Any

from oncebox._blocks import CallableTool, call_id_of

# LangChain gives a call's id to `run`, and does not pass it on to `_run`.
_call_id: ContextVar[str | None] = ContextVar("oncebox_call_id", default=None)


def for_langchain(tool: CallableTool) -> Any:
    return _langchain_tool()(
        name=tool.name, description=tool.description, args_schema=tool.parameters, tool=tool
    )


@cache
def _langchain_tool() -> Any:
    from langchain_core.runnables import ensure_config
    from langchain_core.tools import BaseTool
    from pydantic import InstanceOf

    class OnceboxTool(BaseTool):
        """`_run` and `_arun` are the methods that LangChain asks a subclass to write.

        They name no parameter, so that a payload may have a field called `config` or `self`.
        """

        tool: InstanceOf[CallableTool]

        def run(self, *args: Any, **kwargs: Any) -> Any:
            _call_id.set(call_id_of(kwargs.get("tool_call_id")))
            return super().run(*args, **kwargs)

        async def arun(self, *args: Any, **kwargs: Any) -> Any:
            _call_id.set(call_id_of(kwargs.get("tool_call_id")))
            return await super().arun(*args, **kwargs)

        def _run(self, /, **arguments: Any) -> str:
            self._warn_if_resumable()
            return str(self.tool.call(arguments, _call_id.get()))

        async def _arun(self, /, **arguments: Any) -> str:
            self._warn_if_resumable()
            return str(await self.tool.acall(arguments, _call_id.get()))

        def _warn_if_resumable(self) -> None:
            """A graph is given a thread's id so that it can be resumed from that thread's checkpoint."""
            if self.tool.is_planned and "thread_id" in ensure_config()["configurable"]:
                warnings.warn(
                    "A plan lives in memory, and a graph that resumes will not call its tools again. "
                    "Record it within one node, or use outbox.tools().",
                    stacklevel=1,
                )

    return OnceboxTool


def for_openai_agents(tool: CallableTool) -> Any:
    import agents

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


def for_pydantic_ai(tool: CallableTool) -> Any:
    import pydantic_ai

    # A refusal is returned, not raised as ModelRetry, which would end the run on a second slip.
    async def call(**arguments: Any) -> str:
        return str(await tool.acall(arguments, None))

    return pydantic_ai.Tool.from_schema(call, tool.name, tool.description, tool.parameters)
