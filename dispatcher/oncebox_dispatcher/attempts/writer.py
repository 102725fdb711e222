"""Store how attempts ended, in batches, and keep trying until the database has them."""

import asyncio

import msgspec

from oncebox.shared.database import DATABASE_ERRORS, Database, blames_a_row
from oncebox.shared.transactions import Transaction, guard_transaction
from oncebox_core import pacing, reports
from oncebox_core.effects import Job, move, queue
from oncebox_core.effects.moves import Settlement
from oncebox_core.reports import SettlementResult
from oncebox_dispatcher import telemetry
from oncebox_dispatcher.senders.base import Attempt
from oncebox_dispatcher.worker import Definition, Worker

MAX_BATCH = 1000
_RETRY_SECONDS = 0.2
_MANY_CALLS, _GATHER_SECONDS = 100, 0.02


class _Pending(msgspec.Struct, frozen=True):
    """A settlement that waits to be written. `stored` resolves to whether it still had its lease."""

    claimed: Job
    settlement: Settlement
    newest: Definition
    only_if_held: bool
    stored: asyncio.Future[bool]


class OutcomeWriter:
    def __init__(self, worker: Worker) -> None:
        self.leases = HeldLeases(worker.lease_seconds)
        self._worker = worker
        self._waiting: list[_Pending] = []
        self._arrived = asyncio.Event()

    async def store(
        self,
        claimed: Job,
        settlement: Settlement,
        newest: Definition,
        *,
        only_if_held: bool = False,
    ) -> bool:
        """Wait until the settlement is stored. Returns False if the attempt had lost its lease by then."""
        stored: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Pending(claimed, settlement, newest, only_if_held, stored))
        self._arrived.set()
        return await stored

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._waiting:
                await self._gather()
                batch = self._next_batch()
                left = await self._store_batch(batch)
                self._waiting[:0] = left
                if len(left) == len(batch):
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _gather(self) -> None:
        """While many calls are in flight, wait briefly for more outcomes, since larger batches are cheaper.

        An at_most_once effect does not wait, because its slot is taken until it is settled.
        """
        is_worth_it = len(self.leases) > max(_MANY_CALLS, 3 * len(self._waiting))
        if is_worth_it and not any(item.newest.kind.at_most_once for item in self._waiting):
            await asyncio.sleep(_GATHER_SECONDS)

    def _next_batch(self) -> list[_Pending]:
        """Takes the oldest settlements, and no more than one for each effect."""
        batch: dict[int, _Pending] = {}
        later = []
        for item in self._waiting:
            if item.settlement.id in batch or len(batch) == MAX_BATCH:
                later.append(item)
            else:
                batch[item.settlement.id] = item
        self._waiting = later
        return list(batch.values())

    async def _store_batch(self, batch: list[_Pending]) -> list[_Pending]:
        """Returns the settlements that must be tried again."""
        try:
            if batch := await self._store_together(batch):
                # Our own renewal may have had all their rows locked, and storing each alone is slow.
                await self.leases.is_not_renewing.wait()
                batch = await self._store_together(batch)
        except DATABASE_ERRORS as error:
            telemetry.log_outage("settle", error)
            if not blames_a_row(error):
                return batch
        except Exception as error:
            # Stored one by one, only the settlement that is at fault is delayed.
            telemetry.log.error(
                "unexpected error", step="settle", error=telemetry.where_raised(error)
            )
        return [again for item in batch if (again := await self._store_alone(item))]

    async def _store_together(self, batch: list[_Pending]) -> list[_Pending]:
        """Returns the settlements whose rows were locked, or had moved on."""
        settled = await self._worker.database.run_async(self._settle_together, batch)
        _answer([item for item in batch if item.settlement.id in settled], had_lease=True)
        return [item for item in batch if item.settlement.id not in settled]

    def _settle_together(self, tx: Transaction, batch: list[_Pending]) -> set[int]:
        guard_transaction(tx, self._worker.lease_seconds)
        settled = move(tx, [item.settlement for item in batch], self._worker.name)
        _tell_breakers(tx, [item for item in batch if item.settlement.id in settled])
        return settled

    async def _store_alone(self, item: _Pending) -> _Pending | None:
        """Returns the settlement to try again, if it could not be stored."""
        try:
            result = await self._worker.database.run_async(self._settle_alone, item)
        except DATABASE_ERRORS as error:
            telemetry.log_outage("settle", error)
            return _without_reply(item) if blames_a_row(error) else item
        except Exception as error:
            telemetry.log_outage("settle", Exception(telemetry.where_raised(error)), "unexpected")
            return item
        if result is SettlementResult.ROW_LOCKED:
            return item
        if result is SettlementResult.FORGOTTEN:
            telemetry.log_forgotten(item.claimed, item.settlement)
        if result in (SettlementResult.LATE, SettlementResult.POSSIBLE_DUPLICATE):
            telemetry.log_late_report(
                item.newest.name, item.settlement, result is SettlementResult.POSSIBLE_DUPLICATE
            )
        _answer([item], had_lease=result is SettlementResult.SETTLED)
        return None

    def _settle_alone(self, tx: Transaction, item: _Pending) -> SettlementResult:
        guard_transaction(tx, self._worker.lease_seconds)
        result = reports.settle_alone(
            tx,
            item.claimed,
            item.settlement,
            self._worker.name,
            only_if_held=item.only_if_held,
        )
        if result is SettlementResult.SETTLED:
            _tell_breakers(tx, [item])
        return result


