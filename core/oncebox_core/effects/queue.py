"""The queue: which effects are due, and the leases on those that are running."""

from collections.abc import Sequence

from msgspec import Struct

from oncebox.shared.transactions import Hot, Transaction, decode, id_array
from oncebox_core.effects.jobs import Job, read_batch

# This inner limit makes the planner choose the index. Only the rows within the outer limit are locked.
MOST_AT_ONCE = 1000
OBSERVED = "observed"
# This is the condition of the index effect_tenant_queue.
IN_TENANT_QUEUE = "tenant <> '' AND NOT oncebox.has_ended(state)"


def lock_due(
    tx: Transaction,
    kind: str,
    version: int,
    states: Sequence[str],
    limit: int,
    *,
    newest: bool = False,
) -> list[Job]:
    """The oldest due effects of each state in turn. There are none if the kind is paused or changed."""
    if not limit:
        return []
    # The kind and the limit are subqueries, so that one plan serves all of them and can be kept.
    queues = " UNION ALL ".join(
        f"""SELECT * FROM (
                SELECT * FROM oncebox.effect
                WHERE kind = (SELECT CAST(:kind AS text)) AND state = '{state}' AND finished_at IS NULL
                  AND due_at <= statement_timestamp()
                ORDER BY due_at {"DESC" if newest else ""}
                LIMIT {MOST_AT_ONCE} FOR NO KEY UPDATE SKIP LOCKED) {state}"""
        for state in states
    )
    return read_batch(
        tx,
        Hot(f"""SELECT * FROM ({queues}) due
            WHERE EXISTS (SELECT FROM oncebox.kind WHERE name = :kind AND version = :version
                          AND paused_by IS NULL AND NOT removed)
            LIMIT (SELECT CAST(:limit AS integer))"""),
        kind=kind,
        version=version,
        limit=limit,
    )


def postpone(tx: Transaction, ids: list[int], seconds: float) -> None:
    """Look at locked effects again later. Nothing has changed, so nothing enters their history."""
    if ids:
        tx.values(
            """UPDATE oncebox.effect
               SET due_at = clock_timestamp() + make_interval(secs => :seconds),
                   hold_type = NULL, hold_key = NULL
               WHERE id = ANY (CAST(:ids AS bigint[]))""",
            ids=id_array(ids),
            seconds=seconds,
        )


def lock_waiting_longer(tx: Transaction, kind: str, seconds: float, limit: int) -> list[Job]:
    """Effects that were never sent and have waited this long. Scheduled ones have not begun to."""
    # Proposed effects have no index for this, which spares recording. The oldest head the queue.
    return read_batch(
        tx,
        """SELECT * FROM (
               SELECT * FROM oncebox.effect
               WHERE kind = :kind AND state IN ('waiting', 'awaiting_approval', 'ready')
                 AND doubt_since IS NULL AND progress IS NULL
                 AND waiting_since < now() - make_interval(secs => :seconds)
               ORDER BY waiting_since LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED) gated
           UNION ALL SELECT * FROM (
               SELECT * FROM oncebox.effect WHERE id = ANY (ARRAY(
                   SELECT id FROM oncebox.effect
                   WHERE kind = :kind AND state = 'proposed' AND finished_at IS NULL
                   ORDER BY due_at LIMIT :limit))
                 AND (state = 'proposed' AND progress IS NULL) IS TRUE
                 AND waiting_since < now() - make_interval(secs => :seconds)
               FOR NO KEY UPDATE SKIP LOCKED) proposed
           LIMIT :limit""",
        kind=kind,
        seconds=seconds,
        limit=limit,
    )


def lock_accepted_longer(tx: Transaction, kind: str, seconds: float, limit: int) -> list[Job]:
    return read_batch(
        tx,
        """SELECT * FROM oncebox.effect
           WHERE kind = :kind AND state = 'accepted' AND state_since < now() - make_interval(secs => :seconds)
           ORDER BY state_since LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED""",
        kind=kind,
        seconds=seconds,
        limit=limit,
    )


