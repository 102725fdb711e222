"""Take back effects whose dispatcher has gone silent."""

from contextlib import suppress

import msgspec

from oncebox._postgres.transactions import Transaction
from oncebox_core.operations import settling
from oncebox_core.operations.moving import move
from oncebox_core.store.catalogs import UnreadableKind
from oncebox_core.store.effects import leases
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Settlement
from oncebox_core.store.guards import guard_transaction
from oncebox_dispatcher.attempt import Lease
from oncebox_dispatcher.delivery.next_step import Course
from oncebox_dispatcher.delivery.settlement import make_settlement
from oncebox_dispatcher.outcomes import NotSent, Outcome, Unknown
from oncebox_dispatcher.telemetry import metrics
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

BATCH = 200
_SILENT = "Its dispatcher went silent, and the lease ran out."


async def recover(worker: Worker, kind: str) -> None:
    while settlements := await worker.database.run_async(recover_batch, worker, kind):
        metrics.meter(kind).leases_lost.inc(len(settlements))
        log_moves(kind, settlements)


def recover_batch(tx: Transaction, worker: Worker, kind: str) -> list[Settlement]:
    guard_transaction(tx, worker.lease_seconds)
    settlements = []
    for job in leases.lock_expired(tx, kind, BATCH):
        # What a newer dispatcher claimed, a newer one must judge.
        with suppress(UnreadableKind):
            settlements.append(_lost_lease(tx, job, worker))
    move(tx, settlements, worker.name)
    return settlements


def _lost_lease(tx: Transaction, job: Job, worker: Worker) -> Settlement:
    assert job.catalog_version is not None
    assert job.lease_id is not None
    kind = worker.definitions.get(tx, job.kind, job.catalog_version).kind
    # A sql effect commits together with `done`, so one that is not done has not happened.
    outcome: Outcome = NotSent(_SILENT) if kind.sql else Unknown(_SILENT)
    lasted = (job.now - job.state_since).total_seconds()
    retried_for = job.retried_for + min(lasted, kind.timeout)
    course = Course(job.tries, retried_for, lasted, job.in_doubt_for())
    lease = Lease(job.lease_id, worker.lease_seconds, began=0)
    settlement = make_settlement(job, job.attempt, lease, kind, course, outcome)
    lost = msgspec.structs.replace(settlement, event="lease_lost")
    return settling.with_late_confirmation(job, lost)
