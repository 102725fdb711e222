"""What a gateway answers to a write: the server's own result if there is one, and else a sentence."""

import json
from contextlib import suppress

from mcp import types
from pydantic import ValidationError

from oncebox import Receipt, State
from oncebox._jsontext import dumps
from oncebox_service.mcp.calls import Recorded


def result_of(recorded: Recorded) -> types.CallToolResult:
    result, receipt = recorded.result, recorded.result.receipt
    own = _servers_own(receipt) if receipt and result.ok and receipt.state == State.DONE else None
    if receipt is None or own is None:
        is_error = not result.ok or (receipt is not None and receipt.state == State.IN_DOUBT)
        return types.CallToolResult(
            content=_sentences(recorded.remark, str(result)), is_error=is_error
        )
    # The bare result would say that this very call was carried out, and carried out now.
    remarks = _sentences(recorded.remark, None if receipt.answers_this_call else result.message)
    return own.model_copy(update={"content": [*own.content, *remarks]})


def _servers_own(receipt: Receipt) -> types.CallToolResult | None:
    """There is none if a lookup or a person ended it, though it may have the reply that left it in doubt."""
    body = (receipt.reply or {}).get("body")
    if isinstance(body, dict) and not body.get("isError"):
        with suppress(ValidationError):
            return types.CallToolResult.model_validate(json.loads(dumps(body)))
    return None


def _sentences(*texts: str | None) -> list[types.ContentBlock]:
    return [types.TextContent(text=text) for text in texts if text]
