"""Find the templates and expressions in a part of a catalog."""

from collections.abc import Iterator
from typing import Any

from oncebox_core.catalog.expressions.language import Expression
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.sections import Section
from oncebox_core.catalog.problems import Place


def walk(value: Any) -> Iterator[tuple[Place, Template | Expression]]:
    return ((at, leaf) for at, leaf in leaves(value) if isinstance(leaf, Template | Expression))


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Every value that is no section, mapping or list."""
    if isinstance(value, Section):
        for name, field in type(value).model_fields.items():
            yield from leaves(getattr(value, name), (*place, field.alias or name))
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*place, step))
    else:
        yield place, value
