"""The keys that name an MCP server, and a call of one of its tools."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.names import environment_name, server_name
from oncebox_core.catalog.model.sections import HeaderName, Section, Text, Tree
from oncebox_core.catalog.model.senders import Endpoint, OAuth2, ReplyRule, Tls
from oncebox_core.catalog.model.walking import walk
from oncebox_core.durations import Seconds

ServerName = Annotated[str, AfterValidator(server_name)]
ToolName = Annotated[str, Field(min_length=1, max_length=255)]


class McpServer(Section):
    url: Text | None = None
    headers: dict[HeaderName, Text] = {}
    oauth2: OAuth2 | None = None
    tls: Tls | None = None
    proxy: Text | None = None
    command: list[Text] | None = Field(None, min_length=1)
    env: dict[Annotated[str, AfterValidator(environment_name)], Text] = {}
    cwd: Text | None = None
    reads: list[ToolName] = []
    errors: Literal["unknown", "refused"] = "unknown"
    concurrency: int | None = Field(None, ge=1)
    timeout: Seconds = 60.0

    @cached_property
    def roots(self) -> set[str]:
        """The variables that its templates read, which can be `tenant` and `connection`."""
        templates = (found for _, found in walk(self) if isinstance(found, Template))
        return {root for each in templates for one in each.expressions for root in one.roots}

    @cached_property
    def endpoint(self) -> Endpoint | None:
        if self.url is None:
            return None
        return Endpoint.model_construct(
            url=self.url, headers=self.headers, oauth2=self.oauth2, tls=self.tls, proxy=self.proxy
        )


class StoredServer(McpServer):
    """A server as `apply` stores it for gateways. `tools` has the tool that each of its kinds calls."""

    tools: dict[str, str] = {}


class McpCall(Section):
    server: ServerName
    tool: ToolName
    arguments: Tree = None


class Mcp(McpCall):
    replies: list[ReplyRule] = []
