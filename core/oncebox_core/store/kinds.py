"""Pause and resume a kind, and see which kinds have work."""

from dataclasses import dataclass

from oncebox._jsontext import loads
from oncebox._limits import storable
from oncebox._postgres.transactions import Db
from oncebox.errors import UnknownKind, suggest
from oncebox_core.operations.interventions import Order


def require_kind(db: Db, kind: str) -> str:
    """Removed kinds count, since their effects remain."""
    names = db.values("SELECT name FROM oncebox.kind ORDER BY name")
    if kind not in names:
        raise UnknownKind(f"The catalog has no kind {storable(kind)}. {suggest(kind, names)}")
    return kind


def pause(db: Db, kind: str, order: Order) -> bool:
    """Calls under way finish. False if the kind was paused already."""
    change = "paused_by = :actor, pause_reason = :reason WHERE paused_by IS NULL"
    return _switch(db, change, kind, "paused", order)


def resume(db: Db, kind: str, order: Order) -> bool:
    """False if the kind was not paused."""
    change = "paused_by = NULL, pause_reason = NULL WHERE paused_by IS NOT NULL"
    return _switch(db, change, kind, "resumed", order)


def _switch(db: Db, change: str, kind: str, event: str, order: Order) -> bool:
    switched = db.values(
        f"""WITH switched AS (UPDATE oncebox.kind SET {change} AND name = :kind RETURNING name)
            INSERT INTO oncebox.kind_history (kind, event, actor, reason)
            SELECT name, :event, :actor, :reason FROM switched RETURNING id""",
        kind=require_kind(db, kind),
        event=event,
        actor=order.actor,
        reason=order.reason,
    )
    return bool(switched)


@dataclass(frozen=True, slots=True)
class Workload:
    """`due_in` has, for each state that holds work, the seconds until the first is due.

    Doubt is work only for a kind with a lookup.
    """

    kind: str
    version: int
    due_in: dict[str, float]


def workloads(db: Db) -> list[Workload]:
    return db.objects(
        Workload,
        """SELECT k.name AS kind, k.version, (
                  SELECT coalesce(json_object_agg(
                      queue.state, date_part('epoch', next.due_at - clock_timestamp())), '{}')
                  FROM unnest(ARRAY['ready', 'waiting', 'proposed', 'in_doubt']) AS queue (state),
                  LATERAL (
                      SELECT due_at FROM oncebox.effect e
                      WHERE e.kind = k.name AND e.state = queue.state AND e.finished_at IS NULL
                      ORDER BY due_at LIMIT 1) next
                  WHERE k.paused_by IS NULL AND (queue.state <> 'in_doubt' OR (
                      SELECT json_typeof(definition -> 'lookup') = 'object' FROM oncebox.kind_version
                      WHERE kind = k.name AND version = k.version))) AS due_in
           FROM oncebox.kind k WHERE NOT k.removed""",
    )


def versions(db: Db) -> dict[str, int]:
    """Of every kind, removed ones too."""
    return dict(
        loads(
            db.value(
                "SELECT coalesce(json_object_agg(name, version), '{}')::text FROM oncebox.kind"
            )
        )
    )
