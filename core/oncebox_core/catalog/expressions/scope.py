"""The values that one effect's expressions see."""

from collections.abc import Callable
from typing import Any

from oncebox._jsontext import encode, loads_exact
from oncebox._shapes import Shape
from oncebox_core.catalog.expressions import numbers
from oncebox_core.catalog.expressions.numbers import Long

_STORED_SCRUBBED = ("facts", "results", "result", "effect")


class Scope:
    """`reveal` gives the text behind a `${...}` reference.

    `masks` are the labels that stand in its facts and results where a variable's value was.
    """

    def __init__(
        self,
        values: dict[str, Any],
        shape: Shape,
        reveal: Callable[[str], str],
        masks: frozenset[str] = frozenset(),
    ) -> None:
        self.shape = shape
        self.reveal = reveal
        self.masks = masks
        self._values = values
        self._packed: bytes | None = None
        self._typed: dict[str, tuple[Any, set[Long]]] = {}

    @property
    def values(self) -> dict[str, Any]:
        if self._packed is None:
            return self._values
        return self._values | {"payload": loads_exact(self._packed)}

    def pack(self) -> None:
        """Keep the payload as text from now on, which takes a twentieth of the memory."""
        self._packed, self._typed = encode(self.values["payload"]), {}
        self._values = self._values | {"payload": None}

    def plus(self, **more: Any) -> "Scope":
        return Scope(self.values | more, self.shape, self.reveal, self.masks)

    def masked(self, masks: frozenset[str]) -> "Scope":
        """The same values, in which exactly these labels count as masks."""
        return self if masks == self.masks else Scope(self.values, self.shape, self.reveal, masks)

    def unmasked(self, texts: dict[str, str]) -> "Scope":
        """The same scope, with these texts in place of their masks."""
        restored = {
            name: replaced(value, texts)
            for name, value in self.values.items()
            if name in _STORED_SCRUBBED
        }
        return Scope(self.values | restored, self.shape, self.reveal, self.masks - texts.keys())

    def with_masks_altered(self) -> "Scope":
        """An expression that gives another value here depends on a mask."""
        return self.unmasked(dict.fromkeys(self.masks, "?"))

    def without_nulls(self) -> "Scope":
        values = {name: _without_nulls(value) for name, value in self.values.items()}
        return Scope(values, self.shape, self.reveal, self.masks)

    def typed(self, name: str) -> tuple[Any, set[Long]]:
        """A variable as CEL takes it, and the long numbers in it."""
        if name not in self._typed:
            long: set[Long] = set()

            def seal(number: Long) -> Any:
                long.add(number)
                return numbers.sealed(number)

            self._typed[name] = self.typed_with(name, seal), long
        return self._typed[name]

    def typed_with(self, name: str, stand_in: Callable[[Long], Any]) -> Any:
        shape = self.shape if name == "payload" else None
        return numbers.for_cel(self.values[name], shape, stand_in)


def replaced(value: Any, texts: dict[str, str]) -> Any:
    """A copy of a JSON value with these replacements in all its text."""
    if isinstance(value, dict):
        return {replaced(name, texts): replaced(item, texts) for name, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, texts) for item in value]
    for old, new in texts.items() if isinstance(value, str) else ():
        value = value.replace(old, new)
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
