"""CEL expressions, and the values that they see."""

import math
import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_encoders, ext_lists, ext_math, ext_optional, ext_strings

from oncebox._jsontext import shortest
from oncebox._payload_schema import Shape

_Type = cel.Type
_MAP = _Type.Map(_Type.STRING, _Type.DYN)
VARIABLES = {
    "key": _Type.STRING,
    "event_key": _Type.STRING,
    "kind": _Type.STRING,
    "generation": _Type.INT,
    "provider_key": _Type.STRING,
    "payload": _MAP,
    "run": _MAP,
    "facts": _MAP,
    "results": _MAP,
    "reply": _MAP,
    "effect": _MAP,
    "result": _Type.DYN,
    "answer": _Type.DYN,
}
_FIELD_PATH = re.compile(
    r"(?:payload|key|event_key|kind|provider_key|reply|results?|answer)(?:\.[A-Za-z_]\w*)*"
)
OPTIONAL_ADVICE = "End an optional field with .orValue(...), as in payload.?note.orValue(null)."
_INEXACT = "cannot be written in minor units"


class ExpressionError(Exception):
    """An expression has no value for this effect. The catalog may be at fault."""


class UnfitValue(ExpressionError):
    """A value of the payload cannot stand where the catalog puts it."""


def _minor_units(amount: float | int | str, digits: int) -> int:
    try:
        # Fifteen digits are all that a double holds; the rest is noise from arithmetic.
        exact = Decimal(f"{amount:.15g}" if isinstance(amount, float) else amount).scaleb(digits)
        if exact == exact.to_integral_value() and abs(exact) < 10**15:
            return int(exact)
    except InvalidOperation:
        pass
    raise ValueError(f"{amount} {_INEXACT} with {digits} decimal places")


@cache
def environment() -> cel.Env:
    overloads = [
        cel.Overload(f"minor_units_{n}", _Type.INT, [amount, _Type.INT], impl=_minor_units)
        for n, amount in enumerate((_Type.DOUBLE, _Type.INT, _Type.STRING))
    ]
    return cel.NewEnv(
        variables=VARIABLES,
        functions=[cel.FunctionDecl("minor_units", overloads)],
        extensions=[
            ext_strings.ExtStrings(),
            ext_math.ExtMath(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_encoders.ExtEncoders(),
        ],
    )


def compile_errors(error: RuntimeError) -> list[str]:
    found = re.findall(r"ERROR: <input>:-?\d+:-?\d+: (.*)", str(error)) or [str(error)]
    return [message.removesuffix(" (in container '')") for message in found]


class Scope:
    """One effect's variables. `reveal` gives the text behind a `${...}` reference."""

    def __init__(self, values: dict[str, Any], shape: Shape, reveal: Callable[[str], str]) -> None:
        self.values = values
        self.shape = shape
        self.reveal = reveal
        self._activation: cel.Activation | None = None

    def plus(self, **more: Any) -> "Scope":
        return Scope(self.values | more, self.shape, self.reveal)

    def activation(self) -> cel.Activation:
        if self._activation is None:
            typed = {
                name: self.shape.typed(value) if name == "payload" else _for_cel(value)
                for name, value in self.values.items()
            }
            self._activation = environment().Activation(typed)
        return self._activation


class Expression:
    def __init__(self, source: str) -> None:
        self.source = source.strip()
        try:
            self._program = environment().compile(self.source)
        except RuntimeError as error:
            raise ValueError(f"In `{self.source}`: {compile_errors(error)[0]}.") from None
        self.path = self.source.split(".") if _FIELD_PATH.fullmatch(self.source) else None

    def value(self, scope: Scope) -> Any:
        """The result as JSON, with numbers in their shortest form."""
        if self.path:
            # A plain field bypasses CEL, whose doubles would drop digits.
            try:
                found: Any = scope.values
                for name in self.path:
                    found = found[name]
                return self._as_json(found)
            except (KeyError, TypeError):
                pass
        try:
            return self._as_json(self._plain(self._program.eval(scope.activation())), sort=True)
        except (RuntimeError, UnicodeError, OverflowError):
            raise ExpressionError(
                f"`{self.source}` gave no plain value. {OPTIONAL_ADVICE}"
            ) from None

    def _plain(self, result: Any) -> Any:
        """The library's own plain_value() is avoided: it crashes on an optional in a map."""
        value = result.value()
        if result.type() == _Type.ERROR:  # The library returns errors as values.
            cause = re.sub(r"^[A-Z_]+: ", "", str(value))[:200]
            error = UnfitValue if _INEXACT in cause else ExpressionError
            raise error(f"`{self.source}` failed: {cause}.")
        if isinstance(value, dict):
            return {_without_nul(name): self._plain(item) for name, item in value.items()}
        return list(map(self._plain, value)) if isinstance(value, list) else _without_nul(value)

    def holds(self, scope: Scope) -> bool:
        verdict = self.value(scope)
        if not isinstance(verdict, bool):
            raise ExpressionError(f"`{self.source}` gave neither true nor false.")
        return verdict

    def _as_json(self, value: Any, *, sort: bool = False) -> Any:
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float | Decimal) and math.isfinite(value):
            return shortest(value)
        if isinstance(value, list):
            return [self._as_json(item, sort=sort) for item in value]
        if isinstance(value, dict):
            # CEL's maps have no fixed order, and a repeat must render the same bytes.
            names = sorted(value, key=str) if sort else value
            return {str(name): self._as_json(value[name], sort=sort) for name in names}
        if isinstance(value, datetime):
            return value.isoformat()
        raise ExpressionError(f"`{self.source}` gave a value that JSON cannot hold.")


def _for_cel(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _for_cel(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_for_cel(item) for item in value]
    if isinstance(value, Decimal) or (isinstance(value, int) and not -(2**63) <= value < 2**63):
        return float(value)
    return value


def _without_nul(value: Any) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise UnfitValue("An expression gave text with a NUL in it.")
    return value
