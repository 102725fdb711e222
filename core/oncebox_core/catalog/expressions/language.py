"""A catalog's CEL expressions. Each gives an exact value, or none."""

import math
import re
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

from oncebox._jsontext import shortest
from oncebox_core.catalog.expressions import numbers
from oncebox_core.catalog.expressions.arithmetic import CEL_STRING, with_decimals
from oncebox_core.catalog.expressions.engine import (
    VARIABLES,
    Program,
    compile_errors,
    loop_variables,
)
from oncebox_core.catalog.expressions.errors import ExpressionError, MaskedValue, UnfitValue
from oncebox_core.catalog.expressions.scope import Scope

_FIELD_PATH = re.compile(
    r"(?:payload|key|event_key|kind|provider_key|reply|results?|answer|webhook|tenant|connection)(?:\.[A-Za-z_]\w*)*"
)
# Catalogs that are older than these variables may use their names in loops.
_COMMON_WORDS = frozenset({"tenant", "connection", "reference", "webhook", "approver", "link"})
_OPTIONAL = re.compile(r"[.[]\?|\bhas\(")
_WORD = re.compile(rf"{CEL_STRING}|(?<![\w.?])([a-z_]+)\b")
_ACCOUNTS_FIELD = re.compile(r"""(?<![\w.])connection\b(?:\.\??(\w+)|\[\??["'](\w+)["']\])?""")
_FACTS_USE = re.compile(rf"{CEL_STRING}|(?<![\w.])facts\b((?:\.\??\w+\b(?!\s*\())*)")
_ROUNDS = (
    "would round a number that has more digits than a double holds. "
    "Pass that number on as it is, or give it fewer digits."
)


class _Rounded(ExpressionError):
    """`estimate` is what the expression gives on doubles."""

    estimate: Any = None


