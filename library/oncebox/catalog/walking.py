"""Find the templates and expressions in a part of a catalog."""

from collections.abc import Iterator
from typing import Any

from oncebox.catalog.expressions import Expression
from oncebox.catalog.problems import Place
from oncebox.catalog.sections import Section
from oncebox.catalog.templates import Template


def walk(value: Any, place: Place = ()) -> Iterator[tuple[Place, Template | Expression]]:
    if isinstance(value, Template | Expression):
        yield place, value
    elif isinstance(value, Section):
        for name, field in type(value).model_fields.items():
            yield from walk(getattr(value, name), (*place, field.alias or name))
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*place, step))
