"""What every way of asking a source has in common."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from oncebox.shared import replies
from oncebox.shared.jsontext import encode, loads
from oncebox.shared.limits import storable
from oncebox.shared.outcomes import Hold
from oncebox_core.catalog import Connection, ExpressionError, Fact, Scope, Source
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.telemetry import where_raised

T = TypeVar("T")
_WEB_PAGE = re.compile(r"\s*<(!doctype|html|head|body|title|h1)", re.IGNORECASE)
_GATHER_SECONDS, _PROMPT_SECONDS = 0.5, 0.02


class Answer(Struct, frozen=True):
    """A source's answer. With `has_more`, its status or headers say that it is only one page."""

    value: Any
    has_more: bool = False


class NoAnswer(Struct, frozen=True):
    """The source did not say, which is not the same as saying no."""

    reason: str


Ask = Callable[[Scope, Secrets], Awaitable[Answer | NoAnswer]]


class SourceReader(ABC):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        self._name = name
        self._source = source
        self._resources = resources
        # If the kind's rules read a field such as `ok`, it is data and not the mark of an error.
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
        """Why an answer is really an error, which a rule would misread. An object with an id is data."""
        match value:
            case {"result": str(text)} | str(text) if _WEB_PAGE.match(text):
                return "it is a web page, perhaps a proxy's"
            case {"id": _} | bool():
                return None
            case dict():
                unmarked = self.fields_read | {"status", "result"}
                value = {name: item for name, item in value.items() if name not in unmarked}
        return None if self._source.sql else replies.error_mark(value)

    @abstractmethod
    def _begin(self) -> Ask: ...


def _storable(answer: Answer, *, is_connection: bool) -> Answer | NoAnswer:
    value = replies.plain(answer.value, storable)
    encoded = encode(value if is_connection else replies.without_client_secrets(value))
    if len(encoded) > replies.MAX_STORED_BYTES:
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
            answered = {place: task.result() for place, task in tasks.items() if task.done()}
            tasks = {place: task for place, task in tasks.items() if place not in answered}
            if stopping.is_set():
                yield answered | dict.fromkeys(tasks, NoAnswer("Its dispatcher stopped meanwhile."))
                return
            if answered:
                yield answered
    finally:
        for task in tasks.values():
            task.cancel()


# What a lookup's answer says about itself, in the ways in which providers usually say it. Each test errs
# towards proving nothing, which leaves an effect in doubt and sends nothing.
# Names are matched in lower case, and without anything but their letters.
_MORE = re.compile(
    r"has(more|next)\w*|more(results|items\w*|records|available)?|(is)?truncated|incompleteresults"
    r"|partial\w*|timedout|(odata)?next\w*|\w*(continuation|page|scroll)(token|cursor|id)|continuation"
    r"|cursor|marker|bookmark|lastevaluatedkey|\w*nextpage\w*|(starting|search)?after|offset"
)
_ALL = re.compile(r"done|(is)?complete|(is)?last(page)?|endofstream")
_THINGS = "(count|size|items|results|records|rows|entries|elements|hits|found)"
_TOTAL = re.compile(rf"(odata)?count|total{_THINGS}?|(nb|num){_THINGS}|(result|record|item)s?count")
_PAGES = re.compile(r"(total|nb|num)?pages|pagecount|lastpage")
_PAGE = re.compile(r"(current)?page(number)?")
_FAILED = re.compile(r"(has|is)?errors?|error(code|messages?)|errcode|fault|exception")
_SUCCEEDED = re.compile(r"ok|(is)?success(ful)?|status")
_STATUS = re.compile(r"status(code)?|result|code")
_BAD_STATUS = re.compile(
    r".*(error|fail|unavailable|time.?out|limit|denied|invalid|unauthori|forbid).*|(?!404)[45]\d\d",
    re.IGNORECASE,
)
_NOT_FOUND = re.compile(r"not.?found|^no[ _]|zero.?results|does not exist|^404$", re.IGNORECASE)
_IDENTITY = re.compile(r"id|sid|uuid|ref(erence)?")
_HITS = re.compile(r"data|results?|items?|records?|rows|found|exists|match(es)?|hits")
_ABOUT_THE_ANSWER = re.compile(
    r"links|errors|warnings|included|columns|meta(data)?|ok|(is)?success(ful)?|message|detail|time(stamp)?"
    r"|took|(request|trace)id|jsonrpc|page|perpage|limit"
)


def says_failure(answer: Any) -> bool:
    """An object with an id of its own may be the effect, and then an error in it is about that."""
    if isinstance(answer, list):
        return bool(answer) and all(map(says_failure, answer))
    fields = list(_fields(answer, depth=3, until_identity=True))
    has_failed = any(_SUCCEEDED.fullmatch(name) and _is_no(value) for name, value in fields)
    return has_failed or (not _has_identity(answer) and any(_is_error(*each) for each in fields))


