"""Record a tool call under its key. `/mcp` and gateways both do it here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from oncebox import ToolResult
from oncebox._bindings import BoundKind, of_tenant
from oncebox._sentences import correctable
from oncebox.errors import InvalidInput
from oncebox_core.durations import format_duration
from oncebox_core.store import mcp_servers
from oncebox_service.mcp.bindings import Binding

NO_KEY = (
    "No event key is bound to this call. Set the Idempotency-Key header, ?key= in the URL, "
    '_meta["oncebox/key"], or --key, from the input event.'
)
_ANY_WINDOW_KEY = "x" * 46  # It is as long as those that the database gives.
_OF_A_MODEL = ("execution", "agent", "call_id", "retry_id", "resumed", "kinds", "bound", "on_doubt")


@dataclass(frozen=True, slots=True)
class Recorded:
    """`remark` tells the model that the repeat window, and no key, has made its call a repeat."""

    result: ToolResult
    remark: str | None = None


def record_call(
    binding: Binding, kind: BoundKind, arguments: dict[str, Any], offered: Iterable[str]
) -> Recorded:
    """`offered` are all the kinds that this caller has tools for."""
    kind.require_values()
    of_tenant([kind.kind], binding.tenant)
    if (key := binding.key()) is not None:
        return Recorded(_record(binding, kind, key, arguments, binding.run_of(kind, offered)))
    if binding.repeat_window is None:
        raise InvalidInput(
            f"{NO_KEY} For a host that can pass none, a gateway takes --repeat-window."
        )
    try:
        payload = kind.payload(arguments, _ANY_WINDOW_KEY)
    except InvalidInput as error:
        return Recorded(ToolResult(False, correctable(error)))
    outbox, window = binding.outbox, binding.repeat_window
    key = outbox.database.run(
        mcp_servers.window_key,
        kind.kind.name,
        payload,
        binding.caller,
        window,
        outbox.actor,
        binding.tenant,
    )
    # The window alone says what is a repeat here, since its key stands for no event.
    run = {name: value for name, value in (binding.run or {}).items() if name not in _OF_A_MODEL}
    result = _record(binding, kind, key, arguments, run or None)
    if result.receipt is None or result.receipt.outcome != "duplicate":
        return Recorded(result)
    return Recorded(
        result,
        f"This repeats an equal call that is under way or was done in the last {format_duration(window)}, "
        "so it was not carried out again. This is the answer to that call.",
    )


def _record(
    binding: Binding,
    kind: BoundKind,
    key: str,
    arguments: dict[str, Any],
    run: Mapping[str, Any] | None,
) -> ToolResult:
    tools = binding.outbox.tools_for([kind], key, run, binding.wait, binding.tenant)
    return tools.call(kind.kind.name, arguments)
