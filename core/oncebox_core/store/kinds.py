"""The kinds that the outbox knows, and whether each is paused."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from oncebox._limits import storable
from oncebox._postgres.transactions import Transaction
from oncebox.errors import UnknownKind, suggest


def require_kind(tx: Transaction, kind: str) -> str:
    """Removed kinds count, since their effects remain."""
    if not tx.value("SELECT true FROM oncebox.kind WHERE name = :kind", kind=storable(kind)):
        names = tx.values("SELECT name FROM oncebox.kind ORDER BY name")
        raise UnknownKind(f"The catalog has no kind {storable(kind)}. {suggest(kind, names)}")
    return kind


@dataclass(frozen=True, slots=True)
class KindRow:
    name: str
    version: int
    one_per: list[str]
    several: int | None
    removed: bool

    def first_key(self, key: str) -> str:
        """An effect's key without the number that `several` gives to all but the first."""
        return re.sub(r"#[0-9]+\Z", "", key) if self.several else key


def read(tx: Transaction, names: Collection[str] | None = None) -> dict[str, KindRow]:
    """These kinds, or else all. Removed ones are included."""
    chosen = "" if names is None else "WHERE name = ANY (CAST(:names AS text[]))"
    rows = tx.objects(KindRow, f"SELECT * FROM oncebox.kind {chosen}", names=list(names or ()))
    return {row.name: row for row in rows}


def set_paused(tx: Transaction, kind: str, paused: bool, actor: str, reason: str | None) -> bool:
    """Returns whether that changed anything."""
    switched = tx.values(
        """WITH switched AS (
               UPDATE oncebox.kind SET paused_by = CASE WHEN :paused THEN :actor END,
                                       pause_reason = CASE WHEN :paused THEN :reason END
               WHERE name = :kind AND (paused_by IS NULL) = :paused RETURNING name)
           INSERT INTO oncebox.kind_history (kind, event, actor, reason)
           SELECT name, :event, :actor, :reason FROM switched RETURNING id""",
        kind=kind,
        paused=paused,
        event="paused" if paused else "resumed",
        actor=actor,
        reason=reason,
    )
    return bool(switched)
