"""Run CEL, also where its loops take more steps than the library allows in one evaluation."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cache, cached_property
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_encoders, ext_lists, ext_math, ext_optional, ext_strings

from oncebox_core.catalog.expressions import arithmetic
from oncebox_core.catalog.expressions.arithmetic import CEL_STRING
from oncebox_core.catalog.expressions.errors import ExpressionError, UnfitValue

OPTIONAL_ADVICE = "End an optional field with .orValue(...), as in payload.?note.orValue(null)."
_TOKEN = re.compile(rf"{CEL_STRING}|\.\s*(all|exists|exists_one|map|filter)\s*\(\s*(\w+)\s*,|[()]")
# The library ends an evaluation after 10,000 steps. This many parts hold at least a million.
_MOST_PARTS = 250
# It copies the list that `map` or `filter` builds at every step, so a long one takes gigabytes.
_BUILDING, _LONGEST_BUILT = ("map", "filter"), 500
# A part's results pass through Python, which these types do not survive, so they are split later.
_BEYOND_JSON, _LONGEST_TYPED = (
    re.compile(r"timestamp\(|duration\(|uint\(|\du\b|optional\.|[.[]\?"),
    2500,
)
_TOO_LONG = "takes more than a million steps, which is the limit. Bound its lists with maxItems."
_Type = cel.Type
_MAP = _Type.Map(_Type.STRING, _Type.DYN)
_LOOPED = (_Type.LIST, _Type.MAP)
VARIABLES = {
    "key": _Type.STRING,
    "event_key": _Type.STRING,
    "kind": _Type.STRING,
    "tenant": _Type.STRING,
    "connection": _MAP,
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
    "reference": _Type.STRING,
    "webhook": _MAP,
    "approver": _Type.STRING,
    "link": _Type.STRING,
}
_INEXACT = "cannot be written in minor units"


def _minor_units(amount: float | int | str, digits: int) -> int:
    try:
        # Past fifteen digits, a double has only noise from arithmetic. A large amount has none to spare.
        is_noisy = isinstance(amount, float) and abs(amount) < 1e10
        exact = Decimal(f"{amount:.15g}" if is_noisy else str(amount)).scaleb(digits)
        if exact == exact.to_integral_value() and abs(exact) < 10**15:
            return int(exact)
    except InvalidOperation:
        pass
    raise ValueError(f"{amount} {_INEXACT} with {digits} decimal places")


def loop_variables(source: str) -> set[str]:
    return {token[2] for token in _TOKEN.finditer(source) if token[2]}


def compile_errors(error: RuntimeError) -> list[str]:
    found = re.findall(r"ERROR: <input>:-?\d+:-?\d+: (.*)", str(error)) or [str(error)]
    return [message.removesuffix(" (in container '')") for message in found]


@cache
def environment(locals_: tuple[str, ...] | None = None) -> cel.Env:
    """With `locals_`, it is for a program that has been split, and has those loop variables."""
    overloads = [
        cel.Overload(f"minor_units_{n}", _Type.INT, [amount, _Type.INT], impl=_minor_units)
        for n, amount in enumerate((_Type.DOUBLE, _Type.INT, _Type.STRING))
    ]
    as_html = [cel.Overload("html_0", _Type.STRING, [_Type.STRING], impl=str)]
    functions = [cel.FunctionDecl("minor_units", overloads), cel.FunctionDecl("html", as_html)]
    functions, variables = [*functions, *arithmetic.functions()], VARIABLES
    if locals_ is not None:
        loops = [
            cel.Overload(f"_loop_{n}", _Type.DYN, [of, _Type.INT], is_member=True)
            for n, of in enumerate(_LOOPED)
        ]
        functions.append(cel.FunctionDecl("_loop", loops))
        variables = VARIABLES | dict.fromkeys(("_part", *locals_), _Type.DYN)
    extensions = [
        ext_strings.ExtStrings(),
        ext_math.ExtMath(),
        ext_lists.ExtLists(),
        ext_optional.ExtOptional(),
        ext_encoders.ExtEncoders(),
    ]
    return cel.NewEnv(variables=variables, functions=functions, extensions=extensions)


class _OutOfSteps(Exception):
    """The library ended an evaluation."""


class Program:
    """Raises `RuntimeError` if the source does not compile. Its errors leave the source out."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._compiled = environment().compile(source)
        self._builds_lists = any(token[1] in _BUILDING for token in _TOKEN.finditer(source))
        self._longest_whole = _LONGEST_TYPED if _BEYOND_JSON.search(source) else _LONGEST_BUILT

    def run(self, values: dict[str, Any]) -> Any:
        if not (self._builds_lists and _has_long_list(values, self._longest_whole)):
            with suppress(_OutOfSteps):
                return _evaluate(self._compiled, environment().Activation(values))
        return self._split.run(values, iter(range(_MOST_PARTS)))

    @cached_property
    def _split(self) -> "_Split":
        return _Split(self._source, ())


