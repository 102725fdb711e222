"""Turn a function's validated values into JSON, from which a dispatcher can make them again."""

import dataclasses
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import product
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from oncebox._jsontext import dumps

_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)


def dumped(result: Any) -> Any:
    """A function's result, as JSON from which its declared type can be made again."""
    return _as_json(_ANYTHING.dump_python(result))


def writings(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The ways to write them, best first. A model's unset field stays unset, as a patch needs."""
    for is_sparse, by_alias in product((True, False), repeat=2):
        written = _ANYTHING.dump_python(
            values, by_alias=by_alias, exclude_unset=is_sparse, round_trip=True
        )
        yield {name: _as_json(value) for name, value in written.items()}


def essence(value: Any) -> Any:
    """What must be equal for a body to have got the value that its caller gave."""
    if isinstance(value, BaseModel):
        return type(value), essence(dict(value))
    if dataclasses.is_dataclass(value):
        return type(value), [
            essence(getattr(value, each.name)) for each in dataclasses.fields(value)
        ]
    if isinstance(value, Mapping):
        return {name: essence(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(essence, value))
    return Decimal(repr(value)) if isinstance(value, float) else value


def has_varying_default(core_schema: Any) -> bool:
    if isinstance(core_schema, list):
        return any(map(has_varying_default, core_schema))
    if not isinstance(core_schema, dict):
        return False
    make = core_schema.get("default_factory")
    if callable(make) and not core_schema.get("default_factory_takes_data"):
        return bool(essence(make()) != essence(make()))
    return any(map(has_varying_default, core_schema.values()))


def _as_json(value: Any) -> Any:
    """A Decimal stays a number, so that rules can compare it and 5.0 repeats 5.00."""
    if isinstance(value, dict):
        names = to_jsonable_python(dict.fromkeys(value))
        return dict(zip(names, map(_as_json, value.values()), strict=True))
    if isinstance(value, set | frozenset):  # Its order would differ in each process.
        return sorted(map(_as_json, value), key=dumps)
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value if isinstance(value, Decimal | float) else to_jsonable_python(value)
