"""Publish a catalog as a new version."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from oncebox.errors import CatalogError
from oncebox.shared.jsontext import differing, dumps, loads
from oncebox.shared.transactions import Transaction
from oncebox_core import catalog, gate, reports
from oncebox_core.catalog import Catalog, Published, Similar, webhook_definitions
from oncebox_core.effects import holds, search

# Without one of these, an effect would go out that was stopped before, or under another key.
_GUARDS = """facts checks policy budgets similar after subject notify limits lookup undo expires_after
    accepted keep_for per_tenant connection bound""".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class Applied:
    version: int
    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    servers: list[str] = field(default_factory=list)  # These MCP servers are new, changed or gone.
    webhooks: list[str] = field(default_factory=list)  # So are these webhooks.

    @property
    def is_new(self) -> bool:
        return bool(self.added or self.changed or self.removed or self.servers or self.webhooks)


def apply(tx: Transaction, new: Catalog, actor: str, *, may_loosen: bool = False) -> Applied:
    """Store the catalog as a new version, unless it says what the newest says."""
    newest, stored = catalog.lock_newest(tx), catalog.published(tx)
    wanted = new.definitions
    if "namespace" not in new.document and (own := catalog.own_namespace(tx)):
        wanted = {name: kind | {"namespace": own} for name, kind in wanted.items()}
    whole = catalog.with_declared(tx, wanted, new.servers)
    if not may_loosen and (lost := list(_losses(tx, stored, whole))):
        more = f", and {len(lost) - 10} more" if lost[10:] else ""
        raise CatalogError(
            f"Nothing was applied, since this file would lose {'; '.join(lost[:10])}{more}. "
            "Apply a catalog that has it, or add --replace if the loss is meant."
        )
    live = {name: kind.entry for name, kind in stored.items() if kind.entry}
    servers, webhooks = catalog.read_servers(tx), webhook_definitions(catalog.newest_document(tx))
    applied = Applied(
        newest + 1,
        added=[name for name in wanted if name not in live],
        changed=[name for name in wanted if name in live and live[name] != dumps(wanted[name])],
        removed=[name for name in live if name not in wanted],
        servers=sorted(differing(servers, new.servers)),
        webhooks=sorted(differing(webhooks, webhook_definitions(new.document))),
    )
    if not applied.is_new:
        return Applied(newest)
    changed = {name: wanted[name] for name in applied.added + applied.changed}
    for name in stored.keys() & whole.keys():
        _require_keys_kept(tx, stored[name], whole[name])
    catalog.store_version(tx, applied.version, new, changed, actor)
    for name in changed:
        _take_in_older_effects(tx, name, loads(live.get(name, "{}")), wanted[name])
    search.choose_fields(tx)
    holds.wake_unrendered(tx)
    # The steps above can take long, and calls meet the version before until this one has committed.
    sql = "UPDATE oncebox.catalog SET applied_at = clock_timestamp() WHERE version = :version"
    tx.values(sql, version=applied.version)
    return applied


def _take_in_older_effects(
    tx: Transaction, name: str, was: dict[str, Any], wanted: dict[str, Any]
) -> None:
    # A likeness has the schema's defaults filled in.
    has_changed = any(wanted.get(key) != was.get(key) for key in ("similar", "schema"))
    if (similar := wanted.get("similar")) and has_changed:
        gate.index_likenesses(tx, name, Similar.model_validate(similar))
    if wanted.get("accepted") is not None and was.get("accepted") is None:
        reports.add_keys_of_unsettled(tx, name)


def _require_keys_kept(tx: Transaction, stored: Published, wanted: dict[str, Any]) -> None:
    for key, default in (("one_per", []), ("per_tenant", False)):
        is_rekeyed = getattr(stored, key) != wanted.get(key, default)
        if is_rekeyed and catalog.lock_and_find_effects(tx, stored.name):
            raise CatalogError(
                f"{key} of {stored.name} cannot change, because the kind has effects: a repeat of one "
                "would get a new key and run again. Add a kind under a new name instead."
            )


def _losses(
    tx: Transaction, stored: dict[str, Published], wanted: dict[str, dict[str, Any]]
) -> Iterator[str]:
    for name, kind in stored.items():
        was, now = loads(kind.definition), wanted.get(name)
        if now is None:
            if not kind.removed and catalog.has_effects(tx, name):
                yield f"the kind {name}, whose events a kind of another name would carry out again"
            continue
        if catalog.is_in_place(now) and not (kind.in_place or kind.removed):
            yield f"the sender of {name}, so that no dispatcher would send its effects"
        if "observe" in now.get("declared", ()) and now["observe"] and not was.get("observe"):
            yield f"the enforcing of {name}, whose guard would only observe again"
        was["limits"] = catalog.named_limits(was)
        for key in _GUARDS:
            before, after = was.get(key), now.get(key)
            if after is None and before is not None and (before or key == "policy"):
                yield f"{name}.{key}"
            elif isinstance(before, list) and len(_stopping(after or [])) < len(_stopping(before)):
                yield f"a part of {name}.{key}"
        rules = {rule["name"]: rule for rule in now.get("policy") or []}
        for old in was.get("policy") or []:
            if (new := rules.get(old["name"])) and _needs_less(old, new):
                yield f"the approvers of the rule {old['name']} of {name}"
        is_renamed = was.get("namespace", "") != now.get("namespace", "") and not kind.in_place
        if is_renamed and catalog.has_effects(tx, name):
            yield f"the namespace {was.get('namespace', '')!r} of {name}, and with it its provider keys"


def _needs_less(old: dict[str, Any], new: dict[str, Any]) -> bool:
    old_named, new_named = (
        each.get("approvers") or each.get("approvers_from") for each in (old, new)
    )
    return new.get("approvals", 1) < old.get("approvals", 1) or bool(old_named and not new_named)


def _stopping(entries: list[Any]) -> list[Any]:
    """The entries that can stop an effect. Removing a rule that allows never lets more go out."""
    return [
        each for each in entries if not (isinstance(each, dict) and each.get("then") == "allow")
    ]
