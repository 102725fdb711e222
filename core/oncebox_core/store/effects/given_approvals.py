"""The approvals that effects hold."""

from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, id_array


def by(tx: Transaction, actor: str) -> list[int]:
    """The effects that hold one by or through this actor, unless they were stopped anyway."""
    tx.allow(3600)  # No index serves this, which spares every move.
    return tx.values(
        """SELECT id FROM oncebox.effect WHERE state NOT IN ('rejected', 'cancelled')
             AND (approvals @> CAST(:direct AS jsonb) OR approvals @> CAST(:delegated AS jsonb))
           ORDER BY id""",
        direct=dumps([{"by": actor}]),
        delegated=dumps([{"through": actor}]),
    )


def replace(tx: Transaction, effect_id: int, approvals: list[dict[str, Any]]) -> None:
    sql = "UPDATE oncebox.effect SET approvals = CAST(:approvals AS jsonb) WHERE id = :id"
    tx.values(sql, id=effect_id, approvals=dumps(approvals))


@dataclass(frozen=True, slots=True)
class Standing:
    id: int
    tenant: str | None
    recorded_by: str
    approvers: list[str]
    approvals: list[dict[str, Any]] | None


def standings(tx: Transaction, ids: list[int]) -> list[Standing]:
    """What it takes to tell who may still approve each of these."""
    return tx.objects(
        Standing,
        """SELECT e.id, nullif(e.tenant, '') AS tenant, e.approvals,
                  coalesce(e.verdict -> 'approvers', '[]') AS approvers,
                  (SELECT recorded_by FROM oncebox.intent WHERE id = e.id)
           FROM oncebox.effect e WHERE e.id = ANY (CAST(:ids AS bigint[])) ORDER BY e.id""",
        ids=id_array(ids),
    )
