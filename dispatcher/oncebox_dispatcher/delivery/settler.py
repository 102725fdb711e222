"""Write down how attempts ended, in batches, and keep their leases until that is done."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from oncebox._postgres.database import DATABASE_ERRORS, Database, blames_a_row
from oncebox._postgres.transactions import Db
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations import pacing
from oncebox_core.store.effects import leases, queue
from oncebox_core.store.effects.leases import Settlement
from oncebox_dispatcher.telemetry import metrics
from oncebox_dispatcher.telemetry.logs import log, log_moves, log_outage

MAX_BATCH = 1000
_RETRY_SECONDS = 0.2
_MANY_CALLS, _GATHER_SECONDS = 100, 0.02


@dataclass(slots=True)
class Report:
    kind: str
    settlement: Settlement
    when_stored: Callable[[], None]
    definition: Kind
    due_since: float
    only_if_held: bool = False


class Settler:
    def __init__(self, database: Database, worker: str, lease_seconds: float) -> None:
        self._database = database
        self._worker = worker
        self._lease_seconds = lease_seconds
        self._leases: set[tuple[int, int]] = set()
        self._reports: list[Report] = []
        self._arrived = asyncio.Event()

    def hold(self, effect_id: int, lease_id: int) -> None:
        self._leases.add((effect_id, lease_id))

    def release(self, effect_id: int, lease_id: int) -> None:
        self._leases.discard((effect_id, lease_id))

    def renew_leases(self, db: Db) -> None:
        if self._leases:
            queue.guard_transaction(db, self._lease_seconds)
            leases.renew(db, list(self._leases), self._lease_seconds)

    def submit(self, report: Report) -> None:
        self._reports.append(report)
        self._arrived.set()

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._reports:
                await self._gather()
                batch = self._next_batch()
                left = await self._store(batch)
                self._reports[:0] = left
                if len(left) == len(batch):
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _gather(self) -> None:
        """A batch costs as much as dozens of its rows, so with many calls out, wait for more.

        Not for an at_most_once effect, whose slot is taken until it is settled.
        """
        is_worth_it = len(self._leases) > max(_MANY_CALLS, 3 * len(self._reports))
        if is_worth_it and not any(report.definition.at_most_once for report in self._reports):
            await asyncio.sleep(_GATHER_SECONDS)

    def _next_batch(self) -> list[Report]:
        """The oldest reports, and no more than one for each effect."""
        batch: dict[int, Report] = {}
        later = []
        for report in self._reports:
            if report.settlement.id in batch or len(batch) == MAX_BATCH:
                later.append(report)
            else:
                batch[report.settlement.id] = report
        self._reports = later
        return list(batch.values())

    async def _store(self, batch: list[Report]) -> list[Report]:
        """Returns the reports that must be tried again."""
        try:
            settled = await self._database.run_async(self._settle_batch, batch)
        except DATABASE_ERRORS as error:
            log_outage("settle", error)
            if not blames_a_row(error):
                return batch
            settled = set()
        self._finish([report for report in batch if report.settlement.id in settled], moved=True)
        rest = [report for report in batch if report.settlement.id not in settled]
        return [report for report in rest if not await self._store_alone(report)]

    def _settle_batch(self, db: Db, batch: list[Report]) -> set[int]:
        queue.guard_transaction(db, self._lease_seconds)
        settled = leases.settle(db, [report.settlement for report in batch], self._worker)
        _tell_breakers(db, [report for report in batch if report.settlement.id in settled])
        return settled

    async def _store_alone(self, report: Report) -> bool:
        try:
            moved = await self._database.run_async(self._settle_one, report)
        except DATABASE_ERRORS as error:
            log_outage("settle", error)
            if blames_a_row(error):  # The outcome matters more than the reply.
                report.settlement = replace(report.settlement, reply=None, result=None, detail=None)
            return False
        if moved is not None:
            self._finish([report], moved=moved)
        return moved is not None

    def _settle_one(self, db: Db, report: Report) -> bool | None:
        """Whether the report still had its lease. None while the row is locked."""
        settlement = report.settlement
        queue.guard_transaction(db, self._lease_seconds)
        job = leases.lock_job(db, settlement.id)
        if job is None:
            return None
        if leases.settle(db, [leases.in_light_of(job, settlement)], self._worker):
            _tell_breakers(db, [report])
            return True
        if not (report.only_if_held or leases.was_reported(db, settlement, self._worker)):
            duplicate = leases.report_late(db, job, settlement, self._worker)
            (log.error if duplicate else log.warning)(
                "late report",
                kind=report.kind,
                effect=job.id,
                attempt=settlement.attempt,
                outcome=settlement.event,
                possible_duplicate=duplicate,
            )
        return False

    def _finish(self, reports: list[Report], *, moved: bool) -> None:
        by_kind: dict[str, list[Report]] = defaultdict(list)
        for report in reports:
            self.release(report.settlement.id, report.settlement.lease_id)
            report.when_stored()
            by_kind[report.kind].append(report)
        for kind, stored in by_kind.items() if moved else ():
            metrics.meter(kind).settled([(each.settlement, each.due_since) for each in stored])
            log_moves(kind, [each.settlement for each in stored])


def _tell_breakers(db: Db, reports: list[Report]) -> None:
    """In the settling transaction, so that a breaker is open before the failed call's slot is free."""
    by_name: dict[str, list[Report]] = defaultdict(list)
    for report in reports:
        if name := report.definition.breaker_name(report.kind):
            by_name[name].append(report)
    for name, told in sorted(by_name.items()):
        breaker = told[0].definition.breaker
        assert breaker is not None
        if change := pacing.count_outcomes(db, name, breaker, [each.settlement for each in told]):
            log.warning(f"breaker {change}", breaker=name)
