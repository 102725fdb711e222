"""The block of `tools` or `plan` that the running code is inside, for decorated functions to find."""

from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from functools import WRAPPER_ASSIGNMENTS, update_wrapper
from types import MethodType
from typing import Any, Generic, ParamSpec, Self, TypeVar

from oncebox.errors import NoBlock

# Innermost last. Each thread and task has its own, so events that run at once never meet.
_entered: ContextVar[tuple["Block", ...]] = ContextVar("oncebox_blocks", default=())


class Block:
    _times_open = 0

    def __enter__(self) -> Self:
        self._times_open += 1
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        self._times_open -= 1
        # A token's reset would raise where a generator ends the block in another context.
        if (entered := _entered.get())[-1:] == (self,):
            _entered.set(entered[:-1])

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    @property
    def is_open(self) -> bool:
        return self._times_open > 0


def current_block(function: str) -> Block:
    if not (entered := _entered.get()):
        raise NoBlock(
            f"{function} was called outside a block, so nothing was recorded. Run the agent, and read "
            "its whole stream, inside `with outbox.tools(key):` or `with outbox.plan(key):`. A thread "
            f"of your own needs contextvars.copy_context(). A unit test can call {function}.body."
        )
    if not entered[-1].is_open:
        raise NoBlock(
            f"{function} was called after its block had ended, so nothing was recorded. "
            "Await every task, and read the whole stream, inside the block."
        )
    return entered[-1]


P = ParamSpec("P")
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
    """It keeps the method's code, so that `inspect` and mocks still take it for an async function."""

    def __init__(self, method: Any) -> None:
        self._method = method
        update_wrapper(
            self, method, (*WRAPPER_ASSIGNMENTS, "__code__", "__defaults__", "__kwdefaults__")
        )

    def __get__(self, instance: object, _: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Opening(self._method(*args, **kwargs))
