"""JSON as labelled fields, for people who should not have to read JSON."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

from oncebox._shapes import Shape
from oncebox_service.presenting.words import printable

Path = tuple[str | int, ...]
_NO_SHAPE = Shape({}, [])
_ACRONYMS = {"id", "sku", "url", "crm", "erp", "sms", "vat", "iban", "html", "cc", "bcc"}


@dataclass(frozen=True, slots=True)
class Field:
    """It has `parts` if its value is an object or a list with something in it, and else `text`."""

    path: Path
    label: str
    value: Any
    shape: Shape
    parts: list["Field"]

    @property
    def text(self) -> str:
        return as_words(self.value)

    @property
    def hint(self) -> str | None:
        return _said(self.shape, "description")


def visible(text: str) -> str:
    """Spells out the marks that could disguise a text, such as those that reverse its direction."""
    return re.sub("[^\n\t]+", lambda run: printable(run[0]), text.replace("\r\n", "\n"))


def label(name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=\w)_", " ", name).split()
    text = " ".join(
        w.upper() if w.lower() in _ACRONYMS else w if w.isupper() else w.lower() for w in words
    )
    return text[:1].upper() + text[1:] or "(no name)"


def as_words(value: Any) -> str:
    if isinstance(value, bool):
        return "Yes" if value else "No"
    if value is None or value in ("", [], {}):
        return "(none)" if value is None else "(empty)"
    return f"{Decimal(str(value)):f}" if isinstance(value, float | Decimal) else str(value)


def describe(value: Any, shape: Shape | None = None, path: Path = ()) -> list[Field]:
    """An object's fields, in the schema's order, or a list's items. Anything else has none."""
    shape = shape or _NO_SHAPE
    places: list[tuple[str | int, str, Shape]] = []
    if isinstance(value, dict):
        for name in dict.fromkeys([*(name for name in shape.fields if name in value), *value]):
            own = shape.fields.get(name) or shape.other_fields
            places.append((name, title(name, shape), own))
    elif isinstance(value, list):
        places = [(place, f"{place + 1}.", shape.items) for place in range(len(value))]
    return [
        Field((*path, at), name, value[at], own, describe(value[at], own, (*path, at)))
        for at, name, own in places
    ]


def title(name: str, parent: Shape) -> str:
    return _said(parent.fields.get(name) or _NO_SHAPE, "title") or label(name)


def leaves(fields: list[Field], above: str = "") -> Iterator[tuple[str, Field]]:
    """Each plain value, with a label that says where it is."""
    for field in fields:
        if field.parts:
            yield from leaves(field.parts, f"{above}{field.label} ")
        else:
            yield above + field.label, field


def summary(value: Any, shape: Shape | None = None) -> list[tuple[str, str]]:
    """The first few values, cut short, for a list of effects."""
    first = islice(leaves(describe(value, shape)), 4)
    return [(_cut(name), _cut(field.text)) for name, field in first]


def _cut(text: str) -> str:
    return text if len(text) <= 48 else f"{text[:47]}…"


def _said(shape: Shape, keyword: str) -> str | None:
    return next(
        (each[keyword] for each in shape.schemas if isinstance(each.get(keyword), str)), None
    )
