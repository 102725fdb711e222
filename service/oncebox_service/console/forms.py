"""Show a payload as fields, and read a person's corrections of them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any

from msgspec import Struct

from oncebox.errors import InvalidInput
from oncebox.shared.schemas import Shape
from oncebox.shared.transactions import Transaction
from oncebox_core import catalog
from oncebox_core.catalog import Kind
from oncebox_core.interventions import REMOVED
from oncebox_service.terminal import printable

Path = tuple[str | int, ...]
_NO_SHAPE = Shape({}, [])
_ACRONYMS = {"id", "sku", "url", "crm", "erp", "sms", "vat", "iban", "html", "cc", "bcc"}


class Field(Struct, frozen=True):
    """A field of a payload. An object or list with something in it has `parts`, and any other has `text`."""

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


def label_of_input(name: str) -> str:
    """An input is named by its path, in which lines count from 0."""
    steps = re.findall(r"'([^']*)'|([0-9]+)", name) if "(" in name else [(name, "")]
    said = " ".join(f"{int(number) + 1}." if number else label(field) for field, number in steps)
    return f"Remove {said}" if name.startswith("remove(") else said


def who(actor: str) -> str:
    way, _, name = actor.partition(":")
    return "your application" if way == "role" else name or actor


_OUR_WORDS = re.compile(
    r"(?P<actor>\b(?:token|user|link|delegate|role|webhook):[^\s:,;]*[^\s:,;.])"
    r"|(?P<state>\b(?:in_doubt|awaiting_approval|not-sent)\b)|does not match \".*?\"(?=[.;,]|$)"
)


def in_plain_words(reason: str) -> str:
    """Reasons are written for the command line too, so they have the names that it takes."""

    def plain(found: re.Match[str]) -> str:
        if found["actor"]:
            return who(found[0])
        return re.sub("[_-]", " ", found[0]) if found["state"] else "is not in the expected form"

    return _OUR_WORDS.sub(plain, reason)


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


_MOST_INPUTS = 200
_WORDS = {
    "is required": "This is required.",
    '.* is not of type "integer"': "This must be a whole number.",
    ".* is less than the minimum of (.*)": r"This must be at least \1.",
    ".* is less than or equal to the minimum of (.*)": r"This must be more than \1.",
    ".* is greater than the maximum of (.*)": r"This must be at most \1.",
    ".* is greater than or equal to the maximum of (.*)": r"This must be less than \1.",
    ".* has less than (.*) items?": r"At least \1 must be left.",
    '.* is not a "date"': "This must be a date such as 2027-01-31.",
    '.* is not a "email"': "This must be an email address.",
    '.* (does not match|is not a) ".*"': "This is not in the expected form. Compare it with what was there.",
}


class Input(Struct, frozen=True):
    name: str
    label: str
    field: Field
    is_required: bool

    @property
    def text(self) -> str:
        return "" if self.field.value in (None, "") else visible(as_words(self.field.value))

    @property
    def choices(self) -> dict[str, Any]:
        """The values to choose from. There are none where any value may be typed."""
        listed: list[Any] = next(
            (each["enum"] for each in self.field.shape.schemas if "enum" in each), []
        )
        if isinstance(self.field.value, bool) or self.field.shape.types == {"boolean"}:
            listed = [True, False]
        if not listed:
            return {}
        offered = {self.text: self.field.value} | {visible(as_words(each)): each for each in listed}
        return offered if self.is_required else offered | {"": None}

    @property
    def is_number(self) -> bool:
        if self.field.value is None:
            return not self.field.shape.types.isdisjoint({"integer", "number"})
        return isinstance(self.field.value, int | float | Decimal)

    def read(self, typed: str) -> Any:
        """Raises `ValueError`, with words for the person who typed it."""
        if not typed.strip() and not self.is_required:
            return REMOVED
        if typed in self.choices:
            return self.choices[typed]
        if not typed.strip():
            raise ValueError("This is required.")
        if not self.is_number:
            return typed
        # 1,500 is fifteen hundred to some, and one and a half to others.
        if not re.fullmatch(r"-?[0-9]{1,300}(\.[0-9]{1,300})?", typed := typed.strip()):
            raise ValueError(
                "This must be a number such as 1500 or 19.99, with no commas or spaces."
            )
        return Decimal(typed) if "." in typed else int(typed)


class Line(Struct, frozen=True):
    """An item of a list, which can be taken out."""

    name: str
    label: str
    path: Path


class Faulty(InvalidInput):
    """`fields` has each fault under the name of its input."""


class Editor:
    """The form for correcting a payload. It has an input for each plain field, except those in the key."""

    def __init__(self, payload: dict[str, Any], kind: Kind) -> None:
        self._payload, self._schema = payload, kind.payload
        self.inputs: list[Input] = []
        self.lines: list[Line] = []
        self._add(payload, kind.payload.shape, (), "", kind.one_per)

    def _add(
        self, value: Any, shape: Shape, path: Path, above: str, fixed: Collection[str] = ()
    ) -> None:
        absent = [
            Field((*path, name), title(name, shape), None, own, [])
            for name, own in (shape.fields.items() if isinstance(value, dict) else ())
            if name not in value and own.types.isdisjoint({"object", "array"})
        ]
        for field in describe(value, shape, path) + absent:
            step, label = field.path[-1], above + field.label
            if step in fixed or len(self.inputs) >= _MOST_INPUTS:
                continue
            # An input is named by its place in the payload, so that a form outlasts a change of the schema.
            if isinstance(step, int):
                self.lines.append(Line(f"remove{field.path!a}", label.rstrip("."), field.path))
            if isinstance(field.value, dict | list):
                self._add(field.value, field.shape, field.path, f"{label} ")
            else:
                is_required = isinstance(step, int) or step in shape.required
                self.inputs.append(Input(f"field{field.path!a}", label, field, is_required))

    def changes(self, form: Mapping[str, str]) -> dict[str, Any]:
        """The top-level fields that were typed over, emptied or shortened."""
        edits: dict[Path, Any] = {each.path: REMOVED for each in self.lines if each.name in form}
        faults: dict[str, str] = {}
        for each in self.inputs:
            is_gone = any(
                each.field.path[:depth] in edits for depth in range(len(each.field.path) + 1)
            )
            if not is_gone and (typed := form.get(each.name, each.text)) != each.text:
                try:
                    edits[each.field.path] = each.read(typed)
                except ValueError as error:
                    faults[each.name] = str(error)
        origins: dict[str, Path] = {}
        after = _edited(self._payload, (), (), edits, origins)
        if faults := faults or (self._misfits(after, origins) if edits else {}):
            labels = {each.name: each.label for each in self.inputs}
            listed = " ".join(
                f"{labels.get(name, name)}: {fault}" for name, fault in faults.items()
            )
            raise Faulty(f"Nothing was changed. {listed}", faults)
        return {str(path[0]): after.get(path[0], REMOVED) for path in edits}

    def _misfits(self, after: dict[str, Any], origins: dict[str, Path]) -> dict[str, str]:
        """The schema's faults by input. The schema numbers the remaining lines, and the form all of them."""
        found = {}
        for place, fault in self._schema.faults(after).items():
            parent, _, last = place.rpartition(".")
            path = origins.get(place) or (*origins.get(parent, ()), last)
            name = f"field{path!a}"
            if name not in (each.name for each in self.inputs):
                name = " ".join(
                    f"{step + 1}." if isinstance(step, int) else label(step) for step in path
                )
            found[name] = _reworded(fault)
        return found