def says_more(answer: Any) -> bool:
    fields = list(_fields(answer, depth=5))
    counts = [(name, count) for name, value in fields if (count := _count(value)) is not None]
    page = min((count for name, count in counts if _PAGE.fullmatch(name)), default=1)
    listed = most_listed(answer)
    return any(
        (_MORE.fullmatch(name) and value and value not in ("false", "0"))
        or (_ALL.fullmatch(name) and _is_no(value))
        or (name == "links" and isinstance(value, list) and any(map(_is_next_link, value)))
        for name, value in fields
    ) or any(
        (_TOTAL.fullmatch(name) and count > listed)
        or (_PAGES.fullmatch(name) and count > max(page, 1))
        for name, count in counts
    )


def most_listed(answer: Any) -> int:
    """The length of its longest list, which is taken to be that of its hits."""
    lists = [answer] if isinstance(answer, list) else _lists(list(_fields(answer, depth=5)))
    return max(map(len, lists), default=0)


def holds_anything(answer: Any) -> bool:
    """False for a row such as {"count": 0}, as for nothing at all."""
    if isinstance(answer, dict | list):
        return any(map(holds_anything, answer.values() if isinstance(answer, dict) else answer))
    return bool(answer)


def wraps_nothing(answer: Any) -> bool:
    """Whether it is a search's envelope with no hit in it, such as {"data": []}."""
    if not isinstance(answer, dict):
        return False
    own = [each for each in _fields(answer, depth=1) if not _ABOUT_THE_ANSWER.fullmatch(each[0])]
    if _has_identity(answer):
        # Beside an empty list of hits and nothing else, the id is the request's.
        rest = [value for name, value in own if not _IDENTITY.fullmatch(name)]
        return any(_HITS.fullmatch(name) for name, _ in own) and not holds_anything(rest)
    fields = list(_fields(answer, depth=5))
    if lists := _lists(fields):
        return not any(lists)
    said = [value for name, value in fields if _HITS.fullmatch(name) or _TOTAL.fullmatch(name)]
    is_told = any(_NOT_FOUND.search(str(value)) for name, value in own if _STATUS.fullmatch(name))
    return is_told or not all(said) or not holds_anything([value for _, value in own])


def is_empty(answer: Any) -> bool:
    """Whether it has no hit at all. A hit such as {"paid": false} or {"paid_at": null} is still one."""
    if not isinstance(answer, dict):
        return not answer
    return _lists_nothing(answer) or all(
        is_empty(value)
        and (isinstance(value, list | dict) or _HITS.fullmatch(name) or _TOTAL.fullmatch(name))
        for name, value in _fields(answer, depth=1)
    )


def _lists_nothing(answer: Any) -> bool:
    """Whether its list of hits is there and empty. One object that has some empty list is no such answer."""
    hits = [value for name, value in _fields(answer, depth=1) if _HITS.fullmatch(name)]
    return [] in hits and not any(hits) and wraps_nothing(answer)


def _fields(answer: Any, depth: int, *, until_identity: bool = False) -> Iterator[tuple[str, Any]]:
    """The fields of the envelope. Those of the hits that it lists are left out."""
    for name, value in answer.items() if isinstance(answer, dict) and depth else ():
        yield re.sub("[^a-z]", "", name.lower()), value
        if not (until_identity and _has_identity(value)):
            yield from _fields(value, depth - 1, until_identity=until_identity)


def _lists(fields: list[tuple[str, Any]]) -> list[list[Any]]:
    return [
        v for name, v in fields if isinstance(v, list) and not _ABOUT_THE_ANSWER.fullmatch(name)
    ]


def _has_identity(answer: Any) -> bool:
    # JSON-RPC echoes the id of the request, which says nothing of any effect.
    named = any(_IDENTITY.fullmatch(name) and value for name, value in _fields(answer, depth=1))
    return named and "jsonrpc" not in answer


def _is_error(name: str, value: Any) -> bool:
    if _FAILED.fullmatch(name):
        return bool(value) and value not in ("0", "false")
    is_word = isinstance(value, str | int)
    return bool(is_word and _STATUS.fullmatch(name) and _BAD_STATUS.fullmatch(str(value)))


def _is_no(value: Any) -> bool:
    return value is False or value == "false"


def _count(value: Any) -> int | None:
    """Some write a count as text, and Elasticsearch writes {"value": 57}."""
    value = value.get("value") if isinstance(value, dict) else value
    return int(value) if re.fullmatch(r"[0-9]{1,18}", str(value)) else None


def _is_next_link(link: Any) -> bool:
    return isinstance(link, dict) and "next" in (link.get("rel"), link.get("relation"))
