"""The block of `tools` or `plan` that the running code is inside, for decorated functions to find."""

import dis
import hashlib
import inspect
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import WRAPPER_ASSIGNMENTS, cache, update_wrapper
from types import FrameType, MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypeVar

from oncebox.errors import NoBlock
from oncebox.shared.limits import MAX_NAME_CHARACTERS

P = ParamSpec("P")

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_AFTER_AWAIT = 3
_READER_PATIENCE_SECONDS, _LOOK_SECONDS = 3, 0.005
# A generator that one of these drives only passes the block on to other code.
_PASSING_ON = ("contextlib", "_pytest.fixtures")


class _Entry(NamedTuple):
    """A block, and the frame that entered it. A generator's frame can pause in the middle of the block."""

    block: "Block"
    frame: FrameType

    @property
    def is_in_generator(self) -> bool:
        return bool(self.frame.f_code.co_flags & _GENERATOR)

    @property
    def is_paused(self) -> bool:
        """Whether its generator stands at a `yield`, and so is neither running nor awaiting."""
        frame = self.frame
        if not self.is_in_generator or frame.f_back or not self.block.is_open:
            return False
        # The instruction that resumes a frame says whether it was left by `yield` or by `await`.
        ahead = (
            each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti
        )
        return next(each.arg or 0 for each in ahead if each.opname == "RESUME") & 3 != _AFTER_AWAIT


# These are the open blocks, innermost last. A generator shares them with the code that reads it.
_entered: ContextVar[tuple[_Entry, ...]] = ContextVar("oncebox_blocks", default=())


class Block:
    _times_open = 0

    def __enter__(self) -> Self:
        self._times_open += 1
        _entered.set((*_entered.get(), _Entry(self, _entering_frame())))
        return self

    def __exit__(self, *_: object) -> None:
        self._times_open -= 1
        # A token's reset would raise where a generator ends the block in another context.
        entered = _entered.get()
        if own := [place for place, each in enumerate(entered) if each.block is self]:
            _entered.set(entered[: own[-1]] + entered[own[-1] + 1 :])

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    @property
    def is_open(self) -> bool:
        return self._times_open > 0


def waits_for_generator(function: str) -> Iterator[float]:
    """Yields seconds to sleep, while the block is a generator's that stands at a `yield`.

    A generator's block stays set for whoever reads it, so this call may be for another event. If it is
    the generator's own, made in the background, then its reader will soon go on reading.
    """
    entered, deadline = _entered.get(), time.monotonic() + _READER_PATIENCE_SECONDS
    while entered and all(each.is_paused for each in entered):
        if time.monotonic() > deadline:
            raise NoBlock(
                f"{function} was called while the only open block was that of a generator which nobody "
                "is reading, so nothing was recorded. Give this call a block of its own."
            )
        yield _LOOK_SECONDS


def has_block() -> bool:
    return bool(_entered.get())


def current_block(function: str) -> Block:
    if not (entered := _entered.get()):
        raise NoBlock(
            f"{function} was called outside a block, so nothing was recorded. Run the agent, and read "
            "its whole stream, inside `with outbox.tools(key):` or `with outbox.plan(key):`. A thread "
            f"of your own needs contextvars.copy_context(). A unit test can call {function}.body."
        )
    is_ambiguous = len(entered) > 1 and any(each.is_in_generator for each in entered)
    block = _block_on_the_stack(function, entered) if is_ambiguous else entered[-1].block
    if not block.is_open:
        raise NoBlock(
            f"{function} was called after its block had ended, so nothing was recorded. "
            "Await every task, and read the whole stream, inside the block."
        )
    return block


def _block_on_the_stack(function: str, entered: tuple[_Entry, ...]) -> Block:
    by_frame = {id(each.frame): each.block for each in entered}
    for frame in _callers(inspect.currentframe()):
        if _module_of(frame).startswith("asyncio."):  # Frames beyond this are another task's.
            break
        if id(frame) in by_frame:
            return by_frame[id(frame)]
    raise NoBlock(
        f"{function} was called while a generator's block and another were both open, so it could be "
        "for either event, and nothing was recorded. Read each stream in a task or thread of its own."
    )


