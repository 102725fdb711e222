"""Tools for a model. The key and the bound fields are fixed first, and are in no tool's schema."""

import logging
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from oncebox import errors
from oncebox._blocks import Block, CallableTool, call_id_of
from oncebox.errors import suggest
from oncebox.guarding.kinds import Event
from oncebox.shared import sentences
from oncebox.shared.bindings import BoundKind
from oncebox.shared.jsontext import dumps, parse_input
from oncebox.shared.limits import checked_name
from oncebox.shared.models import Intent, Receipt, StoppedIntent
from oncebox.shared.recording import PlannedCall, PlanVerdict
from oncebox.shared.schemas import describe_faults

if TYPE_CHECKING:
    import agents
    import langchain_core.tools
    import pydantic_ai

Arguments = Mapping[str, Any] | str
RunAsync = Callable[..., Awaitable["ToolResult"]]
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


@dataclass(frozen=True, slots=True)
class CheckedCall:
    """A model's call, once its arguments have become a payload."""

    kind: BoundKind
    payload: dict[str, Any]
    call_id: str | None = None
    function: FunctionCall | None = None

    @property
    def run_at(self) -> datetime | None:
        return self.function.run_at if self.function else None


@dataclass(frozen=True, slots=True)
class Offer:
    kinds: dict[str, BoundKind]
    commit: Callable[[CheckedCall], Receipt]


def by_name(kinds: list[BoundKind], event_key: str) -> dict[str, BoundKind]:
    for kind in kinds:
        kind.require_fit_key(event_key)
    return {each.kind.name: each for each in kinds}


class Toolset(Block, ABC):
    """Inside `with` it, the functions that have `@oncebox.effect` record through it too.

    `run_async` runs a blocking call from a coroutine.
    """

    def __init__(self, event_key: str, run_async: RunAsync) -> None:
        self._event_key = event_key
        self._run_async = run_async

    @property
    @abstractmethod
    def _kinds(self) -> dict[str, BoundKind]: ...

    def __iter__(self) -> Iterator[Tool]:
        return (Tool(name, k.description, k.parameters) for name, k in self._kinds.items())

    def call(self, name: str, arguments: Arguments, call_id: str | None = None) -> ToolResult:
        """Run the model's call. Its mistakes come back as a result that it can act on.

        With the model's `call_id`, running that same call again gives the same answer.
        """
        if name not in self._kinds:
            return ToolResult(False, f"There is no tool named {name}. {suggest(name, self._kinds)}")
        kind = self._kinds[name]
        try:
            if isinstance(arguments, str):
                arguments = parse_input(arguments or "{}", "payload")
            payload = kind.payload(arguments, self._event_key)
        except errors.InvalidInput as error:
            return ToolResult(False, sentences.correctable(error))
        return self._answer(CheckedCall(kind, payload, call_id))

    async def acall(
        self, name: str, arguments: Arguments, call_id: str | None = None
    ) -> ToolResult:
        return await self._run_async(self.call, name, arguments, call_id)

    def call_function(self, call: FunctionCall) -> ToolResult:
        if (kind := self._kinds.get(call.name)) is None:
            raise errors.UnknownKind(
                f"This block has no tool {call.name}. Apply its file with `oncebox apply`, give the "
                "block its bound fields and any tenant, and list it in kinds= if you pass that, or if "
                "`undo`, `notify` or `ask` names it."
            )
        try:
            payload = kind.keyable(call.read(kind), self._event_key)
        except errors.InvalidInput as error:
            return ToolResult(False, sentences.correctable(error))
        return self._answer(CheckedCall(kind, payload, function=call))

    async def acall_function(self, call: FunctionCall) -> ToolResult:
        return await self._run_async(self.call_function, call)

    def _answer(self, call: CheckedCall) -> ToolResult:
        try:  # Any other error here is not the model's to mend, so it is raised.
            return self._take(call)
        except errors.InvalidPayload as error:
            return ToolResult(False, sentences.correctable(error))

    @abstractmethod
    def _take(self, call: CheckedCall) -> ToolResult: ...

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
        return list(map(_for_langchain, self._callable_tools()))

    def pydantic_ai(self) -> "list[pydantic_ai.Tool[Any]]":
        return list(map(_for_pydantic_ai, self._callable_tools()))

    def openai_agents(self) -> "list[agents.Tool]":
        return list(map(_for_openai_agents, self._callable_tools()))

    def _callable_tools(self) -> Iterator[CallableTool]:
        for tool in self:
            calls = partial(self.call, tool.name), partial(self.acall, tool.name)
            is_planned = isinstance(self, Plan)
            yield CallableTool(tool.name, tool.description, tool.parameters, *calls, is_planned)


