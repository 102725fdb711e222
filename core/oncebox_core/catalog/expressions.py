"""The `{{ }}` and `${ }` in a catalog's values."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

from msgspec import Struct

from oncebox.shared.jsontext import as_text, encode, loads_exact, shortest
from oncebox.shared.schemas import Shape
from oncebox_core.catalog import cel
from oncebox_core.catalog.cel import CEL_STRING, ExpressionError, Long, compile_errors
from oncebox_core.catalog.document import Misplaced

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
                return cel.sealed(number)

            self._typed[name] = self.typed_with(name, seal), long
        return self._typed[name]

    def typed_with(self, name: str, stand_in: Callable[[Long], Any]) -> Any:
        shape = self.shape if name == "payload" else None
        return cel.for_cel(self.values[name], shape, stand_in)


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


_FIELD_PATH = re.compile(
    r"(?:payload|key|event_key|kind|provider_key|reply|results?|answer|webhook|tenant|connection)(?:\.[A-Za-z_]\w*)*"
)
# A catalog may also use these variables' names for its loop variables.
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
            self._program = cel.Program(self.source)
        except RuntimeError as error:
            raise ValueError(f"In `{self.source}`: {compile_errors(error)[0]}.") from None
        self._in_decimals = None
        if (rewritten := cel.with_decimals(self.source)) != self.source:
            with suppress(RuntimeError):  # Its operands are known to be moments, or the like.
                self._in_decimals = cel.Program(rewritten)
        self.is_html = bool(re.fullmatch(r"html\((?:[^()]|\([^()]*\))*\)", self.source))
        self.path = self.source.split(".") if _FIELD_PATH.fullmatch(self.source) else None
        self.is_optional = bool(_OPTIONAL.search(self.source))
        self._variables = cel.VARIABLES.keys() & re.findall(r"\w+", self.source)
        self.roots = (cel.VARIABLES.keys() & _WORD.findall(self.source)) - (
            _COMMON_WORDS & cel.loop_variables(self.source)
        )
        # Such an expression reads only the tenant and its connection, so an agent cannot influence it.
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
            raise cel.MaskedValue(mask_advice(scope.masks))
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
            if long and self._lost_digits(result, long):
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
            for printed in cel.shortened_by_format(values):
                if re.search(rf"(?<![0-9.]){re.escape(printed)}(?![0-9])", result):
                    raise _Rounded(
                        "prints a number with %s, which keeps only six digits. "
                        "Use %.2f, or give the number a {{ }} of its own."
                    )
        return result

    def _lost_digits(self, result: Any, long: set[cel.Long]) -> bool:
        """Whether the result holds a long number that was rounded, or the text of its wrapper."""
        if isinstance(result, dict | list):
            items = result.values() if isinstance(result, dict) else result
            return any(self._lost_digits(item, long) for item in items)
        if isinstance(result, str):
            return cel.SEAL in result
        is_large = isinstance(result, int | float) and abs(result) >= cel.EXACT_UP_TO
        return is_large and (
            isinstance(result, float) or ("double(" in self.source and result not in long)
        )

    def _on_doubles(self, scope: Scope, names: list[str]) -> Any:
        """Evaluate with long numbers rounded down and then up. If both agree, the rounding did not matter."""
        low, high = (
            _as_json(self._run(scope, {n: scope.typed_with(n, way) for n in names}), sort=True)
            for way in (cel.just_below, cel.just_above)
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
        raise cel.UnfitValue("gave text with a NUL in it.")
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return shortest(value)
    if isinstance(value, list):
        return [_as_json(item, sort=sort) for item in value]
    if isinstance(value, dict):
        if (number := cel.unsealed(value)) is not None:
            return number
        # CEL's maps have no fixed order, and a repeat must render the same bytes.
        names = sorted(value, key=str) if sort else value
        return {_as_json(str(n)): _as_json(value[n], sort=sort) for n in names}
    if isinstance(value, datetime):
        return value.isoformat()
    raise ExpressionError("gave a value that JSON cannot hold.")


# Catalog values with `{{ expression }}` and `${VARIABLE}` in them. A template is split once, when the catalog
# is read. What an expression or a variable gives is never read again, so a payload cannot name a secret.
_OPENING = re.compile(r"\$\$\{|\$\{|\{\{")
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*|file:[^{}]+)\}", re.ASCII)
_BRACE = re.compile(rf"{CEL_STRING}|[{{}}]")


class Reference(Struct, frozen=True):
    """`${NAME}` or `${file:PATH}`."""

    name: str


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        self.parts = list(_split(source))
        self.expressions = [part for part in self.parts if isinstance(part, Expression)]
        self.given = [each for each in self.expressions if not each.is_of_account]
        self.references = [part for part in self.parts if isinstance(part, Reference)]
        self.only = self.expressions[0] if self.expressions and len(self.parts) == 1 else None

    def value(self, scope: Scope) -> Any:
        """A template that is one expression gives that expression's value. Any other gives text."""
        return self.only.value(scope) if self.only else self.text(scope)

    def is_left_out(self, scope: Scope) -> bool:
        """Whether it is one optional field with no value, as in `payload.?note.orValue(null)`."""
        only = self.only
        return bool(only and only.is_optional and only.value(scope.without_nulls()) is None)

    def text(self, scope: Scope, escape: Callable[[str], str] = str) -> str:
        """`escape` applies to what expressions give, and to nothing else."""
        return "".join(_escaped(text, by, escape) for text, by in self.pieces(scope))

    def pieces(self, scope: Scope) -> Iterator[tuple[str, Expression | None]]:
        """Each piece of text, and the expression that gave it, if one did."""
        for part in self.parts:
            if isinstance(part, str):
                yield part, None
            elif isinstance(part, Reference):
                yield scope.reveal(part.name), None
            else:
                yield as_text(part.value(scope, needed=True)), part


