"""The queue of a `per_tenant` kind, which is read a tenant at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, decode
from oncebox_core.store.effects.jobs import Job, read_batch

# This is the condition of the index effect_tenant_queue.
IN_TENANT_QUEUE = "tenant <> '' AND NOT oncebox.has_ended(state)"
_IS_PAUSED = """EXISTS (SELECT FROM oncebox.tenant_pause p
    WHERE p.tenant = turn.tenant AND p.kind IN ('', :kind))"""


@dataclass(frozen=True, slots=True)
class DueTenants:
    """`after` is where to go on looking. It is empty once every tenant has been looked at."""

    tenants: list[str]
    after: str


def due_tenants(
    tx: Transaction, kind: str, states: Sequence[str], after: str, steps: int
) -> DueTenants:
    sql = "SELECT oncebox.due_tenants(:kind, CAST(:states AS text[]), :after, :steps)"
    found = tx.value(sql, kind=kind, states=list(map(str, states)), after=after, steps=steps)
    return decode(DueTenants, found)


def lock_due(
    tx: Transaction,
    kind: str,
    version: int,
    states: Sequence[str],
    quotas: Mapping[str, int],
    limit: int,
) -> list[Job]:
    """Each tenant's oldest due effects, up to its quota, and tenant after tenant up to the limit."""
    if not (quotas and limit):
        return []
    queues = " UNION ALL ".join(
        f"""SELECT * FROM (
                SELECT * FROM oncebox.effect
                WHERE kind = :kind AND state = '{state}' AND tenant = turn.tenant AND {IN_TENANT_QUEUE}
                  AND due_at <= statement_timestamp()
                ORDER BY due_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED) {state}"""
        for state in states
    )
    # OFFSET 0 leaves out the paused tenants before any of their effects is read.
    return read_batch(
        tx,
        f"""SELECT own.* FROM (
                SELECT key AS tenant, value::integer AS quota
                FROM json_each_text(CAST(:quotas AS json)), LATERAL (SELECT key AS tenant) turn
                WHERE NOT {_IS_PAUSED} OFFSET 0) turn,
            LATERAL ({queues} LIMIT turn.quota) own
            WHERE EXISTS (SELECT FROM oncebox.kind WHERE name = :kind AND version = :version
                          AND paused_by IS NULL AND NOT removed)
            LIMIT :limit""",
        kind=kind,
        version=version,
        quotas=dumps(quotas),
        limit=limit,
    )


def has_due(tx: Transaction, kind: str, states: Sequence[str]) -> bool:
    """Whether any tenant that is not paused has work."""
    sql = f"""SELECT EXISTS (
                  SELECT FROM oncebox.effect turn
                  WHERE kind = :kind AND state = ANY (CAST(:states AS text[])) AND finished_at IS NULL
                    AND due_at <= statement_timestamp() AND NOT {_IS_PAUSED})"""
    return bool(tx.value(sql, kind=kind, states=list(states)))
