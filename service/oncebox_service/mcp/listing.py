"""Ask a server for its tools, for gateways, `import` and `doctor`."""

from oncebox.errors import OnceboxError
from oncebox_core.catalog.model.mcp import McpServer
from oncebox_dispatcher.outbound.mcp.upstream import Tools
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outcomes import Hold, NotSent
from oncebox_dispatcher.secrets import Secrets

_LONGEST_REASON = 800


class Unreachable(OnceboxError):
    """The server did not list its tools."""


class NotSetUp(Unreachable):
    """This process lacks a variable or a file that reaching the server needs."""


def explained(name: str, reason: str, secrets: Secrets) -> str:
    return f"The MCP server {name} cannot be used. {secrets.scrub(reason)[:_LONGEST_REASON]}"


async def list_upstream(
    name: str,
    server: McpServer,
    resources: Resources,
    secrets: Secrets | None = None,
    *,
    or_last: bool = False,
) -> Tools:
    """With `or_last`, a server that cannot be reached is taken to have the tools that it last had."""
    secrets = secrets or Secrets(plain=("PATH", "HOME"))
    try:
        upstream = resources.upstream(server, secrets)
    except Hold as hold:
        raise NotSetUp(explained(name, str(hold), secrets)) from None
    # This waits a little longer than the start may take, since a failed start says more.
    tools = await upstream.list_tools(server.timeout + 5)
    if not isinstance(tools, NotSent):
        return tools
    if or_last and upstream.tools is not None:
        return upstream.tools
    raise Unreachable(explained(name, tools.reason, secrets))


async def list_once(
    name: str, server: McpServer, secrets: Secrets | None = None, database_url: str = ""
) -> Tools:
    resources = Resources(database_url)
    try:
        return await list_upstream(name, server, resources, secrets)
    finally:
        await resources.close()