class Expression:
    def __init__(self, source: str) -> None:
        self.source = source.strip()
        try:
            self._program = Program(self.source)
        except RuntimeError as error:
            raise ValueError(f"In `{self.source}`: {compile_errors(error)[0]}.") from None
        self._in_decimals = None
        if (rewritten := with_decimals(self.source)) != self.source:
            with suppress(RuntimeError):  # Its operands are known to be moments, or the like.
                self._in_decimals = Program(rewritten)
        self.is_html = bool(re.fullmatch(r"html\((?:[^()]|\([^()]*\))*\)", self.source))
        self.path = self.source.split(".") if _FIELD_PATH.fullmatch(self.source) else None
        self.is_optional = bool(_OPTIONAL.search(self.source))
        self._variables = VARIABLES.keys() & re.findall(r"\w+", self.source)
        self.roots = (VARIABLES.keys() & _WORD.findall(self.source)) - (
            _COMMON_WORDS & loop_variables(self.source)
        )
        # It reads only the tenant and its connection, so nothing that an agent says bears on it.
        self.is_of_account = bool(self.roots) and self.roots <= {"tenant", "connection"}

    @property
    def connection_fields(self) -> set[str]:
        """The fields of `connection` that it reads. An empty name stands for all of them."""
        found = _ACCOUNTS_FIELD.findall(self.source) if "connection" in self.roots else []
        return {dotted or quoted for dotted, quoted in found}

    @cached_property
    def fact_paths(self) -> set[tuple[str, ...]]:
        """The parts of `facts` that it reads. An empty path stands for all of them."""
        uses = (use[1] for use in _FACTS_USE.finditer(self.source) if use[1] is not None)
        return {tuple(re.findall(r"\w+", use)) for use in uses}

    def value(self, scope: Scope, *, needed: bool = False) -> Any:
        """The result as JSON, with numbers in their shortest form. `needed` says that null won't do."""
        try:
            value = self._unmasked(scope, needed)
        except ExpressionError as error:
            error.args = (f"`{self.source}` {error}",)
            raise
        if value is None and needed:
            raise ExpressionError(f"`{self.source}` is null, where a value is needed.")
        return value

    def holds(self, scope: Scope) -> bool:
        verdict = self.value(scope, needed=True)
        if not isinstance(verdict, bool):
            raise ExpressionError(f"`{self.source}` gave neither true nor false.")
        return verdict

    def estimate(self, scope: Scope) -> Any:
        """As `value`, for a number that is never sent, and so may be rounded."""
        try:
            return self.value(scope, needed=True)
        except _Rounded as error:
            if error.estimate is None:
                raise
            return error.estimate

    def _unmasked(self, scope: Scope, needed: bool) -> Any:
        value = self._null_or_absent(scope, needed)
        if scope.masks:
            with suppress(ExpressionError):
                if value == self._null_or_absent(scope.with_masks_altered(), needed):
                    return value
            raise MaskedValue(mask_advice(scope.masks))
        return value

    def _null_or_absent(self, scope: Scope, needed: bool) -> Any:
        """Where an optional field is null, and null cannot be used, the field counts as absent."""
        try:
            value = self._exact(scope)
        except ExpressionError:
            if self.is_optional:
                with suppress(ExpressionError):
                    return self._exact(scope.without_nulls())
            raise
        if value is None and needed and self.is_optional:
            return self._exact(scope.without_nulls())
        return value

    def _exact(self, scope: Scope) -> Any:
        values = scope.values
        if self.path:
            # A plain field bypasses CEL, which is quicker and keeps the order of its keys.
            with suppress(KeyError, TypeError):
                found: Any = values
                for name in self.path:
                    found = found[name]
                return _as_json(found)
        typed = {name: scope.typed(name) for name in self._variables & values.keys()}
        long = {number for _, found in typed.values() for number in found}
        try:
            result = self._run(scope, {name: value for name, (value, _) in typed.items()})
            if long and self._is_marred(result, long):
                raise _Rounded(_ROUNDS)
            return _as_json(result, sort=True)
        except ExpressionError:
            if not long:
                raise
        # As doubles, two of the numbers may be impossible to tell apart.
        if len(set(map(float, long))) < len(long):
            raise _Rounded(_ROUNDS)
        return self._on_doubles(scope, list(typed))

    def _computed(self, scope: Scope, values: dict[str, Any]) -> Any:
        if self._in_decimals and not scope.values.get("in_doubles"):
            with suppress(ExpressionError):  # CEL's own operators then say what is wrong.
                return self._in_decimals.run(values)
        return self._program.run(values)

    def _run(self, scope: Scope, values: dict[str, Any]) -> Any:
        result = self._computed(scope, values)
        if "%s" in self.source and isinstance(result, str):
            for printed in numbers.shortened_by_format(values):
                if re.search(rf"(?<![0-9.]){re.escape(printed)}(?![0-9])", result):
                    raise _Rounded(
                        "prints a number with %s, which keeps only six digits. "
                        "Use %.2f, or give the number a {{ }} of its own."
                    )
        return result

    def _is_marred(self, result: Any, long: set[numbers.Long]) -> bool:
        """Whether a long number has been through a double on its way here, or its seal was printed."""
        if isinstance(result, dict | list):
            items = result.values() if isinstance(result, dict) else result
            return any(self._is_marred(item, long) for item in items)
        if isinstance(result, str):
            return numbers.SEAL in result
        is_large = isinstance(result, int | float) and abs(result) >= numbers.EXACT_UP_TO
        return is_large and (
            isinstance(result, float) or ("double(" in self.source and result not in long)
        )

    def _on_doubles(self, scope: Scope, names: list[str]) -> Any:
        """The result counts if rounding down and rounding up agree, as in most comparisons."""
        low, high = (
            _as_json(self._run(scope, {n: scope.typed_with(n, way) for n in names}), sort=True)
            for way in (numbers.just_below, numbers.just_above)
        )
        if low != high:
            error = _Rounded(_ROUNDS)
            error.estimate = high
            raise error
        return low


def mask_advice(masks: frozenset[str]) -> str:
    names = ", ".join(sorted(mask.removeprefix("${").removesuffix("}") for mask in masks))
    return (
        f"uses a value that held {', '.join(sorted(masks))}. A secret cannot be stored, so that is "
        f"masked. If it is no secret, list it in the catalog as `plain: [{names}]`."
    )


def _as_json(value: Any, *, sort: bool = False) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise UnfitValue("gave text with a NUL in it.")
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return shortest(value)
    if isinstance(value, list):
        return [_as_json(item, sort=sort) for item in value]
    if isinstance(value, dict):
        if (number := numbers.unsealed(value)) is not None:
            return number
        # CEL's maps have no fixed order, and a repeat must render the same bytes.
        names = sorted(value, key=str) if sort else value
        return {_as_json(str(n)): _as_json(value[n], sort=sort) for n in names}
    if isinstance(value, datetime):
        return value.isoformat()
    raise ExpressionError("gave a value that JSON cannot hold.")
