"""Tools for a model. The key and the bound fields are fixed first, and are in no tool's schema."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from oncebox._bindings import BoundKind
from oncebox._blocks import Block
from oncebox._jsontext import differing, dumps, parse_input
from oncebox._payload_schema import describe_faults
from oncebox._sentences import correctable, too_many, what_stands
from oncebox.adapters import CallableTool
from oncebox.errors import (
    Conflict,
    InvalidInput,
    InvalidPayload,
    OnceboxError,
    UnknownKind,
    suggest,
)
from oncebox.models import Intent, Receipt

if TYPE_CHECKING:
    import agents
    import langchain_core.tools
    import pydantic_ai

Arguments = Mapping[str, Any] | str
Commit = Callable[..., Receipt]
Recorded = TypeVar("Recorded")
Other = TypeVar("Other")


@dataclass(frozen=True, slots=True)
class ToolResult:
    """`str()` gives the text for the model. `receipt` is for your code, since it holds the key."""

    ok: bool
    message: str
    receipt: Receipt | None = None

    def __str__(self) -> str:
        if self.ok and self.receipt and self.receipt.result is not None:
            return f"{self.message} Result: {dumps(self.receipt.result)}"
        return self.message


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class FunctionCall:
    """A call of a decorated function. `read` gives its fields, with the bound ones and the defaults."""

    name: str
    read: Callable[[BoundKind], dict[str, Any]]
    run_at: datetime | None = None


class Toolset(Block, ABC):
    """Inside `with` it, the functions that have `@oncebox.effect` record through it too."""

    def __init__(self, kinds: list[BoundKind], event_key: str) -> None:
        self._event_key = event_key
        self._kinds = {each.kind.name: each for each in kinds}
        for kind in kinds:
            kind.require_fit_key(event_key)

    def __iter__(self) -> Iterator[Tool]:
        return (Tool(name, k.description, k.parameters) for name, k in self._kinds.items())

    def call(self, name: str, arguments: Arguments) -> ToolResult:
        """Run the model's call. Its mistakes come back as a result that it can act on."""
        if name not in self._kinds:
            return ToolResult(False, f"There is no tool named {name}. {suggest(name, self._kinds)}")
        kind = self._kinds[name]
        try:
            if isinstance(arguments, str):
                arguments = parse_input(arguments or "{}", "payload")
            payload = kind.payload(arguments, self._event_key)
        except InvalidInput as error:
            return ToolResult(False, correctable(error))
        return self._answer(kind, payload, None)

    async def acall(self, name: str, arguments: Arguments) -> ToolResult:
        return await self._off_the_loop(self.call, name, arguments)

    def call_function(self, call: FunctionCall) -> ToolResult:
        if (kind := self._kinds.get(call.name)) is None:
            raise UnknownKind(
                f"This block has no tool {call.name}. Apply its file with `oncebox apply`, give the "
                "block its bound fields, and a tenant only if it is per_tenant, and list it if you pass kinds=."
            )
        try:
            payload = kind.keyable(call.read(kind), self._event_key)
        except InvalidInput as error:
            return ToolResult(False, correctable(error))
        return self._answer(kind, payload, call)

    async def acall_function(self, call: FunctionCall) -> ToolResult:
        return await self._off_the_loop(self.call_function, call)

    async def _off_the_loop(self, call: Callable[..., ToolResult], *arguments: Any) -> ToolResult:
        return call(*arguments)

    def _answer(
        self, kind: BoundKind, payload: dict[str, Any], function: FunctionCall | None
    ) -> ToolResult:
        try:  # Any other error here is not the model's to mend, so it is raised.
            return self._take(kind, payload, function)
        except Conflict as conflict:
            return ToolResult(False, conflict.receipt.message, conflict.receipt)
        except InvalidPayload as error:
            return ToolResult(False, correctable(error))

    @abstractmethod
    def _take(
        self, kind: BoundKind, payload: dict[str, Any], function: FunctionCall | None
    ) -> ToolResult: ...

    def openai(self) -> list[dict[str, Any]]:
        """For `tools=` of OpenAI's Chat Completions API."""
        return [{"type": "function", "function": _function(tool)} for tool in self]

    def openai_responses(self) -> list[dict[str, Any]]:
        """For `tools=` of OpenAI's Responses API, whose strict mode would refuse many schemas."""
        return [{"type": "function", **_function(tool), "strict": False} for tool in self]

    def anthropic(self) -> list[dict[str, Any]]:
        """For `tools=` of Anthropic's Messages API."""
        return [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in self
        ]

    def langchain(self) -> "list[langchain_core.tools.BaseTool]":
        """For LangChain and LangGraph."""
        from oncebox.adapters.langchain import adapt

        return list(map(adapt, self._callable_tools()))

    def pydantic_ai(self) -> "list[pydantic_ai.Tool[Any]]":
        from oncebox.adapters.pydantic_ai import adapt

        return list(map(adapt, self._callable_tools()))

    def openai_agents(self) -> "list[agents.Tool]":
        from oncebox.adapters.openai_agents import adapt

        return list(map(adapt, self._callable_tools()))

    def _callable_tools(self) -> Iterator[CallableTool]:
        for tool in self:
            calls = partial(self.call, tool.name), partial(self.acall, tool.name)
            is_planned = isinstance(self, Plan)
            yield CallableTool(tool.name, tool.description, tool.parameters, *calls, is_planned)


