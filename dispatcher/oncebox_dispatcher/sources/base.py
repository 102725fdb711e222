"""What every way of asking a source has in common."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from oncebox._jsontext import encode, loads
from oncebox._limits import storable
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.gate import Connection, Fact, Source
from oncebox_dispatcher.outbound.errors import error_mark
from oncebox_dispatcher.outbound.replies import MAX_STORED_BYTES, plain, without_client_secrets
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.telemetry.logs import where_raised

T = TypeVar("T")
_WEB_PAGE = re.compile(r"\s*<(!doctype|html|head|body|title|h1)", re.IGNORECASE)
_GATHER_SECONDS, _PROMPT_SECONDS = 0.5, 0.02


class Answer(Struct, frozen=True):
    """With `has_more`, the way in which it came says that this is only a part."""

    value: Any
    has_more: bool = False


@dataclass(frozen=True, slots=True)
class NoAnswer:
    """The source did not say, which is not the same as saying no."""

    reason: str


Ask = Callable[[Scope, Secrets], Awaitable[Answer | NoAnswer]]


class Asker(ABC):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        self._name = name
        self._source = source
        self._resources = resources
        # A kind that reads `ok` itself means something by it, so there it is no mark of an error.
        self.fields_read: frozenset[str] = frozenset()

    @property
    def at_once(self) -> int | None:
        """How many questions it can have under way, if that is few."""
        return None

    def begin(self) -> Ask:
        """Returns what asks about each effect of one batch. Scrub an answer before it is stored."""
        ask = self._begin()

        async def guarded(scope: Scope, secrets: Secrets) -> Answer | NoAnswer:
            try:
                answer = await ask(scope, secrets)
            except (ExpressionError, Hold) as error:
                answer = NoAnswer(str(error))
            except Exception as error:  # One effect must not cost the others their answers.
                answer = NoAnswer(f"Asking failed unexpectedly: {where_raised(error)}.")
            if isinstance(answer, NoAnswer):
                return NoAnswer(secrets.scrub(answer.reason))
            if isinstance(self._source, Fact) and (fault := self._fault_of(answer.value)):
                return NoAnswer(f"It gave no answer, since {fault}.")
            return _storable(answer, is_connection=isinstance(self._source, Connection))

        return guarded

    def _fault_of(self, value: Any) -> str | None:
        """A rule would read an error as a no. But a row, or an object with an id, may tell of a failure."""
        match value:
            case {"result": str(text)} | str(text) if _WEB_PAGE.match(text):
                return "it is a web page, perhaps a proxy's"
            case {"id": _} | bool():
                return None
            case dict():
                unmarked = self.fields_read | {"status", "result"}
                value = {name: item for name, item in value.items() if name not in unmarked}
        return None if self._source.sql else error_mark(value)

    @abstractmethod
    def _begin(self) -> Ask: ...


def _storable(answer: Answer, *, is_connection: bool) -> Answer | NoAnswer:
    value = plain(answer.value, storable)
    encoded = encode(value if is_connection else without_client_secrets(value))
    if len(encoded) > MAX_STORED_BYTES:
        return NoAnswer("Its answer is larger than 64 KiB. Ask for less.")
    # The answer is read back from JSON, so that rules see it just as they will once it is stored.
    return Answer(loads(encoded), answer.has_more)


async def as_they_come(
    questions: Sequence[Awaitable[T | NoAnswer]], stopping: asyncio.Event, *, promptly: bool = False
) -> AsyncGenerator[dict[int, T | NoAnswer], None]:
    """Yields answers by the place of their question, so that a slow one holds up no other.

    Answers are gathered for a moment, since batches are cheaper. `promptly` makes that a short one.
    """
    tasks = {place: asyncio.ensure_future(each) for place, each in enumerate(questions)}
    try:
        while tasks:
            if promptly:
                await asyncio.wait(
                    tasks.values(), timeout=_GATHER_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            await asyncio.wait(
                tasks.values(), timeout=_PROMPT_SECONDS if promptly else _GATHER_SECONDS
            )
            come = {place: task.result() for place, task in tasks.items() if task.done()}
            tasks = {place: task for place, task in tasks.items() if place not in come}
            if stopping.is_set():
                yield come | dict.fromkeys(tasks, NoAnswer("Its dispatcher stopped meanwhile."))
                return
            if come:
                yield come
    finally:
        for task in tasks.values():
            task.cancel()
