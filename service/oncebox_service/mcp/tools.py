"""The outbox's own MCP tools: one for each kind, and one for status."""

from collections.abc import Mapping
from typing import Any

from mcp import types

from oncebox import Effect, Outbox, Receipt
from oncebox._bindings import BoundKind
from oncebox._jsontext import dumps
from oncebox._postgres import reading
from oncebox._postgres.bridge import run_bridged
from oncebox.errors import InvalidInput, suggest
from oncebox.states import State
from oncebox_core.store.audit.history import is_own
from oncebox_service.mcp.bindings import Binding
from oncebox_service.mcp.calls import NO_KEY, record_call
from oncebox_service.mcp.serving import Offer, tool_of

STATUS_TOOL = "oncebox_status"
_STANDING: dict[str, Any] = {
    "id": {"type": "integer"},
    "kind": {"type": "string"},
    "state": {"type": "string", "examples": list(State)},
    "reason": {"type": ["string", "null"]},
    "result": {},
}
_CALL_RESULT = {
    "type": "object",
    "properties": {
        "ok": {"type": "boolean"},
        "message": {"type": "string"},
        "outcome": {"enum": ["created", "duplicate", "conflict", "replaced"]},
        "stands": {"type": "object"},
        **_STANDING,
    },
    "required": ["ok", "message"],
}
_STATUS = types.Tool(
    name=STATUS_TOOL,
    description="List the effects of this event and its conversation, each with its state and result.",
    input_schema={"type": "object", "properties": {}},
    output_schema={
        "type": "object",
        "properties": {
            "effects": {"type": "array", "items": {"type": "object", "properties": _STANDING}}
        },
        "required": ["effects"],
    },
    annotations=types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
)


class OwnTools(Offer):
    name = "oncebox"
    instructions = (
        "Each tool records an action that is then carried out once. "
        "The answer says whether a call was carried out, and if it was not, what to do next."
    )

    async def list_tools(self, binding: Binding) -> list[types.Tool]:
        kinds = binding.offered(await run_bridged(binding.outbox.kinds), is_list=True)
        bound = (BoundKind(kind, binding.bound) for kind in kinds.values())
        return [*(tool_of(each, each.kind.name, _CALL_RESULT) for each in bound), _STATUS]

    async def call(
        self, binding: Binding, tool: str, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        return await run_bridged(self._call, binding, tool, arguments)

    def refusal(self, message: str) -> types.CallToolResult:
        return _result(message, {"ok": False, "message": message}, is_error=True)

    def _call(self, binding: Binding, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        if (key := binding.key()) is None:
            raise InvalidInput(NO_KEY)
        kinds = binding.offered(binding.outbox.kinds(), is_list=tool != STATUS_TOOL)
        if tool == STATUS_TOOL:
            so_far = _so_far(binding.outbox, key, binding.run, binding.whose(kinds.values()))
            with binding.outbox.transaction() as tx:
                own = [
                    e for e in so_far if e.kind in kinds and is_own(tx, binding.only_actor, e.id)
                ]
            effects = list(map(_standing, own))
            return _result(dumps({"effects": effects}), {"effects": effects})
        if tool not in kinds:
            return self.refusal(f"There is no tool named {tool}. {suggest(tool, kinds)}")
        kind = BoundKind(kinds[tool], binding.bound)
        result = record_call(binding, kind, arguments, kinds).result
        structured: dict[str, Any] = {"ok": result.ok, "message": result.message}
        if result.receipt:
            structured |= {"outcome": result.receipt.outcome, **_standing(result.receipt)}
            if stands := kind.without_bound(result.receipt.stands):
                structured["stands"] = stands
        return _result(str(result), structured, is_error=not result.ok)


def _so_far(
    outbox: Outbox, key: str, run: Mapping[str, Any] | None, tenant: str | None
) -> list[Effect]:
    with outbox.transaction() as tx:
        effects = reading.for_event(tx, key, tenant)
    if conversation := (run or {}).get("conversation"):
        effects += outbox.effects(conversation=conversation, tenant=tenant)
    return sorted({each.id: each for each in effects}.values(), key=lambda each: each.id)


def _standing(effect: Effect | Receipt) -> dict[str, Any]:
    return {name: getattr(effect, name) for name in _STANDING}


def _result(text: str, structured: dict[str, Any], is_error: bool = False) -> types.CallToolResult:
    return types.CallToolResult(
        content=[types.TextContent(text=text)], structured_content=structured, is_error=is_error
    )
