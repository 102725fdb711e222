"""The kinds that the outbox knows, and whether each is paused."""

from oncebox._jsontext import loads
from oncebox._limits import storable
from oncebox._postgres.transactions import Transaction
from oncebox.errors import UnknownKind, suggest


def require_kind(tx: Transaction, kind: str) -> str:
    """Removed kinds count, since their effects remain."""
    names = tx.values("SELECT name FROM oncebox.kind ORDER BY name")
    if kind not in names:
        raise UnknownKind(f"The catalog has no kind {storable(kind)}. {suggest(kind, names)}")
    return kind


def versions(tx: Transaction) -> dict[str, int]:
    """Returns the newest version of every kind, including removed ones."""
    return dict(
        loads(
            tx.value(
                "SELECT coalesce(json_object_agg(name, version), '{}')::text FROM oncebox.kind"
            )
        )
    )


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
