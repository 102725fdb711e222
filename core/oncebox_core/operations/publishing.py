"""Publish a catalog as a new version."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox.errors import CatalogError
from oncebox_core.catalog import levels
from oncebox_core.catalog.loading import Catalog
from oncebox_core.store import catalogs
from oncebox_core.store.stats import dispatchers
from oncebox_core.store.stats.dispatchers import Presence


@dataclass(frozen=True, slots=True)
class Applied:
    version: int
    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_new(self) -> bool:
        return bool(self.added or self.changed or self.removed)


def apply(tx: Transaction, catalog: Catalog, actor: str) -> Applied:
    """Store the catalog as a new version, unless it says what the newest says."""
    newest, stored = catalogs.lock_newest(tx), catalogs.published(tx)
    live = {name: kind.definition for name, kind in stored.items() if not kind.removed}
    wanted = catalog.definitions
    applied = Applied(
        newest + 1,
        added=[name for name in wanted if name not in live],
        changed=[name for name in wanted if name in live and live[name] != dumps(wanted[name])],
        removed=[name for name in live if name not in wanted],
    )
    if not applied.is_new:
        return Applied(newest)
    catalogs.store_document(tx, applied.version, catalog.document, actor)
    for name in applied.added + applied.changed:
        is_rekeyed = name in stored and stored[name].one_per != wanted[name].get("one_per", [])
        if is_rekeyed and catalogs.lock_and_find_effects(tx, name):
            raise CatalogError(
                f"one_per of {name} cannot change, because the kind has effects: a repeat of one "
                "would get a new key and run again. Add a kind under a new name instead."
            )
        catalogs.store_kind(tx, name, applied.version, wanted[name])
    catalogs.mark_removed(tx, applied.removed)
    stored_now = {name: wanted[name] for name in applied.added + applied.changed}
    return replace(applied, warnings=list(_unreadable(dispatchers.live(tx), stored_now)))


def _unreadable(live: list[Presence], definitions: dict[str, dict[str, Any]]) -> Iterator[str]:
    older = [each for each in live if each.catalog_level < levels.LEVEL]
    for name, definition in definitions.items():
        for dispatcher in older:
            if keys := levels.keys_beyond(dispatcher.catalog_level, definition):
                yield (
                    f"The live dispatcher {dispatcher.name} is too old for {', '.join(keys)}, so it "
                    f"leaves {name} to newer ones. Upgrade it."
                )
                break
