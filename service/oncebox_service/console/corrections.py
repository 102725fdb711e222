"""The inputs with which a person corrects a payload, and the changes that they come to."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

from oncebox.errors import InvalidInput
from oncebox_core.catalog.model.kind import Kind
from oncebox_service.console.fields import Field, as_words, describe, leaves, title, visible

_MOST_INPUTS = 200


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    label: str
    field: Field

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
        return {self.text: self.field.value} | {visible(as_words(each)): each for each in listed}

    @property
    def is_number(self) -> bool:
        if self.field.value is None:
            return not self.field.shape.types.isdisjoint({"integer", "number"})
        return isinstance(self.field.value, int | float | Decimal)

    def read(self, typed: str) -> Any:
        if typed in self.choices:
            return self.choices[typed]
        if not self.is_number:
            return typed
        # 1,500 is fifteen hundred to some, and one and a half to others.
        if not re.fullmatch(r"-?[0-9]{1,300}(\.[0-9]{1,300})?", typed := typed.strip()):
            raise InvalidInput(
                f"{self.label} must be a number such as 1500 or 19.99, with no commas or spaces."
            )
        return Decimal(typed) if "." in typed else int(typed)


def inputs(payload: dict[str, Any], kind: Kind) -> list[Input]:
    """One for each value, and for each plain field that was left out. The key's fields are fixed."""
    shape = kind.payload.shape
    absent = [
        Field((name,), title(name, shape), None, own, [])
        for name, own in shape.fields.items()
        if name not in payload and own.types.isdisjoint({"object", "array"})
    ]
    fields = [
        each for each in describe(payload, shape) + absent if each.path[0] not in kind.one_per
    ]
    plain = (leaf for leaf in leaves(fields) if not isinstance(leaf[1].value, dict | list))
    # An input is named by its place in the payload, so that a form outlasts a change of the schema.
    return [
        Input(f"field{field.path!a}", label, field) for label, field in islice(plain, _MOST_INPUTS)
    ]


def changes(payload: dict[str, Any], kind: Kind, form: Mapping[str, str]) -> dict[str, Any]:
    """The top-level fields in which something was typed over."""
    corrected, touched = copy.deepcopy(payload), []
    for each in inputs(payload, kind):
        if (typed := form.get(each.name, each.text)) != each.text:
            *parents, last = each.field.path
            container: Any = corrected
            for step in parents:
                container = container[step]
            container[last] = each.read(typed)
            touched.append(str(each.field.path[0]))
    return {name: corrected[name] for name in touched}
