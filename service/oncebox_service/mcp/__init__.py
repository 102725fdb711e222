"""Serve the kinds as MCP tools, and what gateways share with that."""

import signal
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from msgspec import Struct

from oncebox import Effect, Outbox, Receipt, State, ToolResult
from oncebox.errors import InvalidInput, OnceboxError, Unavailable, UnknownKind, suggest
from oncebox.shared import VERSION, reading
from oncebox.shared.bindings import BoundKind, of_tenant, require_bindable
from oncebox.shared.database import DATABASE_ERRORS, cause_of
from oncebox.shared.jsontext import dumps
from oncebox.shared.limits import checked_event_key
from oncebox.shared.models import KindInfo
from oncebox.shared.reading import is_own
from oncebox.shared.tenants import checked_tenant
from oncebox.shared.transactions import Transaction, run_bridged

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


@dataclass(frozen=True, kw_only=True)
class Fixed:
    """What flags or a URL fix for every call. Only a process that serves one pass has an `execution`.

    For a gateway's keyless calls, `repeat_window` is in seconds, and `caller` tells apart the hosts that
    share a database role.
    """

    kinds: Sequence[str] = ()
    keys: Sequence[Any] = ()
    bound: Mapping[str, Any] = field(default_factory=dict)
    run: Mapping[str, Any] | None = None
    wait: float | None = None
    execution: str | None = None
    repeat_window: float | None = None
    caller: str = ""
    tenant: str | None = None

    def with_meta(self, meta: Mapping[str, Any]) -> Self:
        """A call's own run replaces the connection's, but stays in its conversation and execution."""
        bound, run = meta.get("oncebox/bound", {}), meta.get("oncebox/run", self.run)
        for name, value in (("bound", bound), ("run", run or {})):
            if not isinstance(value, Mapping):
                raise InvalidInput(f'_meta["oncebox/{name}"] must be an object.')
        tenant = checked_tenant(meta.get("oncebox/tenant", self.tenant))
        if self.tenant not in (None, tenant):
            raise InvalidInput("This call has two different tenants. Bind one.")
        kept = {n: v for n, v in (self.run or {}).items() if n in _LASTING}
        return replace(
            self,
            keys=[*self.keys, *([meta["oncebox/key"]] if "oncebox/key" in meta else [])],
            bound={**bound, **self.bound},
            tenant=tenant,
            run={**kept, **(run or {})} or None,
        )

    def key(self) -> str | None:
        keys = {checked_event_key(key) for key in self.keys}
        if len(keys) > 1:
            raise InvalidInput("This call has two different event keys. Bind one.")
        return keys.pop() if keys else None

    def require_transparent(self) -> None:
        if self.bound or self.kinds:
            raise InvalidInput(
                "This gateway offers the server as it is, so it cannot bind fields or choose kinds. For that, "
                "name the server's tools in the catalog, without `offer: all`."
            )

    def on(
        self,
        outbox: Outbox,
        token_kinds: tuple[str, ...] | None = None,
        token_tenants: tuple[str, ...] | None = None,
        only_actor: str | None = None,
    ) -> "Binding":
        return Binding(
            **vars(self),
            outbox=outbox,
            token_kinds=token_kinds,
            token_tenants=token_tenants,
            only_actor=only_actor,
        )


@dataclass(frozen=True, kw_only=True)
class Binding(Fixed):
    """What is fixed for one caller, with its outbox and the kinds and tenants that its token allows."""

    outbox: Outbox
    token_kinds: tuple[str, ...] | None
    token_tenants: tuple[str, ...] | None
    only_actor: str | None

    def run_of(self, kind: BoundKind, offered: Iterable[str]) -> Mapping[str, Any] | None:
        """The run of a call under a key. A stopped call is told only of kinds that it is offered."""
        run = {name: value for name, value in (self.run or {}).items() if value is not None}
        if (execution := run.get("execution", self.execution)) is None:
            return self.run
        return run | {"execution": execution, "kinds": [*offered], "bound": kind.fixed_by_caller}

    def offered(self, kinds: list[KindInfo], *, is_list: bool = False) -> dict[str, KindInfo]:
        """Those of these kinds that this caller gets tools for."""
        seen = {k.name: k for k in kinds if self.token_kinds is None or k.name in self.token_kinds}
        if self.bound:
            require_bindable([BoundKind(kind, self.bound) for kind in seen.values()], self.bound)
        for name in set(self.kinds) - seen.keys():
            raise UnknownKind(f"There is no kind {name}. {suggest(name, seen)}")
        usual = [name for name, kind in seen.items() if self.token_kinds or not kind.is_follow_up]
        chosen = [seen[name] for name in self.kinds or usual]
        if self.token_tenants is not None:
            chosen = [replace(k, tenants=list(self.token_tenants)) for k in chosen if k.per_tenant]
        # A list is made before any call could name its tenant in `_meta`.
        is_open = is_list and self.tenant is None
        return {kind.name: kind for kind in (chosen if is_open else of_tenant(chosen, self.tenant))}

    def whose(self, kinds: Iterable[KindInfo]) -> str | None:
        """The tenant that the caller names, or else the one that its token fixes for all of these kinds."""
        fixed = {tuple(kind.tenants or ()) for kind in kinds}
        return self.tenant or (next(iter(fixed.pop()), None) if len(fixed) == 1 else None)


