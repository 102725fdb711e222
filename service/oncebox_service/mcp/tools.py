"""The MCP server: a tool for each kind, and one for status. No argument carries the key."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from oncebox import Effect, Outbox, Receipt
from oncebox._base import DEFAULT_TOOL_WAIT_SECONDS
from oncebox._bindings import BoundKind, require_bindable
from oncebox._event_keys import checked_event_key
from oncebox._jsontext import dumps
from oncebox._postgres import reading
from oncebox._postgres.bridge import run_bridged
from oncebox._postgres.database import DATABASE_ERRORS
from oncebox._version import VERSION
from oncebox.errors import InvalidInput, OnceboxError, Unavailable, UnknownKind, suggest
from oncebox.states import State

STATUS_TOOL = "oncebox_status"
_NO_KEY = (
    "No event key is bound to this call. Set the Idempotency-Key header, ?key= in the URL, "
    '_meta["oncebox/key"], or --key for `oncebox mcp`, from the input event.'
)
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
_RECORDS = types.ToolAnnotations(
    read_only_hint=False, destructive_hint=True, idempotent_hint=True, open_world_hint=True
)


@dataclass(frozen=True, slots=True)
class Binding:
    """What the integrator fixed for a connection or request.

    Only a process that serves one pass of an agent has an `execution` of its own.
    """

    outbox: Outbox
    sees: Callable[[str], bool] = lambda kind: True
    kinds: Sequence[str] = ()
    keys: list[str] = field(default_factory=list)
    bound: Mapping[str, Any] = field(default_factory=dict)
    run: Mapping[str, Any] | None = None
    wait: float = DEFAULT_TOOL_WAIT_SECONDS
    execution: str | None = None


Context = ServerRequestContext[Any, Any]


def create_server(binding_of: Callable[[Context], Binding]) -> Server[Any]:
    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        try:
            binding = binding_of(context)
            kinds = await run_bridged(_bound_kinds, binding, binding.bound)
        except OnceboxError as error:
            raise MCPError(types.INVALID_REQUEST, str(error)) from None
        except DATABASE_ERRORS:
            raise MCPError(types.INTERNAL_ERROR, "The database cannot be reached.") from None
        return types.ListToolsResult(tools=[*map(_definition, kinds.values()), _STATUS])

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            return await run_bridged(_call, binding_of(context), context.meta or {}, call)
        except Unavailable:
            return _refusal("Nothing was recorded yet; make the same call again shortly.")
        except OnceboxError as error:
            return _refusal(
                f"Nothing was recorded, and no argument can mend this. For the integrator: {error}"
            )
        except DATABASE_ERRORS:
            return _refusal("The outbox cannot be reached now; make the same call again shortly.")

    return Server(
        "oncebox",
        version=VERSION,
        instructions="Each tool records an action that is then carried out once. "
        "Repeating a call is harmless, and returns how the first one stands.",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _bound_kinds(binding: Binding, bound: Mapping[str, Any]) -> dict[str, BoundKind]:
    known = {k.name: BoundKind(k, bound) for k in binding.outbox.kinds() if binding.sees(k.name)}
    require_bindable(known.values(), bound)
    for name in set(binding.kinds) - known.keys():
        raise UnknownKind(f"There is no kind {name}. {suggest(name, known)}")
    return {name: known[name] for name in binding.kinds or known}


def _definition(kind: BoundKind) -> types.Tool:
    return types.Tool(
        name=kind.kind.name,
        description=kind.description,
        input_schema=kind.parameters,
        output_schema=_CALL_RESULT,
        annotations=_RECORDS,
    )


def _call(
    binding: Binding, meta: Mapping[str, Any], call: types.CallToolRequestParams
) -> types.CallToolResult:
    key = _key(binding, meta)
    more = meta.get("oncebox/bound", {})
    if not isinstance(more, dict):
        raise InvalidInput('_meta["oncebox/bound"] must be an object.')
    kinds = _bound_kinds(binding, {**more, **binding.bound})
    run = _run(binding, meta)
    if call.name == STATUS_TOOL:
        effects = [_standing(e) for e in _so_far(binding.outbox, key, run) if e.kind in kinds]
        return _result(dumps({"effects": effects}), {"effects": effects})
    if call.name not in kinds:
        return _refusal(f"There is no tool named {call.name}. {suggest(call.name, kinds)}")
    kinds[call.name].require_values()
    tools = binding.outbox.tools_for([kinds[call.name]], key, run, binding.wait, binding.execution)
    result = tools.call(call.name, call.arguments or {})
    structured: dict[str, Any] = {"ok": result.ok, "message": result.message}
    if result.receipt:
        structured |= {"outcome": result.receipt.outcome, **_standing(result.receipt)}
        if stands := kinds[call.name].without_bound(result.receipt.stands):
            structured["stands"] = stands
    return _result(str(result), structured, is_error=not result.ok)


def _run(binding: Binding, meta: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A call's own run replaces the connection's, but stays in its conversation and execution."""
    given = meta.get("oncebox/run", binding.run)
    if not isinstance(given, Mapping | None):
        raise InvalidInput('_meta["oncebox/run"] must be an object.')
    kept = {n: v for n, v in (binding.run or {}).items() if n in ("conversation", "execution")}
    return {**kept, **(given or {})} or None


def _so_far(outbox: Outbox, key: str, run: Mapping[str, Any] | None) -> list[Effect]:
    with outbox.transaction() as tx:
        effects = reading.for_event(tx, key)
    if conversation := (run or {}).get("conversation"):
        effects += outbox.effects(conversation=conversation)
    return sorted({each.id: each for each in effects}.values(), key=lambda each: each.id)


def _key(binding: Binding, meta: Mapping[str, Any]) -> str:
    given = [*binding.keys, *([meta["oncebox/key"]] if "oncebox/key" in meta else [])]
    keys = {checked_event_key(key) for key in given}
    if len(keys) != 1:
        raise InvalidInput("This call has two different event keys. Bind one." if keys else _NO_KEY)
    return keys.pop()


def _standing(effect: Effect | Receipt) -> dict[str, Any]:
    return {name: getattr(effect, name) for name in _STANDING}


def _refusal(message: str) -> types.CallToolResult:
    return _result(message, {"ok": False, "message": message}, is_error=True)


def _result(text: str, structured: dict[str, Any], is_error: bool = False) -> types.CallToolResult:
    return types.CallToolResult(
        content=[types.TextContent(text=text)], structured_content=structured, is_error=is_error
    )


async def serve_stdio(binding: Binding) -> None:
    server = create_server(lambda _: binding)
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())