def _function(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


class Tools(Toolset):
    """Tools that commit each call. Guards use only its `event`, so `offer` is called when first needed."""

    def __init__(self, event: Event, offer: Callable[[], Offer], run_async: RunAsync) -> None:
        super().__init__(event.key, run_async)
        self.event = event
        self._offer = cache(offer)

    @property
    def _kinds(self) -> dict[str, BoundKind]:
        return self._offer().kinds

    def _take(self, call: CheckedCall) -> ToolResult:
        try:
            receipt = self._offer().commit(call)
        except errors.Conflict as conflict:
            receipt = conflict.receipt
        told = replace(
            receipt,
            stands=call.kind.without_bound(receipt.stands),
            twins=receipt.twins and list(map(self._without_bound, receipt.twins)),
        )
        return ToolResult(receipt.ok, told.message, receipt)

    def _without_bound(self, twin: dict[str, Any]) -> dict[str, Any]:
        kind = self._kinds.get(twin["kind"])
        return kind.without_bound(twin) or {} if kind else twin


class Plan(Toolset, Generic[Recorded]):
    """Tools that only validate and collect, so that no transaction is open while a model thinks.

    `judge` asks the database how a call stands to the plan's earlier calls of its kind.
    """

    def __init__(
        self,
        kinds: list[BoundKind],
        event_key: str,
        decide: Callable[[Any, list[Intent], Mapping[str, Any]], Recorded],
        judge: Callable[[str, dict[str, Any], list[PlannedCall]], PlanVerdict],
        run_async: RunAsync,
    ) -> None:
        super().__init__(event_key, run_async)
        self._offered = by_name(kinds, event_key)
        self.effects: list[Intent] = []
        self._stopped: list[Intent] = []
        # This has each intent's verdict by its id(). The intent is kept, so that its id() is not reused.
        self._judged: dict[int, tuple[Intent, PlannedCall]] = {}
        self._answers: dict[str, ToolResult] = {}
        self._decide = decide
        self._judge = judge
        self._is_closed = False
        self._lock = threading.Lock()  # Frameworks run a turn's tool calls side by side.

    @property
    def _kinds(self) -> dict[str, BoundKind]:
        return self._offered

    def __del__(self) -> None:
        if getattr(self, "effects", None) and not self._is_closed:
            logging.getLogger("oncebox").error(
                "A plan was never recorded, so %s will not happen, although the model was told that "
                "it is planned. Call plan.record() after the run.",
                ", ".join(each.kind for each in self.effects),
            )

    def record(self, session: Any = None, *, run: Mapping[str, Any] | None = None) -> Recorded:
        """Record the collected effects as the event's decision. `run` adds to the plan's."""
        self._is_closed = True
        return self._decide(session, [*self.effects, *self._stopped], run or {})

    def recording_with(self, wrap: "Callable[..., Other]") -> "Plan[Other]":
        """The same tools, whose `record` runs through `wrap(decide, *arguments)`."""
        kinds, decide = list(self._kinds.values()), partial(wrap, self._decide)
        return Plan(kinds, self._event_key, decide, self._judge, self._run_async)

    def _take(self, call: CheckedCall) -> ToolResult:
        name = call.kind.kind.name
        if self._is_closed:
            raise errors.OnceboxError(
                "This plan is recorded, so it can take no more calls. Make another."
            )
        if faults := call.kind.schema.faults(call.payload):
            raise errors.InvalidPayload(describe_faults(name, faults), faults)
        with self._lock:
            if call.call_id is None:
                return self._plan(call)
            asked = dumps([name, checked_name("call id", call.call_id), call.payload])
            if asked not in self._answers:
                self._answers[asked] = self._plan(call)
            return self._answers[asked]

    def _plan(self, call: CheckedCall) -> ToolResult:
        name, shown = call.kind.kind.name, call.kind.without_bound
        earlier = [each for each in [*self.effects, *self._stopped] if each.kind == name]
        verdict = PlanVerdict("create")
        if earlier:
            verdict = self._judge(name, call.payload, list(map(self._as_judged, earlier)))
        if verdict.action == "repeat":
            stands: dict[str, Any] = {"payload": verdict.stands} if verdict.stands else {}
            if call.run_at not in (None, run_at := earlier[verdict.place - 1].run_at):
                stands["run_at"] = run_at and run_at.isoformat()
            return ToolResult(True, sentences.already_planned(name, shown(stands)))
        if verdict.action == "refuse":
            return ToolResult(False, _no_room_for(name, verdict))
        is_stopped = verdict.action == "stop"
        intent = (StoppedIntent if is_stopped else Intent)(name, call.payload, run_at=call.run_at)
        action = "review" if verdict.twins and not is_stopped else verdict.action
        self._judged[id(intent)] = intent, PlannedCall(call.payload, verdict.names, action)
        if is_stopped:
            self._stopped.append(intent)
            twins = [
                {"kind": name, "state": "planned", "payload": earlier[place - 1].payload}
                for place in sorted(verdict.twins or ())
            ]
            told = [shown(each) or each for each in twins]
            return ToolResult(False, sentences.stopped(verdict.cause or "", told))
        self.effects.append(intent)
        taken_up = [earlier[place - 1] for place in verdict.takes_up]
        self._stopped = [each for each in self._stopped if each not in taken_up]
        return ToolResult(True, sentences.planned(name, needs_approval=action == "review"))

    def _as_judged(self, intent: Intent) -> PlannedCall:
        """An earlier call as it was judged. One that the program added to `effects` itself has no verdict."""
        return self._judged.get(id(intent), (intent, PlannedCall(dict(intent.payload))))[1]


def _no_room_for(kind: str, verdict: PlanVerdict) -> str:
    logging.getLogger("oncebox").warning(
        "%s was planned more often than one event allows. If every call is meant, give the kind a "
        "larger `several`, or `one_per` with the field that tells them apart.",
        kind,
    )
    if verdict.cause == "too_many":
        return sentences.too_many(kind)
    return sentences.planned_otherwise(kind, verdict.conflicts)


# LangChain gives a call's id to `run`, and does not pass it on to `_run`.
_call_id: ContextVar[str | None] = ContextVar("oncebox_call_id", default=None)


# A framework is imported only when its form of the tools is asked for.
def _for_langchain(tool: CallableTool) -> Any:
    return _langchain_tool()(
        name=tool.name, description=tool.description, args_schema=tool.parameters, tool=tool
    )


@cache
def _langchain_tool() -> Any:
    from langchain_core.runnables import ensure_config
    from langchain_core.tools import BaseTool
    from pydantic import InstanceOf

    class OnceboxTool(BaseTool):
        """`_run` and `_arun` are the methods that LangChain asks a subclass to write.

        They name no parameter, so that a payload may have a field called `config` or `self`.
        """

        tool: InstanceOf[CallableTool]

        def run(self, *args: Any, **kwargs: Any) -> Any:
            _call_id.set(call_id_of(kwargs.get("tool_call_id")))
            return super().run(*args, **kwargs)

        async def arun(self, *args: Any, **kwargs: Any) -> Any:
            _call_id.set(call_id_of(kwargs.get("tool_call_id")))
            return await super().arun(*args, **kwargs)

        def _run(self, /, **arguments: Any) -> str:
            self._warn_if_resumable()
            return str(self.tool.call(arguments, _call_id.get()))

        async def _arun(self, /, **arguments: Any) -> str:
            self._warn_if_resumable()
            return str(await self.tool.acall(arguments, _call_id.get()))

        def _warn_if_resumable(self) -> None:
            """A graph is given a thread's id so that it can be resumed from that thread's checkpoint."""
            if self.tool.is_planned and "thread_id" in ensure_config()["configurable"]:
                warnings.warn(
                    "A plan lives in memory, and a graph that resumes will not call its tools again. "
                    "Record it within one node, or use outbox.tools().",
                    stacklevel=1,
                )

    return OnceboxTool


def _for_openai_agents(tool: CallableTool) -> Any:
    import agents

    async def call(context: object, arguments: str) -> str:
        call_id = call_id_of(getattr(context, "tool_call_id", None))
        return str(await tool.acall(arguments, call_id))

    # Strict mode would rewrite the schema so that every optional field is required.
    return agents.FunctionTool(
        name=tool.name,
        description=tool.description,
        params_json_schema=tool.parameters,
        on_invoke_tool=call,
        strict_json_schema=False,
    )


def _for_pydantic_ai(tool: CallableTool) -> Any:
    import pydantic_ai

    # A refusal is returned, not raised as ModelRetry, which would end the run on a second slip.
    async def call(**arguments: Any) -> str:
        return str(await tool.acall(arguments, None))

    return pydantic_ai.Tool.from_schema(call, tool.name, tool.description, tool.parameters)
