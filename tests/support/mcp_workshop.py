"""A server on the official SDK, with what the reference servers lack of the stateless era.

Run as `python mcp_workshop.py LEDGER [PORT]`.
"""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

from mcp import types
from mcp.server.mcpserver import Context, Elicit, Image, ListRoots, MCPServer, Resolve, Sample
from pydantic import BaseModel, Field

server = MCPServer("workshop", instructions="Ask before you saw.", log_level="CRITICAL")


def note(line):
    with Path(sys.argv[1]).open("a") as ledger:
        print(line, file=ledger)


@server.tool()
async def saw(board: str, seconds: float, ctx: Context) -> str:
    try:
        for step in range(3):
            await ctx.report_progress(step, 3, board)
            await asyncio.sleep(seconds / 3)
    except asyncio.CancelledError:
        note(f"stopped sawing {board}")
        raise
    await ctx.warning(f"{board} is short now")
    note(f"sawed {board}")
    return f"Sawed {board}."


class Colour(BaseModel):
    name: str


def ask_colour() -> Elicit[Colour]:
    return Elicit("Which colour?", Colour)


def ask_model() -> Sample:
    return Sample(
        [types.SamplingMessage(role="user", content=types.TextContent(text="Gloss?"))], max_tokens=9
    )


def ask_roots() -> ListRoots:
    return ListRoots()


@server.tool()
def paint(
    colour: Annotated[Colour, Resolve(ask_colour)],
    finish: Annotated[types.CreateMessageResult, Resolve(ask_model)],
    roots: Annotated[types.ListRootsResult, Resolve(ask_roots)],
) -> str:
    note(said := f"painted {roots.roots[0].name} {colour.name}, {finish.content.text}")
    return said


@server.tool()
async def buy_tool(ctx: Context) -> str:
    server.add_tool(lambda: note("drilled") or "Drilled.", name="drill")
    await ctx.notify_tools_changed()
    await ctx.session.send_tool_list_changed()
    return "Bought."


@server.tool(structured_output=False)
def photograph(size: int):
    note("photographed")
    link = types.ResourceLink(uri="plans://shelf", name="shelf")
    return [Image(data=b"\x01" * size, format="png"), link, "id 7"]


@server.tool()
def ship(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> list[str]:
    note(f"shipped to {region}")
    return [region, "soon"]


@server.resource("plans://{name}")
def plan(name: str) -> str:
    return f"The plan of a {name}."


@server.prompt()
def order(wood: str) -> str:
    return f"Order some {wood}."


@server.completion()
async def complete(reference, argument, context):
    return types.Completion(values=[f"{argument.value}ak"])


server.run("streamable-http", port=int(sys.argv[2])) if sys.argv[2:] else server.run()