def _function(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


class Tools(Toolset):
    """Tools that commit each call. `run_async` runs the blocking `commit` from a coroutine."""

    def __init__(
        self,
        kinds: list[BoundKind],
        event_key: str,
        commit: Commit,
        run_async: Callable[..., Awaitable[Any]],
    ) -> None:
        super().__init__(kinds, event_key)
        self._commit = commit
        self._run_async = run_async

    async def _off_the_loop(self, call: Callable[..., ToolResult], *arguments: Any) -> ToolResult:
        result: ToolResult = await self._run_async(call, *arguments)
        return result

    def _take(
        self, kind: BoundKind, payload: dict[str, Any], function: FunctionCall | None
    ) -> ToolResult:
        receipt = self._commit(kind.kind.name, payload, *filter(None, [function]))
        told = replace(receipt, stands=kind.without_bound(receipt.stands))
        return ToolResult(receipt.ok, told.message, receipt)


class Plan(Toolset, Generic[Recorded]):
    """Tools that only validate and collect, so that no transaction is open while a model thinks."""

    def __init__(
        self,
        kinds: list[BoundKind],
        event_key: str,
        decide: Callable[[Any, list[Intent], Mapping[str, Any]], Recorded],
    ) -> None:
        super().__init__(kinds, event_key)
        self.effects: list[Intent] = []
        self._decide = decide
        self._is_closed = False
        self._lock = threading.Lock()  # Frameworks run a turn's tool calls side by side.

    def record(self, session: Any = None, *, run: Mapping[str, Any] | None = None) -> Recorded:
        """Record the collected effects as the event's decision. `run` adds to the plan's."""
        self._is_closed = True
        return self._decide(session, self.effects, run or {})

    def recording_with(self, wrap: "Callable[..., Other]") -> "Plan[Other]":
        """The same tools, whose `record` runs through `wrap(decide, *arguments)`."""
        return Plan(list(self._kinds.values()), self._event_key, partial(wrap, self._decide))

    def _take(
        self, kind: BoundKind, payload: dict[str, Any], function: FunctionCall | None
    ) -> ToolResult:
        name = kind.kind.name
        if self._is_closed:
            raise OnceboxError("This plan is recorded, so it can take no more calls. Make another.")
        if faults := kind.schema.faults(payload):
            raise InvalidPayload(describe_faults(name, faults), faults)
        intent = Intent(name, payload, run_at=function.run_at if function else None)
        with self._lock:
            if answer := _already_planned(kind, intent, self.effects):
                return answer
            self.effects.append(intent)
        return ToolResult(True, f"{name} is planned, to run once you finish; do not call it again.")


def _already_planned(kind: BoundKind, intent: Intent, planned: list[Intent]) -> ToolResult | None:
    """A plan is one execution in which nothing is refused, so its calls need only be compared."""
    name, info, spelt = kind.kind.name, kind.kind, kind.schema.shape.with_defaults
    identity = kind.identity(intent.payload)
    earlier = [each for each in planned if each.kind == name]
    earlier = [each for each in earlier if kind.identity(each.payload) == identity]
    for each in earlier:
        differs = sorted(differing(spelt(each.payload), spelt(intent.payload)))
        if differs and info.several:
            continue
        if conflicts := [field for field in differs if field not in info.may_differ]:
            logging.getLogger("oncebox").warning(
                "%s was planned again for one event, with a different %s. If both calls are meant, "
                "give the kind `several`, or `one_per` with the field that tells them apart.",
                *(name, ", ".join(conflicts)),
            )
            return ToolResult(
                False,
                f"{name} is already planned for this event with a different "
                f"{', '.join(conflicts)}, and that request stands; do not call it again.",
            )
        stands: dict[str, Any] = {}
        if differs:
            stands["payload"] = {field: each.payload.get(field) for field in differs}
        if intent.run_at not in (None, each.run_at):
            stands["run_at"] = each.run_at and each.run_at.isoformat()
        more = what_stands(kind.without_bound(stands))
        return ToolResult(True, f"{name} is already planned; do not call it again.{more}")
    return ToolResult(False, too_many(name)) if len(earlier) >= (info.several or 1) else None