class Offer(ABC):
    """The tools of one MCP server of ours."""

    name: str
    instructions: str

    @abstractmethod
    async def list_tools(self, binding: Binding) -> list[types.Tool]: ...

    @abstractmethod
    async def call(
        self, binding: Binding, tool: str, arguments: dict[str, Any]
    ) -> types.CallToolResult: ...

    def refusal(self, message: str) -> types.CallToolResult:
        return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield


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
        result = record_call(binding, kind, key, arguments, binding.run_of(kind, kinds))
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


_LASTING = ("conversation", "execution", "agent")

Context = ServerRequestContext[Any, Any]
_RECORDS = types.ToolAnnotations(
    read_only_hint=False, destructive_hint=True, idempotent_hint=True, open_world_hint=True
)


def tool_of(kind: BoundKind, name: str, output_schema: dict[str, Any] | None = None) -> types.Tool:
    return types.Tool(
        name=name,
        description=kind.description,
        input_schema=kind.parameters,
        output_schema=output_schema,
        annotations=_RECORDS,
    )


def create_server(offer: Offer, binding_of: Callable[[Context], Binding]) -> Server[Any]:
    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        try:
            return types.ListToolsResult(tools=await offer.list_tools(binding_of(context)))
        except OnceboxError as error:
            code = types.INTERNAL_ERROR if isinstance(error, Unavailable) else types.INVALID_REQUEST
            raise MCPError(code, str(error)) from None
        except DATABASE_ERRORS as error:
            raise MCPError(types.INTERNAL_ERROR, cause_of(error)) from None

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            binding = binding_of(context).with_meta(context.meta or {})
            return await offer.call(binding, call.name, call.arguments or {})
        except (Unavailable, *DATABASE_ERRORS):
            return offer.refusal(
                "The outbox cannot take this now; make the same call again shortly."
            )
        except OnceboxError as error:
            return offer.refusal(
                f"Nothing was recorded, and no argument can mend this. For the integrator: {error}"
            )

    return Server(
        offer.name,
        version=VERSION,
        # The SDK would otherwise list the tools before each call, and wait for a server that hangs.
        get_tool_input_schema=lambda name: None,
        instructions=offer.instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def serve_stdio(offer: Offer, binding: Binding) -> None:
    # The SDK reads its input on a thread that Ctrl-C would wait for. Children end by themselves.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    server = create_server(offer, lambda _: binding)
    async with offer.running(), stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


NO_KEY = (
    "No event key is bound to this call. Set the Idempotency-Key header, ?key= in the URL, "
    '_meta["oncebox/key"], or --key, from the input event.'
)


def record_call(
    binding: Binding,
    kind: BoundKind,
    key: str,
    arguments: dict[str, Any],
    run: Mapping[str, Any] | None,
) -> ToolResult:
    kind.require_values()
    of_tenant([kind.kind], binding.tenant)
    tools = binding.outbox.tools_for([kind], key, run, binding.wait, binding.tenant)
    return tools.call(kind.kind.name, arguments)


class KeyForCall(Struct, frozen=True):
    """The SQL function `key_for_call` says what these mean."""

    key: str
    repeat: Literal["unanswered", "late", "window"] | None = None
    is_strict: bool = False


def key_for_call(
    tx: Transaction,
    kind: str,
    payload: Any,
    caller: str,
    seconds: float | None,
    actor: str | None,
    tenant: str | None,
) -> KeyForCall:
    return tx.decoded(
        KeyForCall,
        "SELECT oncebox.key_for_call(:kind, CAST(:payload AS jsonb), :caller, :seconds, :actor, :tenant)",
        tenant=tenant,
        kind=kind,
        payload=dumps(payload),
        caller=caller,
        seconds=float(seconds or 0),
        actor=actor,
    )


def mark_answered(tx: Transaction, key: str, is_answered: bool) -> None:
    tx.values(
        "SELECT oncebox.mark_answered(:key, :is_answered)::text", key=key, is_answered=is_answered
    )


def remark_on(repeat: str | None, said: str | None) -> str:
    """What a model is told, beside `said`, of a keyless call that was taken for a repeat."""
    if repeat == "late":
        return (
            "This call was not carried out, because it equals an earlier one whose answer you did not get. "
            f"{said} Only if it is needed once more, make it again."
        )
    if repeat is None:
        return said or ""
    earlier = "your last write" if repeat == "window" else "a call whose answer you had not got"
    told = (
        f"This equals {earlier}, so it was not carried out again. This is the answer to that call."
    )
    return f"{told} {said}" if said else told
