"""A server made with the MCP SDK. Where the provider drops its reply, the tool fails after its write."""

import sys

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from tests.chaos.tools import DONE, Busy, Declined, send

server = MCPServer("tracker", log_level="CRITICAL")


@server.tool()
def ticket(event: str, amount: int) -> str:
    send("ticket", event, amount)
    return "Opened."


@server.tool()
def label(event: str, amount: int) -> str:
    try:
        send("labels_label", event, amount)
    except (Declined, Busy) as error:
        raise ToolError(type(error).__name__) from None
    except OSError:
        raise ToolError("The carrier timed out.") from None
    return DONE


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
