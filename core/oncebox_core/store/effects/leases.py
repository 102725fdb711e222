"""Renew leases, find those that ran out, and keep what arrives after them."""

from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, id_array
from oncebox_core.store.effects.jobs import Job, read_batch


def renew(tx: Transaction, leases: list[tuple[int, int]], lease_seconds: float) -> None:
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


def flag_possible_duplicate(tx: Transaction, effect_id: int) -> None:
    tx.values("UPDATE oncebox.effect SET possible_duplicate = true WHERE id = :id", id=effect_id)


def keep_late_confirmation(tx: Transaction, effect_id: int, reply: Any, result: Any) -> None:
    """Hold an older attempt's confirmation until the attempt that is running has ended."""
    tx.values(
        "UPDATE oncebox.effect SET late_confirmation = CAST(:late AS jsonb) WHERE id = :id",
        id=effect_id,
        late=dumps({"reply": reply, "result": result}),
    )