def _entering_frame() -> FrameType:
    """The frame that has the `with` statement, looking past any @contextmanager that passes the block on."""
    frames = (
        each
        for each in _callers(inspect.currentframe())
        if _module_of(each) not in (__name__, "contextlib")
    )
    return next(
        frame
        for frame in frames
        if not (frame.f_code.co_flags & _GENERATOR and _module_of(frame.f_back) in _PASSING_ON)
    )


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame := frame and frame.f_back:
        yield frame


def _module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


Opened = TypeVar("Opened", bound=Block)


class Opening(Coroutine[Any, Any, Opened], Generic[Opened]):
    """A coroutine that gives a block. It can be awaited, or entered with `async with`."""

    def __init__(self, making: Coroutine[Any, Any, Opened]) -> None:
        self._making = making

    def send(self, value: Any) -> Any:
        return self._making.send(value)

    def throw(self, *error: Any) -> Any:
        return self._making.throw(*error)

    def close(self) -> None:
        self._making.close()

    def __await__(self) -> Generator[Any, None, Opened]:
        return self._making.__await__()

    async def __aenter__(self) -> Opened:
        self._block = await self._making
        return await self._block.__aenter__()

    async def __aexit__(self, *error: object) -> None:
        await self._block.__aexit__(*error)


def opening(method: Callable[P, Coroutine[Any, Any, Opened]]) -> Callable[P, Opening[Opened]]:
    """Let what an async method returns be entered with `async with`, as well as awaited."""
    return _OpeningMethod(method)


class _OpeningMethod:
    """Wraps a method and keeps its code object, so that `inspect` and mocks still see an async function."""

    def __init__(self, method: Any) -> None:
        self._method = method
        update_wrapper(
            self, method, (*WRAPPER_ASSIGNMENTS, "__code__", "__defaults__", "__kwdefaults__")
        )

    def __get__(self, instance: object, _: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Opening(self._method(*args, **kwargs))


# What an agent framework knows of the tool call that is running: its id, and whether its run has resumed. A
# decorated function gets no context from its framework, so this asks those that are imported.
def framework_claims(tool: str) -> dict[str, Any]:
    """The fields to add to the call's `run`."""
    return _of_langgraph() | _of_pydantic_ai(tool)


def keep_out_of_caches() -> None:
    """CrewAI may answer a call with the result of an equal one, which was another customer's.

    It offers no hook that a plain function could use, so its cache is made to keep nothing inside a block.
    """
    if handler := getattr(
        sys.modules.get("crewai.agents.cache.cache_handler"), "CacheHandler", None
    ):
        _cache_only_outside_blocks(handler)


@cache
def _cache_only_outside_blocks(handler: Any) -> None:
    add = handler.add
    handler.add = lambda *args, **kwargs: None if _entered.get() else add(*args, **kwargs)


def call_id_of(given: str | None) -> str | None:
    """Some models' ids are empty, and others' carry a signature of several kilobytes."""
    if given and len(given) > MAX_NAME_CHARACTERS:
        return hashlib.sha256(given.encode()).hexdigest()
    return given or None


def _of_langgraph() -> dict[str, Any]:
    if "langgraph.pregel" not in sys.modules:
        return {}
    from langchain_core.runnables import ensure_config

    return {"resumed": True} if ensure_config()["configurable"].get("__pregel_resuming") else {}


def _of_pydantic_ai(tool: str) -> dict[str, Any]:
    find = getattr(sys.modules.get("pydantic_ai._run_context"), "get_current_run_context", None)
    if (context := find and find()) is None:
        return {}
    # Within another tool, the id is that tool's, and may cover many calls of this one.
    claims: dict[str, Any] = {}
    if context.tool_name == tool and context.tool_call_id:
        claims["call_id"] = call_id_of(context.tool_call_id)
    return claims | ({"resumed": True} if has_pydantic_ai_resumed(context) else {})


def has_pydantic_ai_resumed(context: Any) -> bool:
    """It has if an earlier run has already answered the user's last prompt with a call."""
    for message in reversed(context.messages):
        parts = {part.part_kind for part in message.parts}
        if "user-prompt" in parts:
            break
        if "tool-call" in parts and message.run_id != context.run_id:
            return True
    return False


@dataclass(frozen=True, slots=True)
class CallableTool:
    """What an adapter needs of one tool. A call takes the arguments and the call's id, if there is one.

    `str()` of its result is the text for the model.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    call: Callable[[Mapping[str, Any] | str, str | None], object]
    acall: Callable[[Mapping[str, Any] | str, str | None], Awaitable[object]]
    is_planned: bool
