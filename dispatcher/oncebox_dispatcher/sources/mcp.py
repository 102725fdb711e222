"""Ask an MCP server, by one of its read tools."""

from oncebox_core.catalog.expressions.errors import UnfitValue
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.gate import Source
from oncebox_core.catalog.model.mcp import McpServer
from oncebox_dispatcher.outbound.mcp.replies import arguments_of, reply_of
from oncebox_dispatcher.outbound.mcp.sdk import load_sdk
from oncebox_dispatcher.outbound.replies import read_body
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outcomes import NotSent, Refused, Unknown
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.answers import says_failure, says_more
from oncebox_dispatcher.sources.base import Answer, Ask, Asker, NoAnswer


class McpAsker(Asker):
    def __init__(self, name: str, source: Source, server: McpServer, resources: Resources) -> None:
        super().__init__(name, source, resources)
        self._server = server

    def _begin(self) -> Ask:
        return self._ask

    async def _ask(self, scope: Scope, secrets: Secrets) -> Answer | NoAnswer:
        call = self._source.mcp
        assert call
        await load_sdk()
        try:
            arguments = arguments_of(call, scope, {})
        except UnfitValue as error:
            return NoAnswer(str(error))
        upstream = self._resources.upstream(self._server, secrets)
        answer = await upstream.read(call.tool, arguments, self._source.timeout)
        for token in upstream.tokens:
            secrets.hide(token)
        if isinstance(answer, NotSent | Refused | Unknown):
            return NoAnswer(answer.reason)
        reply = reply_of(answer)
        if "text" not in reply:
            return NoAnswer(reply["body"]["content"][0]["text"])
        if reply["is_error"]:
            return NoAnswer(f"It answered with an error: {secrets.scrub(reply['text'])[:300]}")
        said = read_body(reply["text"])
        if reply["structured"] is None:
            return Answer(said)
        # The SDKs wrap a tool's text in an object, which hides what that text says of itself.
        return Answer(reply["structured"], has_more=says_more(said) or says_failure(said))
