"""A tenant's account at a provider, as its connection gave it."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from oncebox._jsontext import as_text
from oncebox_core.catalog.model.gate import Connection

_SETTING = re.compile(r"true|false|[0-9.]{1,5}")
_OF_THE_PROVIDER = re.compile(
    r"(url|uri|host|endpoint|base|region|version|port|tenant)$", re.IGNORECASE
)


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

    @cached_property
    def hidden(self) -> list[str]:
        """Every text is a secret, unless the connection lists its field as plain."""
        others = [value for name, value in self.fields.items() if name not in self.connection.plain]
        return self.secrets + [text for text in texts_in(others) if not _SETTING.fullmatch(text)]

    @cached_property
    def is_named(self) -> bool:
        """Whether a field that is no secret says which account this is. A shared address does not."""
        return any(
            name not in self.connection.secret and not _OF_THE_PROVIDER.search(name)
            for name in self.fields
        )


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif value is not None:
        yield as_text(value)
