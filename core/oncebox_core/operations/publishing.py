"""Publish a catalog as a new version."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from oncebox._jsontext import differing, dumps, loads
from oncebox._postgres.transactions import Transaction
from oncebox.errors import CatalogError
from oncebox_core.catalog import levels
from oncebox_core.catalog.definitions import webhook_definitions
from oncebox_core.catalog.loading import Catalog
from oncebox_core.catalog.model.gate import Similar
from oncebox_core.store import catalogs, mcp_servers
from oncebox_core.store.catalogs import Published
from oncebox_core.store.effects import provider_reports, terms, twins
from oncebox_core.store.stats import dispatchers
from oncebox_core.store.stats.dispatchers import Presence

# Without one of these, an effect would go out that was stopped before, or under another key.
_GUARDS = """facts checks policy budgets similar after subject notify limits lookup undo expires_after
    accepted keep_for namespace per_tenant connection""".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class Applied:
    version: int
    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    servers: list[str] = field(default_factory=list)  # These MCP servers are new, changed or gone.
    webhooks: list[str] = field(default_factory=list)  # So are these webhooks.

    @property
    def is_new(self) -> bool:
        return bool(self.added or self.changed or self.removed or self.servers or self.webhooks)


def apply(tx: Transaction, catalog: Catalog, actor: str, *, may_loosen: bool = False) -> Applied:
    """Store the catalog as a new version, unless it says what the newest says."""
    newest, stored = catalogs.lock_newest(tx), catalogs.published(tx)
    if catalog.is_python and not may_loosen:
        _require_gates_kept(stored, catalog.definitions)
    live = {name: kind.definition for name, kind in stored.items() if not kind.removed}
    wanted = catalog.definitions
    servers = mcp_servers.read_all(tx)
    applied = Applied(
        newest + 1,
        added=[name for name in wanted if name not in live],
        changed=[name for name in wanted if name in live and live[name] != dumps(wanted[name])],
        removed=[name for name in live if name not in wanted],
        servers=sorted(differing(servers, catalog.servers)),
        webhooks=sorted(
            differing(
                webhook_definitions(catalogs.newest_document(tx)),
                webhook_definitions(catalog.document),
            )
        ),
    )
    if not applied.is_new:
        return Applied(newest)
    catalogs.store_document(tx, applied.version, catalog.document, actor)
    for name in applied.added + applied.changed:
        if name in stored:
            _require_keys_kept(tx, stored[name], wanted[name])
        catalogs.store_kind(tx, name, applied.version, wanted[name])
        _take_in_older_effects(tx, name, loads(live.get(name, "{}")), wanted[name])
    terms.choose_fields(tx)
    mcp_servers.replace_all(tx, catalog.servers)
    catalogs.mark_removed(tx, applied.removed)
    stored_now = {name: wanted[name] for name in applied.added + applied.changed}
    return replace(applied, warnings=list(_unreadable(dispatchers.live(tx), stored_now)))


def _take_in_older_effects(
    tx: Transaction, name: str, was: dict[str, Any], wanted: dict[str, Any]
) -> None:
    if (similar := wanted.get("similar")) and similar != was.get("similar"):
        twins.index(tx, name, Similar.model_validate(similar))
    if wanted.get("accepted") is not None and was.get("accepted") is None:
        provider_reports.add_keys_of_unsettled(tx, name)


def _require_keys_kept(tx: Transaction, stored: Published, wanted: dict[str, Any]) -> None:
    for key, default in (("one_per", []), ("per_tenant", False)):
        is_rekeyed = getattr(stored, key) != wanted.get(key, default)
        if is_rekeyed and catalogs.lock_and_find_effects(tx, stored.name):
            raise CatalogError(
                f"{key} of {stored.name} cannot change, because the kind has effects: a repeat of one "
                "would get a new key and run again. Add a kind under a new name instead."
            )


def _require_gates_kept(stored: dict[str, Published], wanted: dict[str, dict[str, Any]]) -> None:
    """A Python file cannot know of the policy that a YAML file has added to its functions."""
    lost = [
        f"{name}.{key}"
        for name, kind in stored.items()
        if name in wanted or not kind.removed
        for key, value in loads(kind.definition).items()
        if key in _GUARDS and value is not None and wanted.get(name, {}).get(key) is None
    ]
    if lost:
        raise CatalogError(
            f"This file lacks {', '.join(lost[:10])}, which the applied catalog has. Apply the YAML "
            "catalog that includes it, or add --replace to remove what it lacks."
        )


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
