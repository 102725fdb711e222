"""What every way of asking a source has in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import encode, loads
from oncebox._limits import storable
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.model.gate import Source
from oncebox_dispatcher.outbound.replies import MAX_STORED_BYTES, plain
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets


@dataclass(frozen=True, slots=True)
class NoAnswer:
    """The source did not say, which is not the same as saying no."""

    reason: str


class Asker(ABC):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        self._name = name
        self._source = source
        self._resources = resources

    async def ask(self, scopes: Sequence[Scope], secrets: Secrets) -> list[Any]:
        """For each scope, an answer or `NoAnswer`. Scrub an answer before it is stored."""
        try:
            answers = await self._ask_all(scopes, secrets)
        except Hold as hold:
            answers = [NoAnswer(str(hold))] * len(scopes)
        return [_storable(answer, secrets) for answer in answers]

    @abstractmethod
    async def _ask_all(self, scopes: Sequence[Scope], secrets: Secrets) -> list[Any]: ...


def _storable(answer: Any, secrets: Secrets) -> Any:
    if isinstance(answer, NoAnswer):
        return NoAnswer(secrets.scrub(answer.reason))
    encoded = encode(plain(answer, storable))
    if len(encoded) > MAX_STORED_BYTES:
        return NoAnswer("Its answer is larger than 64 KiB. Ask for less.")
    # The answer is read back from JSON, so that rules see it just as they will once it is stored.
    return loads(encoded)


class OneByOne(Asker):
    async def _ask_all(self, scopes: Sequence[Scope], secrets: Secrets) -> list[Any]:
        async def guarded(scope: Scope) -> Any:
            try:
                return await self._ask_one(scope, secrets)
            except (ExpressionError, Hold) as error:
                return NoAnswer(str(error))

        return await asyncio.gather(*map(guarded, scopes))

    @abstractmethod
    async def _ask_one(self, scope: Scope, secrets: Secrets) -> Any: ...
