"""Take back effects whose dispatcher has gone silent. Safe to run in every dispatcher at once."""

from oncebox._postgres.transactions import Db
from oncebox_core.store.effects import leases, queue
from oncebox_core.store.effects.leases import Settlement
from oncebox_core.store.effects.queue import Job
from oncebox_dispatcher.attempt import Lease, settlement_for
from oncebox_dispatcher.delivery.next_step import Course
from oncebox_dispatcher.outcomes import Hold, NotSent, Outcome, Unknown
from oncebox_dispatcher.worker import Worker

BATCH = 200
_SILENT = "Its dispatcher went silent, and the lease ran out."


def recover(db: Db, worker: Worker) -> list[tuple[str, Settlement]]:
    """Each recovered effect's kind and settlement."""
    queue.guard_transaction(db, worker.lease_seconds)
    recovered = []
    for job in leases.lock_expired(db, BATCH):
        try:
            recovered.append((job.kind, _lost_lease(db, job, worker)))
        except Hold:  # A newer dispatcher claimed it, so a newer one must judge it.
            continue
    leases.settle(db, [settlement for _, settlement in recovered], worker.name)
    return recovered


def _lost_lease(db: Db, job: Job, worker: Worker) -> Settlement:
    assert job.catalog_version is not None
    assert job.lease_id is not None
    kind = worker.definitions.get(db, job.kind, job.catalog_version).kind
    # A sql effect commits together with `done`, so one that is not done has not happened.
    outcome: Outcome = NotSent(_SILENT) if kind.sql else Unknown(_SILENT)
    lasted = (job.now - job.state_since).total_seconds()
    retried_for = job.retried_for + min(lasted, kind.timeout)
    course = Course(job.tries, retried_for, lasted, job.in_doubt_for())
    lease = Lease(job.lease_id, worker.lease_seconds, began=0)
    settlement = settlement_for(job, job.attempt, lease, kind, course, outcome)
    settlement.event = "lease_lost"
    return leases.in_light_of(job, settlement)
