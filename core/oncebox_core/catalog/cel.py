"""Compile and run CEL, with exact numbers and bounded loops."""

import math
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cache, cached_property, partial
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_encoders, ext_lists, ext_math, ext_optional, ext_strings

from oncebox.shared.jsontext import fits_exactly, shortest
from oncebox.shared.schemas import Shape


class ExpressionError(Exception):
    """An expression has no value for this effect. The catalog may be at fault."""


class UnfitValue(ExpressionError):
    """A value of the payload cannot stand where the catalog puts it."""


class MaskedValue(ExpressionError):
    """The value depends on a mask that stands where a variable's value was."""


# Carry numbers into CEL and out again, though it has only doubles and 64-bit integers. A number that a double
# would round is called long. It goes in as an integer where it is one, and otherwise in a sealed wrapper,
# which an expression can pass on but not compute with.
Long = int | Decimal
EXACT_UP_TO = 2**53
SEAL = "oncebox_long_number"
_INT64 = range(-(2**63), 2**63)


def for_cel(value: Any, shape: Shape | None, stand_in: Callable[[Long], Any]) -> Any:
    """Convert JSON for CEL. A number becomes an int if its schema says so, or, with no schema, if it is one."""
    if isinstance(value, dict):
        return {
            name: for_cel(item, shape and (shape.fields.get(name) or shape.other_fields), stand_in)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [for_cel(item, shape and shape.items, stand_in) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    is_whole = "integer" in shape.types if shape else isinstance(value, int)
    # Past 2**53 a double may print as the right number and yet hold another, which int() would show.
    if not fits_exactly(value) or EXACT_UP_TO < abs(int(value)) < _INT64.stop:
        return stand_in(shortest(value))
    return int(value) if is_whole and int(value) in _INT64 else float(value)


def sealed(number: Long) -> Any:
    return number if isinstance(number, int) and number in _INT64 else {SEAL: str(number).encode()}


def unsealed(value: dict[Any, Any]) -> Any:
    """The number inside a wrapper, or None for any other map. JSON has no bytes, so cannot forge one."""
    digits = value.get(SEAL)
    return shortest(Decimal(digits.decode())) if isinstance(digits, bytes | bytearray) else None


def just_below(number: Long) -> float:
    return math.nextafter(float(number), -math.inf)


def just_above(number: Long) -> float:
    return math.nextafter(float(number), math.inf)


def shortened_by_format(value: Any) -> Iterator[str]:
    """What `%s` prints for each number in here that needs more than the six digits which it keeps."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from shortened_by_format(item)
    elif isinstance(value, float) and float(f"{value:g}") != value:
        yield f"{value:g}"


# Compute with decimals, as people do with money. CEL itself has only binary doubles. Each `+`, `-`, `*` and
# `/` in an expression becomes a call of one of the functions here.
CEL_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_ARITHMETIC_TOKEN = re.compile(
    rf"{CEL_STRING}|\d[\d.]*[eE][-+]\d+|\w+|[<>=!]=|&&|\|\||[.[]\?|\s+|.", re.DOTALL
)
_BETWEEN_SUMS = {",", "?", ":", "||", "&&", "==", "!=", "<", "<=", ">", ">=", "in"}
_LEVELS = (("+", "-"), ("*", "/", "%"))
_NAMES = {"+": "_add", "-": "_subtract", "*": "_multiply", "/": "_divide"}
_OF_NO_NUMBERS = re.compile(r"""\s*(["'[]|(timestamp|duration|string)\()""")


def with_decimals(source: str) -> str:
    return _group(iter(_ARITHMETIC_TOKEN.findall(source)))


def _group(tokens: Iterator[str]) -> str:
    """Rewrite the arithmetic up to the closing bracket. Each inner bracket counts as one token."""
    written = ""
    term: list[str] = []
    for token in tokens:
        if token in (")", "]", "}"):
            return written + _chain(term) + token
        if token in _BETWEEN_SUMS:
            written, term = f"{written}{_chain(term)}{token}", []
        else:
            term.append(token + _group(tokens) if token in ("(", "[", "[?", "{") else token)
    return written + _chain(term)


def _chain(tokens: list[str], level: int = 0) -> str:
    if level == len(_LEVELS):
        return "".join(tokens)
    parts: list[list[str]] = [[]]
    signs = []
    for token in tokens:
        # A minus that follows no value belongs to the number after it.
        before = "".join(parts[-1]).strip()[-1:]
        if token in _LEVELS[level] and before and before not in "+-*/%":
            signs.append(token)
            parts.append([])
        else:
            parts[-1].append(token)
    written, *rest = operands = [_chain(each, level + 1) for each in parts]
    is_numeric = not any(map(_OF_NO_NUMBERS.match, operands))
    for sign, operand in zip(signs, rest, strict=True):
        is_rewritten = is_numeric and sign in _NAMES
        written = (
            f" {_NAMES[sign]}({written},{operand}) " if is_rewritten else written + sign + operand
        )
    return written


def _exactly(operation: Callable[[Any, Any], Any], left: float, right: float) -> float:
    return float(operation(Decimal(repr(left)), Decimal(repr(right))))


def _whole_quotient(left: int, right: int) -> int:
    return int(Decimal(left) / Decimal(right))


def _decimal_functions() -> Iterator[cel.FunctionDecl]:
    """Whole numbers, text and lists come out as in CEL, since a field's type is not known beforehand."""
    operations = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
    for sign, operation in operations.items():
        ways: list[tuple[cel.Type, Callable[..., Any]]] = [
            (cel.Type.DOUBLE, partial(_exactly, operation)),
            (cel.Type.INT, _whole_quotient if sign == "/" else operation),
        ]
        ways += [(cel.Type.STRING, operation), (cel.Type.LIST, operation)] if sign == "+" else []
        overloads = [
            cel.Overload(f"{_NAMES[sign]}_{place}", of, [of, of], impl=way)
            for place, (of, way) in enumerate(ways)
        ]
        yield cel.FunctionDecl(_NAMES[sign], overloads)


OPTIONAL_ADVICE = "End an optional field with .orValue(...), as in payload.?note.orValue(null)."
_TOKEN = re.compile(rf"{CEL_STRING}|\.\s*(all|exists|exists_one|map|filter)\s*\(\s*(\w+)\s*,|[()]")
# The library ends an evaluation after 10,000 steps. This many parts hold at least a million.
_MOST_PARTS = 250
# It copies the list that `map` or `filter` builds at every step, so a long one takes gigabytes.
_BUILDING, _LONGEST_BUILT = ("map", "filter"), 500
# A split loop's results pass through Python, which loses these types. So only longer lists are split.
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
    "tool": _MAP,
    "caller": _Type.STRING,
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
    """The CEL environment. `locals_` are the loop variables of a program whose loops are run in parts."""
    overloads = [
        cel.Overload(f"minor_units_{n}", _Type.INT, [amount, _Type.INT], impl=_minor_units)
        for n, amount in enumerate((_Type.DOUBLE, _Type.INT, _Type.STRING))
    ]
    as_html = [cel.Overload("html_0", _Type.STRING, [_Type.STRING], impl=str)]
    functions = [cel.FunctionDecl("minor_units", overloads), cel.FunctionDecl("html", as_html)]
    functions, variables = [*functions, *_decimal_functions()], VARIABLES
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
