"""What a lookup's answer says about itself, in the ways in which providers usually say it.

Each test errs towards proving nothing, which leaves an effect in doubt and sends nothing.
"""

import re
from collections.abc import Iterator
from typing import Any

# Names are matched in lower case, and without anything but their letters.
_MORE = re.compile(
    r"has(more|next)\w*|more(results|items\w*|records|available)?|(is)?truncated|incompleteresults"
    r"|partial\w*|timedout|(odata)?next\w*|\w*(continuation|page)(token|cursor)|continuation|cursor"
    r"|marker|lastevaluatedkey|\w*nextpage\w*"
)
_ALL = re.compile(r"done|(is)?complete|(is)?last(page)?|endofstream")
_TOTAL = re.compile(r"(odata)?count|total(count|size|items|results|records|entries|elements|hits)?")
_PAGES = re.compile(r"totalpages|pagecount|pages|lastpage")
_PAGE = re.compile(r"(current)?page(number)?")
_FAILED = re.compile(r"errors?|error(code|messages?)|errcode|fault|exception")
_SUCCEEDED = re.compile(r"ok|success(ful)?")
_STATUS = re.compile(r"status(code)?|result|code")
_BAD_STATUS = re.compile(r"error|fail(ed|ure)?|unavailable|timeout|[45][0-9][0-9]", re.IGNORECASE)
_IDENTITY = re.compile(r"id|sid|uuid|ref(erence)?")
_HITS = re.compile(r"data|results?|items?|records?|found|exists|match(es)?")
_ABOUT_THE_ANSWER = ("links", "errors", "warnings", "included")


def says_failure(answer: Any) -> bool:
    """An object with an id of its own may be the effect, and then an error in it is about that."""
    if not isinstance(answer, dict) or _has_identity(answer):
        return False
    return any(
        (_FAILED.fullmatch(name) and value and value != "0")
        or (_SUCCEEDED.fullmatch(name) and value in (False, "false"))
        or (_STATUS.fullmatch(name) and _BAD_STATUS.fullmatch(str(value)))
        for name, value in _fields(answer, depth=1)
    )


def says_more(answer: Any) -> bool:
    fields = list(_fields(answer, depth=5))
    listed = max((len(hits) for hits in _lists(fields)), default=0)
    page = min(
        (value for name, value in fields if _PAGE.fullmatch(name) and _is_count(value)), default=1
    )
    return any(
        (_MORE.fullmatch(name) and value and value != "false")
        or (_ALL.fullmatch(name) and value is False)
        or (_TOTAL.fullmatch(name) and _is_count(value) and value > listed)
        or (_PAGES.fullmatch(name) and _is_count(value) and value > max(page, 1))
        or (name == "links" and isinstance(value, list) and any(map(_is_next_link, value)))
        for name, value in fields
    )


def wraps_nothing(answer: Any) -> bool:
    """Whether it is a search's envelope with no hit in it, such as {"data": []}."""
    if not isinstance(answer, dict) or _has_identity(answer):
        return False
    fields = list(_fields(answer, depth=5))
    if lists := _lists(fields):
        return not any(lists)
    said = [value for name, value in fields if _HITS.fullmatch(name) or _TOTAL.fullmatch(name)]
    return not all(said)


def _fields(answer: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """The fields of the envelope. Those of the hits that it lists are left out."""
    for name, value in answer.items() if isinstance(answer, dict) and depth else ():
        yield re.sub("[^a-z]", "", name.lower()), value
        yield from _fields(value, depth - 1)


def _lists(fields: list[tuple[str, Any]]) -> list[list[Any]]:
    return [
        value for name, value in fields if isinstance(value, list) and name not in _ABOUT_THE_ANSWER
    ]


def _has_identity(answer: dict[str, Any]) -> bool:
    # JSON-RPC echoes the id of the request, which says nothing of any effect.
    named = any(_IDENTITY.fullmatch(name) and value for name, value in _fields(answer, depth=1))
    return named and "jsonrpc" not in answer


def _is_count(value: Any) -> bool:
    return type(value) is int


def _is_next_link(link: Any) -> bool:
    return isinstance(link, dict) and "next" in (link.get("rel"), link.get("relation"))
