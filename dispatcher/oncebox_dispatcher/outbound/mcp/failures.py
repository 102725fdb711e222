"""Say what a call's exception proves. It proves "not sent" only where the server cannot have acted."""

import re
from datetime import UTC, datetime

from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError

from oncebox_dispatcher.outbound.mcp.replies import REFUSALS, reply_of
from oncebox_dispatcher.outbound.mcp.web import Wire
from oncebox_dispatcher.outbound.rate_limits import asked_wait
from oncebox_dispatcher.outcomes import NotSent, Refused, Unknown

Failure = NotSent | Refused | Unknown
_TURNED_AWAY = (400, 401, 402, 403, 404, 405, 406, 407, 408, 410, 411, 415, 421, 426, 428, 429, 431)
# The official SDK's words for a tool that tried to ask its client something, and could not.
_COULD_NOT_ASK = re.compile(r"back-channel|elicitation|sampling|\broots\b", re.IGNORECASE)


def over_stdio(error: Exception) -> types.ErrorData | Unknown:
    if isinstance(error, ConnectionClosedError):
        return Unknown("The server ended without an answer.")
    return error.error if isinstance(error, MCPError) else _unreadable(error)


def over_http(error: Exception, wire: Wire) -> types.ErrorData | Failure:
    status = wire.status or 0
    if not wire.has_begun:
        return NotSent(
            f"Could not connect to the server: {wire.failure or 'its session had ended'}."
        )
    if wire.failure:
        return Unknown(f"The connection ended without an answer: {wire.failure}.")
    if has_lost_its_session(error, wire):
        return NotSent("The server no longer knew the session.")
    said = f"The server answered {status}."
    if status == 413 and not wire.was_handled:
        return Refused(said)
    is_bad_request = status == 400 and wire.code is not None
    if status in _TURNED_AWAY and not (wire.was_handled or is_bad_request):
        return NotSent(said, retry_after=asked_wait(status, wire.headers, None, datetime.now(UTC)))
    if isinstance(error, MCPError) and error.code == wire.code:
        return error.error
    if status >= 300:
        return Unknown(said)
    if isinstance(error, ConnectionClosedError):
        return Unknown("The connection ended without an answer.")
    return _unreadable(error)


def has_lost_its_session(error: Exception, wire: Wire) -> bool:
    """The protocol has 404 for this, and many servers that restart answer 400 instead."""
    if wire.status == 400 and wire.code == types.UNSUPPORTED_PROTOCOL_VERSION:
        return True
    is_said = wire.code in (None, -32000, -32001, -32600) and "session" in str(error).lower()
    is_lost = wire.status == 404 or (wire.status == 400 and is_said)
    return wire.had_session and is_lost and not wire.was_handled


def unless_from_the_tool(
    error: types.ErrorData, wire: Wire, *, has_asked: bool
) -> types.ErrorData | Unknown:
    """A running tool may ask its client something, and pass on our refusal under the code of its own."""
    is_late = has_asked or (wire.status or 0) >= 500 or _COULD_NOT_ASK.search(error.message)
    if error.code not in REFUSALS or not is_late:
        return error
    said = f"The server gave the error {error.code} once its tool may have run."
    return Unknown(said, reply_of(error), is_outage=False)


def _unreadable(error: Exception) -> Unknown:
    return Unknown(
        f"The server's answer was no tool's result ({type(error).__name__}).", is_outage=False
    )
