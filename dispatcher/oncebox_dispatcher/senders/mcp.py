"""The `mcp` sender: call a server's tool, and say what its answer means."""

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from oncebox.shared.outcomes import Confirmed, Hold, NotSent, Outcome, Refused, Unknown
from oncebox.shared.replies import error_mark, read_body, says_lost_answer
from oncebox_core.catalog import Mcp, McpServer
from oncebox_dispatcher.outbound import Resources, mcp_calls
from oncebox_dispatcher.senders.base import Attempt, Call, Sender, as_ruled, marked_as_error, ruling

if TYPE_CHECKING:
    from oncebox_dispatcher.outbound.mcp_sessions import Upstream

# The official SDKs report that same check in these words, as a tool's error.
_AFTER_THE_WRITE = re.compile(r"output validation|structured content|output ?schema", re.IGNORECASE)
# The Python SDK and FastMCP say no more than this of an exception that the tool did not mean to raise.
_CRASH = re.compile(
    r"(Error (executing|calling) tool \S+:?|Internal (server )?error\.?)?", re.IGNORECASE
)
_RELISTING_SECONDS = 5


class McpSender(Sender):
    def __init__(self, mcp: Mcp, server: McpServer, resources: Resources) -> None:
        self._mcp = mcp
        self._server = server
        self._resources = resources
        self._lacking: Upstream | None = None

    async def warm_up(self) -> None:
        await mcp_calls.load_sdk()
        if lacking := self._lacking:
            self._lacking = None
            await lacking.list_tools(_RELISTING_SECONDS)

    def prepare(self, attempt: Attempt) -> Call:
        arguments = mcp_calls.arguments_of(
            self._mcp, attempt.scope, attempt.scope.values["payload"]
        )
        if (keyed := attempt.kind.keyed) and keyed.key_field:
            arguments[keyed.key_field] = attempt.provider_key
        upstream = self._resources.upstream(self._server, attempt.secrets)
        if upstream.lacks(self._mcp.tool):
            self._lacking = upstream
            raise Hold(
                f"The server {self._mcp.server} no longer lists the tool {self._mcp.tool}. "
                "`oncebox doctor` says what has changed."
            )
        return partial(self._send, attempt, upstream, arguments)

    async def _send(self, attempt: Attempt, upstream: "Upstream", arguments: Any) -> Outcome:
        timeout, may_start = attempt.kind.timeout, attempt.lease.is_surely_held
        answer = await upstream.write(self._mcp.tool, arguments, timeout, may_start)
        for token in upstream.tokens:
            attempt.secrets.hide(token)
        if isinstance(answer, NotSent | Refused | Unknown):
            return answer
        reply = mcp_calls.tool_reply(answer)
        verdict, why = ruling(self._mcp.replies, attempt.scope, reply)
        what = "an error" if reply["is_error"] else "a result"
        said = f"The server answered with {f'the error {code}' if (code := reply['code']) else what}.{why}"
        kept = mcp_calls.within_bounds(reply, attempt.secrets.scrub)
        if verdict:
            return as_ruled(verdict, said, kept)
        if reply["is_error"] and self._is_refusal(reply):
            return Refused(said, kept)
        if reply["is_error"]:
            return Unknown(said, kept, is_outage=False)
        answers = (reply.get("structured"), read_body(reply.get("text", "")))
        mark = next(filter(None, (error_mark(each, arguments) for each in answers)), None)
        return marked_as_error(mark, kept) if mark else Confirmed(kept)

    def _is_refusal(self, reply: dict[str, Any]) -> bool:
        if reply["code"] is not None:
            return reply["code"] in mcp_calls.REFUSALS
        text = reply.get("text", "").strip()
        may_have_written = (
            _AFTER_THE_WRITE.search(text) or _CRASH.fullmatch(text) or says_lost_answer(text)
        )
        return self._server.errors == "refused" and not may_have_written