class Workload(Struct, frozen=True):
    """`due_in` has, for each state that holds work, the seconds until the first is due.

    A paused, removed or rewound kind has no work, and what has been sent is work only for a lookup.
    An effect that waits for its caller is none. Observed calls that await the gate are under OBSERVED.
    """

    kind: str
    version: int
    due_in: dict[str, float]
    per_tenant: bool = False
    has_held: bool = False
    has_lost_lease: bool = False


class Survey(Struct, frozen=True):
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
    ), work AS (
        SELECT * FROM queue UNION ALL
        SELECT k.name, 'observed', first.look_at FROM oncebox.kind k, LATERAL (
            SELECT look_at FROM oncebox.observation WHERE kind = k.name AND look_at IS NOT NULL
            ORDER BY look_at LIMIT 1) first WHERE k.in_place
    ), workload AS (
        SELECT queue.kind, k.version, k.per_tenant, bool_or(state = 'waiting') AS has_held,
               bool_or(state = 'running' AND due_at < clock_timestamp()) AS has_lost_lease,
               coalesce(json_object_agg(state, date_part('epoch', due_at - clock_timestamp())) FILTER (
                   WHERE k.paused_by IS NULL AND NOT k.removed
                     AND NOT oncebox.is_held(k.name) AND CASE
                       WHEN state IN ('in_doubt', 'accepted') THEN (
                           SELECT json_typeof(definition -> 'lookup') = 'object' FROM oncebox.kind_version
                           WHERE kind = k.name AND version = k.version)
                       WHEN state = 'ready' AND k.in_place THEN (
                           SELECT definition -> 'server' IS NOT NULL FROM oncebox.kind_version
                           WHERE kind = k.name AND version = k.version)
                       ELSE state IN ('ready', 'waiting', 'proposed', 'observed') END), '{}') AS due_in
        FROM work queue, LATERAL (SELECT * FROM oncebox.kind WHERE name = queue.kind LIMIT 1) k
        GROUP BY queue.kind, k.version, k.per_tenant
    )
    SELECT json_build_object(
        'catalog_version', (SELECT coalesce(max(version), 0) FROM oncebox.catalog),
        'workloads', (SELECT coalesce(json_agg(workload), '[]') FROM workload))::text"""


def survey(tx: Transaction) -> Survey:
    return decode(Survey, tx.value(_SURVEY))


def renew_leases(tx: Transaction, leases: list[tuple[int, int]], lease_seconds: float) -> None:
    """`leases` pairs each effect's id with the lease under which this process holds it."""
    tx.values(
        """UPDATE oncebox.effect SET due_at = clock_timestamp() + make_interval(secs => :seconds)
           WHERE id = ANY (ARRAY(
               SELECT id FROM oncebox.effect
               WHERE id = ANY (CAST(:ids AS bigint[]))
                 AND lease_id = ANY (CAST(:leases AS bigint[]))
               FOR NO KEY UPDATE SKIP LOCKED))""",
        ids=id_array(effect_id for effect_id, _ in leases),
        leases=id_array({lease_id for _, lease_id in leases}),
        seconds=lease_seconds,
    )


def lock_expired(tx: Transaction, kind: str, limit: int) -> list[Job]:
    return read_batch(
        tx,
        """SELECT * FROM oncebox.effect
           WHERE kind = :kind AND state = 'running' AND finished_at IS NULL
             AND due_at < statement_timestamp()
           ORDER BY due_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED""",
        kind=kind,
        limit=limit,
    )


def set_alive(tx: Transaction, effect_ids: list[int], seconds: float) -> None:
    """Say for how long from now these effects' calls, which outlived their timeout, count as alive."""
    tx.values(
        """UPDATE oncebox.effect SET alive_until = clock_timestamp() + make_interval(secs => :seconds)
           WHERE id = ANY (ARRAY(
               SELECT id FROM oncebox.effect WHERE id = ANY (CAST(:ids AS bigint[]))
               FOR NO KEY UPDATE SKIP LOCKED))""",
        ids=id_array(effect_ids),
        seconds=seconds,
    )
