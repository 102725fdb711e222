"""Check an expression against a kind's schema, before any effect meets it."""

import re
from collections.abc import Iterator

from cel_expr_python import cel

from oncebox._shapes import Shape
from oncebox.errors import suggest
from oncebox_core.catalog.expressions.arithmetic import CEL_STRING
from oncebox_core.catalog.expressions.engine import (
    OPTIONAL_ADVICE,
    compile_errors,
    environment,
)
from oncebox_core.catalog.expressions.language import Expression

# A string (to pass over), or a variable with its fields. A name before "(" is a method.
_USE = re.compile(
    rf"{CEL_STRING}|(?P<has>\bhas\(\s*)?(?<![\w.])(?P<root>[a-z_]+)\b"
    rf"(?P<fields>(?:\.\??[A-Za-z_]\w*\b(?!\s*\()|\[{CEL_STRING}\])*)"
)
_FIELD = re.compile(rf"\.\??(\w+)|\[({CEL_STRING})\]")
_UNORDERED = re.compile(r"\.(filter|map)\((?!(\w+), *\2\)\.sort\()")
_CONVERSIONS = {"integer": "int", "number": "double", "string": "string", "boolean": "bool"}
# These work when they run, since a field's value is dynamic then.
_HARMLESS = re.compile(
    r"'(_[<>]=?_|_[!=]=_|@in)' applied to '\((int|double), (list\()?(int|double)\)+'"
    r"|'_[!=]=_' applied to '\(\w+, null"
)


def expression_faults(
    expression: Expression, shapes: dict[str, Shape], available: frozenset[str], *, condition: bool
) -> Iterator[str]:
    """`shapes` describes the variables whose fields are known."""
    faults = [
        f"{name} is not known at this point. {suggest('', sorted(available))}"
        for name in sorted(expression.roots - available)
    ]

    def with_type(use: re.Match[str]) -> str:
        """Wrap a field in the conversion to its own type, which shows that type to the checker."""
        shape = shapes.get(use["root"])
        if shape is None:
            return use[0]
        for dotted, quoted in _FIELD.findall(use["fields"]):
            name = dotted or quoted[1:-1]
            if name not in shape.fields and shape.names_every_field:
                faults.append(f"{use['root']} has no field {name}. {suggest(name, shape.fields)}")
            shape = shape.fields.get(name) or shape.other_fields
        types = list(shape.types - {"null"})
        if types == ["object"] and _UNORDERED.match(use.string, use.end()):
            faults.append(
                "A map's keys come in no fixed order, and a repeat must send the same bytes. "
                "Start with .map(k, k).sort()."
            )
        if use["has"] or "?" in use["fields"] or len(types) != 1 or types[0] not in _CONVERSIONS:
            return use[0]
        return f"{_CONVERSIONS[types[0]]}({use[0]})"

    typed = _USE.sub(with_type, expression.source)
    try:
        gives = environment().compile(typed).return_type()
        if "optional" in gives.name():
            faults.append(OPTIONAL_ADVICE)
        elif condition and gives not in (cel.Type.BOOL, cel.Type.DYN):
            faults.append(f"This must give true or false, not {gives.name().lower()}.")
    except RuntimeError as error:
        faults += [_with_advice(e) for e in compile_errors(error) if not _HARMLESS.search(e)][:1]
    for fault in faults:
        yield f"In `{expression.source}`: {fault}"


def _with_advice(error: str) -> str:
    if re.search(r"\((int, double|double, int)\)", error):
        return f"{error}. Convert the int with double(x), or write 2.0 for 2."
    if re.search(r"'_\+_' applied to '\((string, \w+|\w+, string)\)", error):
        return f"{error}. Convert the other value with string(x)."
    return f"{error}."