def _escaped(text: str, by: Expression | None, escape: Callable[[str], str]) -> str:
    try:
        return escape(text) if by else text
    except cel.UnfitValue as error:
        if by and by.is_of_account:  # The payload is not at fault, so the effect must only wait.
            raise ExpressionError(f"`{by.source}` cannot be used. {error}") from None
        raise


def _split(source: str) -> Iterator[str | Reference | Expression]:
    at = 0
    while opening := _OPENING.search(source, at):
        start = opening.start()
        if source.startswith("${{", start):  # This is a price, not a reference to a variable.
            yield source[at : start + 1]
            at = start + 1
            continue
        if start > at:
            yield source[at:start]
        if opening.group() == "$${":
            yield "${"
            at = opening.end()
        elif opening.group() == "{{":
            at = _closing(source, opening.end()) + 2
            yield Expression(source[opening.end() : at - 2])
        elif reference := _REFERENCE.match(source, start):
            yield Reference(reference.group(1))
            at = reference.end()
        else:
            raise ValueError("Write ${NAME} or ${file:PATH}, or $${ for those two characters.")
    if at < len(source):
        yield source[at:]


def _closing(source: str, start: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(source, start):
        if depth == 0 and source.startswith("}}", brace.start()):
            return brace.start()
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
    raise ValueError("This {{ has no matching }}.")


def compile_tree(value: Any) -> Any:
    """The same JSON, with a `Template` in place of each string."""
    if isinstance(value, str):
        return Template(value)
    if not isinstance(value, dict | list):
        return value
    compiled = {}
    for place, item in value.items() if isinstance(value, dict) else enumerate(value):
        try:
            if isinstance(place, str) and _OPENING.search(place):
                raise ValueError("A name cannot be a template; only values can.")
            compiled[place] = compile_tree(item)
        except ValueError as error:
            raise Misplaced.under(place, error) from None
    return compiled if isinstance(value, dict) else list(compiled.values())


def render(tree: Any, scope: Scope) -> Any:
    if isinstance(tree, Template):
        return tree.value(scope)
    if isinstance(tree, dict):
        return {name: render(item, scope) for name, item in tree.items()}
    if isinstance(tree, list):
        return [render(item, scope) for item in tree]
    return tree