class _Split:
    """A program whose outermost loops are run from here, a part of their list at a time."""

    def __init__(self, source: str, locals_: tuple[str, ...], frame: str = "{}") -> None:
        self._environment = environment(locals_)
        self._loops: list[_Loop] = []
        kept, at, depth, opening = [], 0, 0, None
        for token in _TOKEN.finditer(source):
            if opening is None:
                opening, depth = token if token[1] else None, 1
                continue
            depth += 1 if token[1] else {"(": 1, ")": -1}.get(token[0], 0)
            if depth == 0:
                kept += [source[at : opening.start()], f"._loop({len(self._loops)})"]
                body = source[opening.end() : token.start()]
                self._loops.append(_Loop(opening[1], opening[2], body, locals_))
                at, opening = token.end(), None
        self._compiled = self._environment.compile(frame.format("".join(kept) + source[at:]))

    def run(self, values: dict[str, Any], parts_left: Iterator[int]) -> Any:
        def loop(items: Any, number: int) -> Any:
            return self._loops[number].run(list(items), values, parts_left)

        functions = [cel.Function("_loop", [of, _Type.INT], True, loop) for of in _LOOPED]
        try:
            return _evaluate(self._compiled, self._environment.Activation(values, functions))
        except (_OutOfSteps, ExpressionError) as error:
            if isinstance(error, _OutOfSteps) or next(parts_left, None) is None:
                raise ExpressionError(_TOO_LONG) from None
            raise


@dataclass(frozen=True)
class _Loop:
    macro: str
    variable: str
    body: str
    locals_: tuple[str, ...]

    def run(self, items: list[Any], values: dict[str, Any], parts_left: Iterator[int]) -> Any:
        results = self._results(items, values, parts_left)
        if self.macro in ("all", "exists"):
            return (all if self.macro == "all" else any)(results)
        listed = [item for result in results for item in result]
        return len(listed) == 1 if self.macro == "exists_one" else listed

    def _results(
        self, items: list[Any], values: dict[str, Any], parts_left: Iterator[int]
    ) -> Iterator[Any]:
        """Parts are halved until they fit. Where one item is too much, its own loops are split."""
        size = len(items) if self.macro in ("all", "exists") else min(len(items), _LONGEST_BUILT)
        while items:
            if next(parts_left, None) is None:
                raise ExpressionError(_TOO_LONG)
            given = values | {"_part": items[:size]}
            try:
                yield _evaluate(self._whole, environment(self.locals_).Activation(given))
            except _OutOfSteps:
                if size > 1:
                    size //= 2
                    continue
                yield self._split.run(given | {self.variable: items[0]}, parts_left)
            items = items[size:]

    @property
    def _frame(self) -> str:
        macro = "filter" if self.macro == "exists_one" else self.macro
        return f"_part.{macro}({self.variable}, {{}})"

    @cached_property
    def _whole(self) -> cel.Expression:
        return environment(self.locals_).compile(self._frame.format(self.body))

    @cached_property
    def _split(self) -> _Split:
        return _Split(self.body, (*self.locals_, self.variable), self._frame)


def _has_long_list(value: Any, longest: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return len(items) > longest or any(_has_long_list(item, longest) for item in items)


def _evaluate(compiled: cel.Expression, activation: cel.Activation) -> Any:
    try:
        return _plain(compiled.eval(activation))
    except (RuntimeError, UnicodeError, OverflowError) as error:
        if "Iteration budget" in str(error):
            raise _OutOfSteps from None
        raise ExpressionError(f"gave no plain value. {OPTIONAL_ADVICE}") from None


def _plain(result: Any) -> Any:
    """The library's own plain_value() is avoided: it crashes on an optional in a map."""
    value = result.value()
    if result.type() == _Type.ERROR:  # The library returns errors as values.
        cause = re.sub(r"^[A-Z_]+: (failed: )?", "", str(value))[:200]
        raise (UnfitValue if _INEXACT in cause else ExpressionError)(
            f"failed: {cause.rstrip('.')}."
        )
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value
