"""Compute with decimals, as people do with money. CEL itself has only binary doubles.

Each `+`, `-`, `*` and `/` in an expression becomes a call of one of the functions here.
"""

import operator
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

from cel_expr_python import cel

CEL_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_TOKEN = re.compile(
    rf"{CEL_STRING}|\d[\d.]*[eE][-+]\d+|\w+|[<>=!]=|&&|\|\||[.[]\?|\s+|.", re.DOTALL
)
_BETWEEN_SUMS = {",", "?", ":", "||", "&&", "==", "!=", "<", "<=", ">", ">=", "in"}
_LEVELS = (("+", "-"), ("*", "/", "%"))
_NAMES = {"+": "_add", "-": "_subtract", "*": "_multiply", "/": "_divide"}
_OF_NO_NUMBERS = re.compile(r"""\s*(["'[]|(timestamp|duration|string)\()""")


def with_decimals(source: str) -> str:
    return _group(iter(_TOKEN.findall(source)))


def _group(tokens: Iterator[str]) -> str:
    """Rewrites up to the closing bracket. What stands in inner brackets is one token to it."""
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


def functions() -> Iterator[cel.FunctionDecl]:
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