def _reworded(fault: str) -> str:
    """Reword a schema's fault for an approver, since its own messages are written for programmers."""
    for pattern, words in _WORDS.items():
        if found := re.fullmatch(pattern, fault, re.DOTALL):
            return found.expand(words)
    return f"{fault.rstrip('.')}."


def _edited(
    value: Any, path: Path, now_at: Path, edits: dict[Path, Any], origins: dict[str, Path]
) -> Any:
    """A copy with the edits made. `origins` gets the place that each value had before."""
    origins[".".join(map(str, now_at))] = path
    if path in edits or not isinstance(value, dict | list):
        return edits.get(path, value)
    steps: Iterable[Any] = (
        [*value, *(p[-1] for p in edits if p[:-1] == path)]
        if isinstance(value, dict)
        else range(len(value))
    )
    kept = [step for step in dict.fromkeys(steps) if edits.get((*path, step)) is not REMOVED]
    if isinstance(value, list):
        return [
            _edited(value[at], (*path, at), (*now_at, new), edits, origins)
            for new, at in enumerate(kept)
        ]
    return {
        name: _edited(value.get(name), (*path, name), (*now_at, name), edits, origins)
        for name in kept
    }


def result_fields(tx: Transaction, name: str) -> dict[str, bool]:
    """The result's fields that a person may fill in, each with whether another effect needs it."""
    written = catalog.newest_definitions(tx)
    own = written.get(name, {})
    read = re.findall(rf"\bresults\.{re.escape(name)}\.(\w+)", str(written))
    read += re.findall(r"\bresult\.(\w+)", str([own.get("undo"), own.get("notify")]))
    declared = own["result"] if isinstance(own.get("result"), dict) else []
    return dict.fromkeys(declared, False) | dict.fromkeys(read, True) or {"reference": False}