def _without_reply(item: _Pending) -> _Pending:
    """The database refuses something in this reply, and the outcome matters more than the reply."""
    bare = msgspec.structs.replace(item.settlement, reply=None, result=None, detail=None)
    return msgspec.structs.replace(item, settlement=bare)


def _answer(items: list[_Pending], *, had_lease: bool) -> None:
    for item in items:
        if not item.stored.done():
            item.stored.set_result(had_lease)
    for kind in {item.newest.name for item in items} if had_lease else ():
        telemetry.log_moves(kind, [each.settlement for each in items if each.newest.name == kind])


def _tell_breakers(tx: Transaction, items: list[_Pending]) -> None:
    """This shares the settling transaction, so a breaker opens before a failed call's slot is free."""
    told: dict[tuple[str, str], pacing.Outcomes] = {}
    for item in items:
        kind, tenant = item.newest.kind, item.claimed.tenant
        if kind.breaker and (name := kind.breaker_name(item.newest.name)):
            if (tenant, name) not in told:
                told[tenant, name] = pacing.Outcomes(tenant, name, kind.breaker, [])
            told[tenant, name].settled.append(item.settlement)
    for each, change in pacing.tell_breakers(tx, told.values()):
        whose = {"tenant": each.tenant} if each.tenant else {}
        telemetry.log.warning(f"breaker {change}", breaker=each.name, **whose)


class HeldLeases:
    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._held: set[tuple[int, int]] = set()
        self._lingering: set[tuple[int, int]] = set()
        self.is_not_renewing = asyncio.Event()
        self.is_not_renewing.set()

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, attempt: Attempt) -> None:
        self._held.add((attempt.job.id, attempt.lease.id))

    def release(self, attempt: Attempt) -> None:
        self._held.discard((attempt.job.id, attempt.lease.id))

    def linger(self, attempt: Attempt) -> None:
        """Note a call that runs past its timeout. Until it ends, no lookup may find the effect absent."""
        self._lingering.add((attempt.job.id, attempt.lease.id))

    def stop_lingering(self, attempt: Attempt) -> None:
        self._lingering.discard((attempt.job.id, attempt.lease.id))

    async def renew(self, database: Database) -> None:
        if self._held or self._lingering:
            self.is_not_renewing.clear()
            try:
                await database.run_async(self._renew)
            finally:
                self.is_not_renewing.set()

    def _renew(self, tx: Transaction) -> None:
        guard_transaction(tx, self._lease_seconds)
        queue.renew_leases(tx, list(self._held), self._lease_seconds)
        if self._lingering:
            queue.set_alive(
                tx, [effect_id for effect_id, _ in self._lingering], self._lease_seconds
            )
