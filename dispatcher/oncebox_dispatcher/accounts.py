"""A tenant's account at a provider, as its connection gave it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from oncebox._jsontext import as_text
from oncebox_core.catalog.model.gate import Connection


@dataclass(frozen=True, eq=False)
class Account:
    name: str
    connection: Connection = field(repr=False)
    fields: dict[str, Any] = field(repr=False)

    @cached_property
    def digest(self) -> str:
        """It changes when the account does, and not when only a secret is rotated."""
        named = {n: value for n, value in self.fields.items() if n not in self.connection.secret}
        text = json.dumps([self.name, named], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @cached_property
    def secrets(self) -> list[str]:
        return list(texts_in([self.fields[name] for name in self.connection.secret]))


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif value is not None:
        yield as_text(value)
