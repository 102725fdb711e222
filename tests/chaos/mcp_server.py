"""A server made with the MCP SDK. Where the provider drops its reply, the tool fails after its write."""

import sys

from mcp.server import MCPServer

from tests.chaos.tools import send

server = MCPServer("tracker", log_level="CRITICAL")


@server.tool()
def ticket(event: str, amount: int) -> str:
    send("ticket", event, amount)
    return "Opened."


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
