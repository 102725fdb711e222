"""The `mcp` sender: call a server's tool, and say what its answer means."""

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from oncebox_core.catalog.model.mcp import Mcp, McpServer
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outbound.mcp.replies import REFUSALS, arguments_of, reply_of, within_bounds
from oncebox_dispatcher.outbound.mcp.sdk import load_sdk
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outcomes import Confirmed, Hold, NotSent, Outcome, Pending, Refused, Unknown
from oncebox_dispatcher.senders.base import Call, Sender
from oncebox_dispatcher.senders.rulings import ruling

if TYPE_CHECKING:
    from oncebox_dispatcher.outbound.mcp.upstream import Upstream

# The official SDKs report that same check in these words, as a tool's error.
_AFTER_THE_WRITE = re.compile(r"output validation|structured content|output ?schema", re.IGNORECASE)
_RELISTING_SECONDS = 5


class McpSender(Sender):
    def __init__(self, mcp: Mcp, server: McpServer, resources: Resources) -> None:
        self._mcp = mcp
        self._server = server
        self._resources = resources
        self._lacking: Upstream | None = None

    async def warm_up(self) -> None:
        await load_sdk()
        if lacking := self._lacking:
            self._lacking = None
            await lacking.list_tools(_RELISTING_SECONDS)

    def prepare(self, attempt: Attempt) -> Call:
        arguments = arguments_of(self._mcp, attempt.scope, attempt.scope.values["payload"])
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
        reply = reply_of(answer)
        verdict, why = ruling(self._mcp.replies, attempt.scope, reply)
        what = "an error" if reply["is_error"] else "a result"
        said = f"The server answered with {f'the error {code}' if (code := reply['code']) else what}.{why}"
        kept = within_bounds(reply, attempt.secrets.scrub)
        match verdict or self._default_verdict(reply):
            case "done":
                return Confirmed(kept)
            case "accepted":
                return Pending(kept)
            case "retry":
                return NotSent(said, kept)
            case "failed":
                return Refused(said, kept, ends_doubt=verdict is not None)
            case _:
                return Unknown(said, kept, is_final=verdict == "in_doubt", is_outage=False)

    def _default_verdict(self, reply: dict[str, Any]) -> str:
        if not reply["is_error"]:
            return "done"
        if reply["code"] is not None:
            return "failed" if reply["code"] in REFUSALS else "unknown"
        is_plain = "text" in reply and not _AFTER_THE_WRITE.search(reply["text"])
        return "failed" if is_plain and self._server.errors == "refused" else "unknown"
