"""Serve a set of tools as an MCP server, and tell a model and its integrator what went wrong."""

import signal
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from oncebox._bindings import BoundKind
from oncebox._postgres.database import DATABASE_ERRORS, cause_of
from oncebox._version import VERSION
from oncebox.errors import OnceboxError, Unavailable
from oncebox_service.mcp.bindings import Binding

Context = ServerRequestContext[Any, Any]
_RECORDS = types.ToolAnnotations(
    read_only_hint=False, destructive_hint=True, idempotent_hint=True, open_world_hint=True
)


class Offer(ABC):
    """The tools of one MCP server of ours."""

    name: str
    instructions: str

    @abstractmethod
    async def list_tools(self, binding: Binding) -> list[types.Tool]: ...

    @abstractmethod
    async def call(
        self, binding: Binding, tool: str, arguments: dict[str, Any]
    ) -> types.CallToolResult: ...

    def refusal(self, message: str) -> types.CallToolResult:
        return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield


def tool_of(kind: BoundKind, name: str, output_schema: dict[str, Any] | None = None) -> types.Tool:
    return types.Tool(
        name=name,
        description=kind.description,
        input_schema=kind.parameters,
        output_schema=output_schema,
        annotations=_RECORDS,
    )


def create_server(offer: Offer, binding_of: Callable[[Context], Binding]) -> Server[Any]:
    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        try:
            return types.ListToolsResult(tools=await offer.list_tools(binding_of(context)))
        except OnceboxError as error:
            code = types.INTERNAL_ERROR if isinstance(error, Unavailable) else types.INVALID_REQUEST
            raise MCPError(code, str(error)) from None
        except DATABASE_ERRORS as error:
            raise MCPError(types.INTERNAL_ERROR, cause_of(error)) from None

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            binding = binding_of(context).with_meta(context.meta or {})
            return await offer.call(binding, call.name, call.arguments or {})
        except (Unavailable, *DATABASE_ERRORS):
            return offer.refusal(
                "The outbox cannot take this now; make the same call again shortly."
            )
        except OnceboxError as error:
            return offer.refusal(
                f"Nothing was recorded, and no argument can mend this. For the integrator: {error}"
            )

    return Server(
        offer.name,
        version=VERSION,
        instructions=offer.instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def serve_stdio(offer: Offer, binding: Binding) -> None:
    # The SDK reads its input on a thread that Ctrl-C would wait for. Children end by themselves.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    server = create_server(offer, lambda _: binding)
    async with offer.running(), stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())
