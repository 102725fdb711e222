"""What is unfinished, by kind. Reading it costs nothing for a kind that has no such effect."""

from dataclasses import dataclass

from oncebox._postgres.transactions import Transaction, decode


@dataclass(frozen=True, slots=True)
class Workload:
    """`due_in` has, for each state that holds work, the seconds until the first is due.

    A paused, removed or rewound kind has no work, and what has been sent is work only for a lookup.
    """

    kind: str
    version: int
    due_in: dict[str, float]
    per_tenant: bool = False
    has_held: bool = False
    has_lost_lease: bool = False


@dataclass(frozen=True, slots=True)
class Survey:
    catalog_version: int
    workloads: list[Workload]


# Each step of the recursion skips through the queue's index to the next kind and state.
_SURVEY = """
    WITH RECURSIVE queue AS (
        (SELECT kind, state, due_at FROM oncebox.effect WHERE finished_at IS NULL
         ORDER BY kind, state, due_at LIMIT 1)
        UNION ALL
        SELECT next.* FROM queue, LATERAL (
            SELECT kind, state, due_at FROM oncebox.effect
            WHERE finished_at IS NULL AND (kind, state) > (queue.kind, queue.state)
            ORDER BY kind, state, due_at LIMIT 1) next
    ), workload AS (
        SELECT queue.kind, k.version, k.per_tenant, bool_or(state = 'waiting') AS has_held,
               bool_or(state = 'running' AND due_at < clock_timestamp()) AS has_lost_lease,
               coalesce(json_object_agg(state, date_part('epoch', due_at - clock_timestamp())) FILTER (
                   WHERE k.paused_by IS NULL AND NOT k.removed
                     AND NOT oncebox.is_held(k.name) AND CASE
                       WHEN state IN ('in_doubt', 'accepted') THEN (
                           SELECT json_typeof(definition -> 'lookup') = 'object' FROM oncebox.kind_version
                           WHERE kind = k.name AND version = k.version)
                       ELSE state IN ('ready', 'waiting', 'proposed') END), '{}') AS due_in
        FROM queue, LATERAL (SELECT * FROM oncebox.kind WHERE name = queue.kind LIMIT 1) k
        GROUP BY queue.kind, k.version, k.per_tenant
    )
    SELECT json_build_object(
        'catalog_version', (SELECT coalesce(max(version), 0) FROM oncebox.catalog),
        'workloads', (SELECT coalesce(json_agg(workload), '[]') FROM workload))::text"""


def survey(tx: Transaction) -> Survey:
    return decode(Survey, tx.value(_SURVEY))
