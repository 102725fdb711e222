"""The queue: which effects are due, and when to look at the others."""

from collections.abc import Sequence
from dataclasses import dataclass

from oncebox._postgres.transactions import Transaction, id_array
from oncebox_core.store.effects.jobs import Job, read_jobs


def lock_due(
    tx: Transaction, kind: str, version: int, states: Sequence[str], limit: int
) -> list[Job]:
    """The oldest due effects of each state in turn. There are none if the kind is paused or changed."""
    if not limit:
        return []
    queues = " UNION ALL ".join(
        f"""SELECT * FROM (
                SELECT * FROM oncebox.effect
                WHERE kind = :kind AND state = '{state}' AND finished_at IS NULL
                  AND due_at <= statement_timestamp()
                ORDER BY due_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED) {state}"""
        for state in states
    )
    return read_jobs(
        tx,
        f"""SELECT * FROM ({queues}) due
            WHERE EXISTS (SELECT FROM oncebox.kind WHERE name = :kind AND version = :version
                          AND paused_by IS NULL AND NOT removed)
            LIMIT :limit""",
        kind=kind,
        version=version,
        limit=limit,
    )


def postpone(tx: Transaction, ids: list[int], seconds: float) -> None:
    """Look at locked effects again later. Nothing has changed, so nothing enters their history."""
    if ids:
        tx.values(
            """UPDATE oncebox.effect
               SET due_at = clock_timestamp() + make_interval(secs => :seconds)
               WHERE id = ANY (CAST(:ids AS bigint[]))""",
            ids=id_array(ids),
            seconds=seconds,
        )


def wake_held(tx: Transaction, kinds: list[str]) -> None:
    """Have held effects looked at now, since what held them may be mended."""
    tx.values(
        """UPDATE oncebox.effect SET due_at = clock_timestamp()
           WHERE id IN (
               SELECT id FROM oncebox.effect
               WHERE kind = ANY (CAST(:kinds AS text[])) AND state = 'waiting'
                 AND finished_at IS NULL AND due_at > now()
               FOR NO KEY UPDATE SKIP LOCKED)""",
        kinds=kinds,
    )


@dataclass(frozen=True, slots=True)
class Workload:
    """`due_in` has, for each state that holds work, the seconds until the first is due.

    Doubt is work only for a kind with a lookup.
    """

    kind: str
    version: int
    due_in: dict[str, float]


def workloads(tx: Transaction) -> list[Workload]:
    return tx.objects(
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


def lock_waiting_longer(tx: Transaction, kind: str, seconds: float, limit: int) -> list[Job]:
    """Effects that were never sent and have waited this long. Scheduled ones have not begun to."""
    return read_jobs(
        tx,
        """SELECT * FROM oncebox.effect
           WHERE kind = :kind AND state IN ('proposed', 'waiting', 'awaiting_approval', 'ready')
             AND finished_at IS NULL AND due_at < now() + interval '1 hour' AND doubt_since IS NULL
             AND progress IS NULL AND waiting_since < now() - make_interval(secs => :seconds)
           LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED""",
        kind=kind,
        seconds=seconds,
        limit=limit,
    )
