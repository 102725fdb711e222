"""The kinds' stored definitions, each with its sender."""

from dataclasses import dataclass

from pydantic import ValidationError

from oncebox._postgres.transactions import Transaction
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_core.store import catalogs
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.senders import make_sender
from oncebox_dispatcher.senders.base import Sender
from oncebox_dispatcher.sources import make_asker
from oncebox_dispatcher.sources.base import Asker


@dataclass(frozen=True, slots=True)
class Definition:
    """One version of a kind, with what sends it and what asks its sources."""

    name: str
    version: int
    kind: StoredKind
    sender: Sender
    askers: dict[str, Asker]
    lookup: Asker | None

    @property
    def calls_out(self) -> bool:
        """Whether its facts take a call for each effect."""
        return any(source.sql is None for source in self.kind.facts.values())


class Definitions:
    """A stored version never changes, so it is read once."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._known: dict[tuple[str, int], Definition] = {}

    async def warm_up(self, name: str) -> None:
        for (kind, _), definition in list(self._known.items()):
            if kind == name:
                await definition.sender.warm_up()

    def get(self, tx: Transaction, name: str, version: int) -> Definition:
        if (name, version) not in self._known:
            try:
                kind = catalogs.stored_kind(tx, name, version)
            except ValidationError:
                raise Hold(
                    f"Version {version} of {name} needs a newer Oncebox. Upgrade the dispatchers."
                ) from None
            sender = make_sender(name, kind, self._resources)
            askers = {
                fact: make_asker(name, each, self._resources) for fact, each in kind.facts.items()
            }
            lookup = make_asker(name, kind.lookup, self._resources) if kind.lookup else None
            self._known[name, version] = Definition(name, version, kind, sender, askers, lookup)
        return self._known[name, version]
